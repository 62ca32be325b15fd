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
    /// How long `serve_all` waits for a further request.
    pub patience: Duration,
}

impl Virtqueue {
    pub fn new(ring: Queue, memory: &Memory, interrupt: Arc<dyn Interrupt>) -> Result<Self, QueueError> {
        if ring.is_valid(memory) {
            Ok(Self { ring, interrupt, has_unannounced: false, patience: Duration::ZERO })
        } else {
            Err(QueueError::Misplaced)
        }
    }

    pub fn next_available(&self) -> u16 {
        self.ring.next_avail()
    }

    /// The next request. When there is none, the guest has been asked to kick for the one after.
    pub fn pop<'m>(&mut self, memory: &'m Memory) -> Result<Option<Chain<'m>>, QueueError> {
        let mut descriptors = self.ring.iter(memory)?.next();
        if descriptors.is_none() && self.ring.enable_notification(memory)? {
            descriptors = self.ring.iter(memory)?.next();
        }
        let Some(descriptors) = descriptors else { return Ok(None) };
        let empty = |head| Chain { head, readable: Buffers::default(), writable: Buffers::default() };
        let mut chain = empty(descriptors.head_index());
        for (index, descriptor) in descriptors.enumerate() {
            let buffers = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            for slice in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                match slice {
                    Ok(slice) if index < MAX_BUFFERS => buffers.push(slice),
                    _ => return Ok(Some(empty(chain.head))),
                }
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
