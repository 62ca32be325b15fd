//! The driver's side of a virtqueue as raw guest memory, for tests that need malformed or overlapping rings.

use std::ops::Range;
use std::sync::Arc;

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::QueueState;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::super::{Interrupt, MAX_QUEUE_SIZE, QueueError, Virtqueue};
use crate::GuestRam;

/// Encodes one entry of a descriptor table.
pub fn descriptor(address: u64, length: u32, flags: u32, next: u16) -> Vec<u8> {
    Descriptor::new(address, length, flags.try_into().unwrap(), next).as_slice().to_vec()
}

/// The size of a queue and the addresses of its three parts, which may be anywhere.
#[derive(Clone, Copy)]
pub struct RawQueue {
    pub size: u16,
    pub desc_table: u64,
    pub avail_ring: u64,
    pub used_ring: u64,
    pub event_idx_enabled: bool,
}

impl RawQueue {
    /// A valid queue whose parts do not overlap.
    pub const DISJOINT: Self =
        Self { size: 16, desc_table: 0x100, avail_ring: 0x200, used_ring: 0x300, event_idx_enabled: false };

    /// Creates the device's side of this queue.
    pub fn queue(self, memory: &GuestRam, interrupt: Arc<dyn Interrupt>) -> Result<Virtqueue, QueueError> {
        let state = QueueState {
            max_size: MAX_QUEUE_SIZE,
            size: self.size,
            ready: true,
            desc_table: self.desc_table,
            avail_ring: self.avail_ring,
            used_ring: self.used_ring,
            event_idx_enabled: self.event_idx_enabled,
            ..QueueState::default()
        };
        Virtqueue::from_state(state, memory, interrupt)
    }

    /// Reads the index of the available ring, which counts the chains offered so far.
    pub fn avail_idx(self, memory: &GuestRam) -> u16 {
        memory.read_obj(GuestAddress(self.avail_ring + 2)).unwrap()
    }

    /// Makes the chain that starts at descriptor `head` available.
    pub fn offer(self, memory: &GuestRam, head: u16) {
        let position = self.avail_idx(memory);
        memory.write_obj(head, self.avail_entry(position)).unwrap();
        memory.write_obj(position.wrapping_add(1), GuestAddress(self.avail_ring + 2)).unwrap();
    }

    fn avail_entry(self, position: u16) -> GuestAddress {
        GuestAddress(self.avail_ring + 4 + u64::from(position % self.size) * 2)
    }

    /// Returns the addresses that the used ring takes.
    pub fn used_range(self) -> Range<u64> {
        self.used_ring..self.used_ring + 6 + u64::from(self.size) * 8
    }

    /// Finds the writable buffers of the chain at `position` in the available ring, independently of the device's code.
    pub fn writable_ranges(self, memory: &GuestRam, position: u16) -> Vec<Range<u64>> {
        let mut index: u16 = memory.read_obj(self.avail_entry(position)).unwrap();
        let mut table = self.desc_table;
        let mut buffers = Vec::new();
        // The bound ends a chain that loops. No device follows a chain this far.
        for _ in 0..2 * MAX_QUEUE_SIZE + 2 {
            let address = GuestAddress(table.saturating_add(u64::from(index) * 16));
            let Ok(descriptor) = memory.read_obj::<Descriptor>(address) else { break };
            let start = descriptor.addr().0;
            let has = |flag| u32::from(descriptor.flags()) & flag != 0;
            if has(VRING_DESC_F_INDIRECT) {
                table = start;
                index = 0;
                continue;
            }
            if has(VRING_DESC_F_WRITE) {
                buffers.push(start..start.saturating_add(descriptor.len().into()));
            }
            if !has(VRING_DESC_F_NEXT) {
                break;
            }
            index = descriptor.next();
        }
        buffers
    }
}
