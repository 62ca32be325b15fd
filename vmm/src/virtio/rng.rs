//! virtio-rng: random bytes from the host.

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;

/// A device may fill less than the whole buffer; this much is never interrupted.
const MAX_BYTES: usize = 256;

pub struct Rng;

impl Device for Rng {
    fn describe(&self) -> Description {
        Description::new("rng", VIRTIO_ID_RNG, 1)
    }

    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        queues.first_mut().ok_or(QueueError::Missing)?.serve_all(memory, |chain| {
            let mut bytes = vec![0; chain.writable.len().min(MAX_BYTES)];
            let filled = getrandom(&mut bytes[..], GetRandomFlags::empty()).unwrap_or(0);
            bytes.truncate(filled);
            chain.writable.write_at(0, &bytes).map_or(0, |()| bytes.len())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::mock::Driver;
    use super::*;

    #[test]
    fn fills_a_split_buffer_up_to_its_limit() {
        let mut driver = Driver::new(Rng);
        let (first, second) = (driver.request(0, &[], &[10, 22]), driver.request(0, &[], &[4096]));
        assert_eq!((first.len(), second.len()), (32, MAX_BYTES));
        assert_ne!(first, second[..32]);
    }
}
