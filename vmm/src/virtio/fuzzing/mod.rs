//! Hostile drivers, which the property tests and the fuzzers share. Each interprets arbitrary bytes as a
//! list of actions.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

mod chains;
mod input;
mod packets;
mod raw_queue;

pub use chains::descriptor_chains;
pub use input::Input;
pub use packets::vsock_packets;
pub use raw_queue::{RawQueue, descriptor};

/// Configures a property test to try the same cases on every run.
#[cfg(test)]
pub fn fixed_seed_config(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config { cases, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(fixed_seed_config(1000))]

        #[test]
        fn a_device_writes_only_to_the_buffers_of_a_chain(input in prop::collection::vec(any::<u8>(), 0..600)) {
            descriptor_chains(&input);
        }

        #[test]
        fn vsock_streams_stay_apart_and_within_credit(input in prop::collection::vec(any::<u8>(), 0..600)) {
            vsock_packets(&input);
        }
    }
}
