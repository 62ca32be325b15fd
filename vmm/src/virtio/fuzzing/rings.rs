//! A virtqueue as raw guest memory, with its parts wherever the driver likes.

use std::ops::Range;
use std::sync::Arc;

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::super::{Interrupt, MAX_QUEUE_SIZE, QueueError, Virtqueue};
use crate::Memory;

pub fn descriptor(address: u64, length: u32, flags: u32, next: u16) -> Vec<u8> {
    Descriptor::new(address, length, flags.try_into().unwrap(), next).as_slice().to_vec()
}

#[derive(Clone, Copy)]
pub struct Rings {
    pub size: u16,
    pub table: u64,
    pub available: u64,
    pub used: u64,
    pub has_event_index: bool,
}

impl Rings {
    pub const APART: Self = Self { size: 16, table: 0x100, available: 0x200, used: 0x300, has_event_index: false };

    pub fn queue(self, memory: &Memory, interrupt: Arc<dyn Interrupt>) -> Result<Virtqueue, QueueError> {
        let state = QueueState {
            max_size: MAX_QUEUE_SIZE,
            size: self.size,
            ready: true,
            desc_table: self.table,
            avail_ring: self.available,
            used_ring: self.used,
            event_idx_enabled: self.has_event_index,
            ..QueueState::default()
        };
        Virtqueue::new(Queue::try_from(state)?, memory, interrupt)
    }

    pub fn offered(self, memory: &Memory) -> u16 {
        memory.read_obj(GuestAddress(self.available + 2)).unwrap()
    }

    pub fn offer(self, memory: &Memory, head: u16) {
        let position = self.offered(memory);
        memory.write_obj(head, self.slot(position)).unwrap();
        memory.write_obj(position.wrapping_add(1), GuestAddress(self.available + 2)).unwrap();
    }

    fn slot(self, position: u16) -> GuestAddress {
        GuestAddress(self.available + 4 + u64::from(position % self.size) * 2)
    }

    pub fn used_range(self) -> Range<u64> {
        self.used..self.used + 6 + u64::from(self.size) * 8
    }

    /// The writable buffers of the chain at `position`, found without the device's code.
    pub fn writable(self, memory: &Memory, position: u16) -> Vec<Range<u64>> {
        let mut index: u16 = memory.read_obj(self.slot(position)).unwrap();
        let (mut table, mut buffers) = (self.table, Vec::new());
        // A chain can loop; no device follows one this far.
        for _ in 0..2 * MAX_QUEUE_SIZE + 2 {
            let place = GuestAddress(table.saturating_add(u64::from(index) * 16));
            let Ok(found) = memory.read_obj::<Descriptor>(place) else { break };
            let (start, has) = (found.addr().0, |flag| u32::from(found.flags()) & flag != 0);
            if has(VRING_DESC_F_INDIRECT) {
                (table, index) = (start, 0);
                continue;
            }
            buffers.extend(has(VRING_DESC_F_WRITE).then(|| start..start.saturating_add(found.len().into())));
            if !has(VRING_DESC_F_NEXT) {
                break;
            }
            index = found.next();
        }
        buffers
    }
}
