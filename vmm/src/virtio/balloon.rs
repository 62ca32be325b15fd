//! virtio-balloon, for its free-page reporting alone: the guest names memory that it does not use, and the host takes it back.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;

const REPORTING: u64 = 1 << 5;
/// After those for inflating and deflating, which we never ask for.
const REPORTS: usize = 2;

pub struct Balloon;

impl Device for Balloon {
    fn describe(&self) -> Description {
        let common = Description::new("balloon", VIRTIO_ID_BALLOON, REPORTS + 1);
        Description { features: common.features | REPORTING, ..common }
    }

    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        queues.iter_mut().enumerate().try_for_each(|(index, queue)| {
            queue.serve_all(memory, |chain| {
                if index == REPORTS {
                    chain.writable.discard();
                }
                0
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

    use super::super::buffers::Buffers;
    use super::*;

    #[test]
    fn only_whole_pages_within_a_buffer_are_discarded() {
        let (memory, mut bytes) = (Memory::from_ranges(&[(GuestAddress(0), 0x5000)]).unwrap(), vec![7; 0x5000]);
        memory.write_slice(&bytes, GuestAddress(0)).unwrap();
        let mut buffers = Buffers::default();
        for (start, length) in [(0xfff, 0x2002), (0x4001, 5)] {
            buffers.push(memory.get_slice(GuestAddress(start), length).unwrap());
        }
        buffers.discard();
        memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        assert!(bytes == [vec![7; 0x1000], vec![0; 0x2000], vec![7; 0x2000]].concat());
    }
}
