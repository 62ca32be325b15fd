//! The virtio balloon device. Only free page reporting is used: the guest reports memory that it does not use, and the
//! host takes that memory back.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;

const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;
/// The index of the reporting queue. It follows the inflate and deflate queues, which we never ask the guest to use.
const REPORTING_QUEUE: usize = 2;

/// The balloon device.
pub struct Balloon;

impl VirtioDevice for Balloon {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("balloon", VIRTIO_ID_BALLOON, REPORTING_QUEUE + 1);
        info.features |= 1 << VIRTIO_BALLOON_F_PAGE_REPORTING;
        info
    }

    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        for (index, queue) in queues.iter_mut().enumerate() {
            queue.serve_all(memory, |chain| {
                if index == REPORTING_QUEUE {
                    chain.writable.discard();
                }
                0
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

    use super::super::buffers::GuestBuffers;
    use super::*;

    #[test]
    fn only_whole_pages_within_a_buffer_are_discarded() {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), 0x5000)]).unwrap();
        let mut bytes = vec![7; 0x5000];
        memory.write_slice(&bytes, GuestAddress(0)).unwrap();
        let mut buffers = GuestBuffers::default();
        for (start, length) in [(0xfff, 0x2002), (0x4001, 5)] {
            buffers.push(memory.get_slice(GuestAddress(start), length).unwrap());
        }
        buffers.discard();
        memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        assert!(bytes == [vec![7; 0x1000], vec![0; 0x2000], vec![7; 0x2000]].concat());
    }
}
