//! A split virtqueue that checks each descriptor chain, so that a device sees only buffers which lie in guest memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::Interrupt;
use super::buffers::GuestBuffers;
use crate::GuestRam;

/// The most descriptors in one chain. Without a limit, an indirect table could make a chain of 65,535.
const MAX_CHAIN_LENGTH: usize = 1024;
/// The most chains to take from a queue in one pass. A guest can keep a queue full for ever, which would otherwise
/// starve the device's other queues and hold up a reset.
const CHAIN_BUDGET: usize = 1024;

/// Why a queue cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error("the guest broke a virtqueue")]
    Ring(#[from] virtio_queue::Error),
    #[error("the guest placed a virtqueue outside its memory")]
    OutsideMemory,
    #[error("the guest left out a virtqueue")]
    Missing,
}

/// One request from the driver. A malformed chain has no buffers at all, so every device fails it as too short.
pub struct DescriptorChain<'m> {
    /// The index of the first descriptor, which identifies the chain in the used ring.
    head: u16,
    /// The buffers that the device may read.
    pub readable: GuestBuffers<'m>,
    /// The buffers that the device may write.
    pub writable: GuestBuffers<'m>,
}

impl<'m> DescriptorChain<'m> {
    fn new(head: u16, descriptors: &[Descriptor], memory: &'m GuestRam) -> Self {
        let empty = || Self { head, readable: GuestBuffers::default(), writable: GuestBuffers::default() };
        if descriptors.len() > MAX_CHAIN_LENGTH {
            return empty();
        }
        let mut chain = empty();
        for descriptor in descriptors {
            let buffers = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            for slice in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                let Ok(slice) = slice else { return empty() };
                buffers.push(slice);
            }
        }
        chain
    }
}

/// A request that can move to another thread. It keeps guest memory mapped, and has its own copy of the descriptors.
pub struct OwnedChain {
    head: u16,
    descriptors: Vec<Descriptor>,
    memory: GuestRam,
}

impl OwnedChain {
    /// Returns the request's buffers, from their start.
    pub fn buffers(&self) -> DescriptorChain<'_> {
        DescriptorChain::new(self.head, &self.descriptors, &self.memory)
    }
}

/// The device's side of one virtqueue.
pub struct Virtqueue {
    ring: Queue,
    interrupt: Arc<dyn Interrupt>,
    /// Whether a chain was added to the used ring since the last call of [`Self::notify_driver`].
    has_new_used: bool,
    /// How much of [`CHAIN_BUDGET`] is spent.
    chains_popped: usize,
    /// The descriptors of the chain that was taken last.
    last_descriptors: Vec<Descriptor>,
}

impl Virtqueue {
    /// Checks that `ring` is ready and lies in `memory`, and wraps it.
    pub fn new(ring: Queue, memory: &GuestRam, interrupt: Arc<dyn Interrupt>) -> Result<Self, QueueError> {
        if !ring.is_valid(memory) {
            return Err(QueueError::OutsideMemory);
        }
        Ok(Self { ring, interrupt, has_new_used: false, chains_popped: 0, last_descriptors: Vec::new() })
    }

    /// Like [`Self::new`], for the size, addresses and position that a transport has collected in `state`.
    pub fn from_state(state: QueueState, memory: &GuestRam, interrupt: Arc<dyn Interrupt>) -> Result<Self, QueueError> {
        Self::new(Queue::try_from(state)?, memory, interrupt)
    }

    /// Returns the position in the available ring from which the next chain will be taken.
    pub fn next_avail(&self) -> u16 {
        self.ring.next_avail()
    }

    /// Starts a new pass, in which [`Self::pop`] returns up to [`CHAIN_BUDGET`] chains.
    pub fn reset_budget(&mut self) {
        self.chains_popped = 0;
    }

    /// Whether this pass has taken all the chains that it may. If so, more may be waiting, and no kick will
    /// come for them.
    pub fn is_budget_exhausted(&self) -> bool {
        self.chains_popped >= CHAIN_BUDGET
    }

    /// Takes the next request.
    ///
    /// `None` means that the budget is exhausted, or that the queue is empty and the driver has been asked to kick when
    /// it adds a request.
    pub fn pop<'m>(&mut self, memory: &'m GuestRam) -> Result<Option<DescriptorChain<'m>>, QueueError> {
        if self.is_budget_exhausted() {
            return Ok(None);
        }
        let mut descriptors = self.ring.iter(memory)?.next();
        // A request that arrives just before notifications are enabled gets no kick, so look once more.
        if descriptors.is_none() && self.ring.enable_notification(memory)? {
            descriptors = self.ring.iter(memory)?.next();
        }
        let Some(descriptors) = descriptors else { return Ok(None) };
        self.chains_popped += 1;
        let head = descriptors.head_index();
        self.last_descriptors.clear();
        self.last_descriptors.extend(descriptors.take(MAX_CHAIN_LENGTH + 1));
        Ok(Some(DescriptorChain::new(head, &self.last_descriptors, memory)))
    }

    /// Returns how many requests the driver claims to have waiting.
    pub fn waiting(&self, memory: &GuestRam) -> Result<u16, QueueError> {
        Ok(self.ring.avail_idx(memory, Ordering::Acquire)?.0.wrapping_sub(self.ring.next_avail()))
    }

    /// Asks the driver not to kick until `count` requests are waiting. That kick can be missed, so the caller must also
    /// look after some time. The next [`Self::pop`] that finds the queue empty asks for every kick again.
    pub fn postpone_kick(&mut self, memory: &GuestRam, count: u16) -> Result<(), QueueError> {
        if !self.ring.event_idx_enabled() {
            return Ok(());
        }
        // The `avail_event` field follows the used ring's flags, index and entries.
        let address = GuestAddress(self.ring.used_ring() + 4 + 8 * u64::from(self.ring.size()));
        let index = self.ring.next_avail().wrapping_add(count).wrapping_sub(1);
        memory.store(index.to_le(), address, Ordering::Relaxed).map_err(|_| QueueError::OutsideMemory)
    }

    /// Makes the chain that was taken last independent of this thread. Requests can be completed in any order.
    pub fn keep(&self, chain: DescriptorChain<'_>, memory: &GuestRam) -> OwnedChain {
        OwnedChain { head: chain.head, descriptors: self.last_descriptors.clone(), memory: memory.clone() }
    }

    /// Gives back the chain that was taken last, so that the next [`Self::pop`] returns it again.
    pub fn undo_pop(&mut self, _chain: DescriptorChain<'_>) {
        self.ring.go_to_previous_position();
    }

    /// Completes a request, for which the device has written `written` bytes. Call [`Self::notify_driver`] afterwards.
    pub fn add_used(
        &mut self,
        memory: &GuestRam,
        chain: &DescriptorChain<'_>,
        written: usize,
    ) -> Result<(), QueueError> {
        self.has_new_used = true;
        Ok(self.ring.add_used(memory, chain.head, u32::try_from(written).unwrap_or(u32::MAX))?)
    }

    /// Interrupts the guest if requests were completed since the last call, unless the driver has suppressed that.
    pub fn notify_driver(&mut self, memory: &GuestRam) -> Result<(), QueueError> {
        if std::mem::take(&mut self.has_new_used) && self.ring.needs_notification(memory)? {
            self.interrupt.signal();
        }
        Ok(())
    }

    /// Completes each waiting request with `serve`, which returns how many bytes it wrote.
    pub fn serve_all(
        &mut self,
        memory: &GuestRam,
        mut serve: impl FnMut(&mut DescriptorChain<'_>) -> usize,
    ) -> Result<(), QueueError> {
        while let Some(mut chain) = self.pop(memory)? {
            let written = serve(&mut chain);
            self.add_used(memory, &chain, written)?;
            self.notify_driver(memory)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
    use vm_memory::{Bytes, GuestAddress};

    use super::super::fuzzing::{RawQueue, descriptor};
    use super::super::mock::NoInterrupt;
    use super::*;

    #[test]
    fn empty_buffers_count_towards_the_length_of_a_chain() {
        for (count, expected_length) in [(1024u16, 8), (1025, 0)] {
            let memory = GuestRam::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
            let mut table = descriptor(0x800, 8, VRING_DESC_F_WRITE | VRING_DESC_F_NEXT, 1);
            for next in 2..=count {
                table.extend(descriptor(0, 0, if next < count { VRING_DESC_F_NEXT } else { 0 }, next));
            }
            memory.write_slice(&table, GuestAddress(0x1000)).unwrap();
            let head = descriptor(0x1000, u32::from(count) * 16, VRING_DESC_F_INDIRECT, 0);
            memory.write_slice(&head, GuestAddress(RawQueue::DISJOINT.desc_table)).unwrap();
            RawQueue::DISJOINT.offer(&memory, 0);
            let mut queue = RawQueue::DISJOINT.queue(&memory, Arc::new(NoInterrupt)).unwrap();
            assert_eq!(queue.pop(&memory).unwrap().unwrap().writable.len(), expected_length);
        }
    }
}
