//! The virtio entropy device, which gives the guest random bytes from the host.

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vmtool_trace::OrTrace;

use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;

/// The most bytes to return for one request. The spec lets a device fill only part of a buffer, and a signal never
/// interrupts a `getrandom` of this size.
const MAX_BYTES: usize = 256;

/// The entropy device.
pub struct Rng;

impl VirtioDevice for Rng {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("rng", VIRTIO_ID_RNG, 1)
    }

    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let queue = queues.first_mut().ok_or(QueueError::Missing)?;
        queue.serve_all(memory, |chain| {
            let mut bytes = vec![0; chain.writable.len().min(MAX_BYTES)];
            let filled =
                getrandom(&mut bytes[..], GetRandomFlags::empty()).ok_or_trace("get random bytes").unwrap_or(0);
            bytes.truncate(filled);
            chain.writable.write_at(0, &bytes).map_or(0, |()| bytes.len())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::mock::MockDriver;
    use super::*;

    #[test]
    fn a_split_buffer_is_filled() {
        assert_eq!(MockDriver::new(Rng).request(0, &[], &[10, 22]).len(), 32);
    }

    #[test]
    fn a_large_buffer_is_filled_up_to_the_limit() {
        assert_eq!(MockDriver::new(Rng).request(0, &[], &[4096]).len(), MAX_BYTES);
    }

    #[test]
    fn each_request_gets_different_bytes() {
        let mut driver = MockDriver::new(Rng);
        assert_ne!(driver.request(0, &[], &[32]), driver.request(0, &[], &[32]));
    }
}
