//! A virtqueue whose chains come out checked: every buffer lies in guest memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::GuestMemoryBackend;

use super::Interrupt;
use super::buffers::Buffers;
use crate::Memory;

/// An indirect table could otherwise make one chain 65,535 buffers long.
const MAX_BUFFERS: usize = 1024;
/// A guest can keep a queue full for ever, so after this many chains the other queues, and a reset, get their turn.
const CHAINS_PER_TURN: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error("the guest broke a virtqueue")]
    Ring(#[from] virtio_queue::Error),
    #[error("the guest placed a virtqueue outside its memory")]
    Misplaced,
    #[error("the guest left out a virtqueue")]
    Missing,
}

/// One request. A malformed one has no buffers at all, so every device fails it as too short.
pub struct Chain<'m> {
    head: u16,
    pub readable: Buffers<'m>,
    pub writable: Buffers<'m>,
}

pub struct Virtqueue {
    ring: Queue,
    interrupt: Arc<dyn Interrupt>,
    has_unannounced: bool,
    taken_this_turn: usize,
    /// How long `serve_all` waits for a further request.
    pub patience: Duration,
}

impl Virtqueue {
    pub fn new(ring: Queue, memory: &Memory, interrupt: Arc<dyn Interrupt>) -> Result<Self, QueueError> {
        if ring.is_valid(memory) {
            Ok(Self { ring, interrupt, has_unannounced: false, taken_this_turn: 0, patience: Duration::ZERO })
        } else {
            Err(QueueError::Misplaced)
        }
    }

    pub fn next_available(&self) -> u16 {
        self.ring.next_avail()
    }

    pub fn begin_turn(&mut self) {
        self.taken_this_turn = 0;
    }

    /// If so, requests may be waiting for which no kick will come.
    pub fn has_used_up_turn(&self) -> bool {
        self.taken_this_turn >= CHAINS_PER_TURN
    }

    /// The next request. When there is none, the turn is used up or the guest has been asked to kick for the next.
    pub fn pop<'m>(&mut self, memory: &'m Memory) -> Result<Option<Chain<'m>>, QueueError> {
        if self.has_used_up_turn() {
            return Ok(None);
        }
        let mut descriptors = self.ring.iter(memory)?.next();
        if descriptors.is_none() && self.ring.enable_notification(memory)? {
            descriptors = self.ring.iter(memory)?.next();
        }
        let Some(descriptors) = descriptors else { return Ok(None) };
        self.taken_this_turn += 1;
        let empty = |head| Chain { head, readable: Buffers::default(), writable: Buffers::default() };
        let mut chain = empty(descriptors.head_index());
        for (index, descriptor) in descriptors.enumerate() {
            if index >= MAX_BUFFERS {
                return Ok(Some(empty(chain.head)));
            }
            let buffers = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            for slice in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                let Ok(slice) = slice else { return Ok(Some(empty(chain.head))) };
                buffers.push(slice);
            }
        }
        Ok(Some(chain))
    }

    /// Watches the ring for a moment. The guest has not been asked to kick yet, which spares it an exit, and us a
    /// sleep, if its next request follows at once.
    fn linger(&self, memory: &Memory) -> Result<(), QueueError> {
        let deadline = Instant::now() + self.patience;
        while Instant::now() < deadline && self.ring.avail_idx(memory, Ordering::Acquire)?.0 == self.ring.next_avail() {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Makes the last chain come out of `pop` again.
    pub fn put_back(&mut self, _chain: Chain<'_>) {
        self.ring.go_to_previous_position();
    }

    pub fn complete(&mut self, memory: &Memory, chain: &Chain<'_>, written: usize) -> Result<(), QueueError> {
        self.has_unannounced = true;
        Ok(self.ring.add_used(memory, chain.head, u32::try_from(written).unwrap_or(u32::MAX))?)
    }

    /// Interrupts the guest, if it wants to hear of the chains completed since the last time.
    pub fn announce(&mut self, memory: &Memory) -> Result<(), QueueError> {
        if std::mem::take(&mut self.has_unannounced) && self.ring.needs_notification(memory)? {
            self.interrupt.signal();
        }
        Ok(())
    }

    /// Serves waiting requests; `serve` returns how many bytes it wrote.
    pub fn serve_all(
        &mut self,
        memory: &Memory,
        mut serve: impl FnMut(&mut Chain<'_>) -> usize,
    ) -> Result<(), QueueError> {
        while let Some(mut chain) = self.pop(memory)? {
            let written = serve(&mut chain);
            self.complete(memory, &chain, written)?;
            self.announce(memory)?;
            self.linger(memory)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
    use vm_memory::{Bytes, GuestAddress};

    use super::super::fuzzing::{Rings, descriptor};
    use super::super::mock::Unheard;
    use super::*;

    #[test]
    fn empty_buffers_count_towards_the_length_of_a_chain() {
        for (count, room) in [(1024u16, 8), (1025, 0)] {
            let memory = Memory::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
            let mut table = descriptor(0x800, 8, VRING_DESC_F_WRITE | VRING_DESC_F_NEXT, 1);
            for next in 2..=count {
                table.extend(descriptor(0, 0, if next < count { VRING_DESC_F_NEXT } else { 0 }, next));
            }
            memory.write_slice(&table, GuestAddress(0x1000)).unwrap();
            let head = descriptor(0x1000, u32::from(count) * 16, VRING_DESC_F_INDIRECT, 0);
            memory.write_slice(&head, GuestAddress(Rings::APART.table)).unwrap();
            Rings::APART.offer(&memory, 0);
            let mut queue = Rings::APART.queue(&memory, Arc::new(Unheard)).unwrap();
            assert_eq!(queue.pop(&memory).unwrap().unwrap().writable.len(), room);
        }
    }
}
