//! Hostile drivers, which the property tests and the fuzzers share. Each acts out any bytes as a list of steps.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

mod chains;
mod input;
mod packets;
mod rings;

pub use chains::descriptor_chains;
pub use packets::vsock_packets;
#[cfg(test)]
pub use rings::{Rings, descriptor};

/// The same cases on every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config { cases, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn any_chains_touch_only_what_they_offer(input in prop::collection::vec(any::<u8>(), 0..600)) {
            descriptor_chains(&input);
        }

        #[test]
        fn any_packets_keep_streams_apart_and_within_credit(input in prop::collection::vec(any::<u8>(), 0..600)) {
            vsock_packets(&input);
        }
    }
}
