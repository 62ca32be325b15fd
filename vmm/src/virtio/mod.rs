//! Virtio devices. They know guest memory, queues and an interrupt, and nothing of the machine that carries them.

pub mod balloon;
pub mod block;
mod buffers;
pub mod fs;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
#[cfg(any(test, feature = "fuzzing"))]
pub mod mock;
pub mod net;
mod queue;
pub mod rng;
pub mod vsock;
mod worker;

use std::os::fd::BorrowedFd;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use queue::{QueueError, Virtqueue};
pub use worker::Lifecycle;

use crate::Memory;

/// The largest queue, which QEMU offers whatever we say.
pub const MAX_QUEUE_SIZE: u16 = 1024;
pub const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
const COMMON_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | EVENT_IDX;

/// Tells the guest that a queue has used buffers.
pub trait Interrupt: Send + Sync {
    fn signal(&self);
}

/// What a driver learns about a device before using it.
#[derive(Debug, Clone)]
pub struct Description {
    pub name: &'static str,
    pub id: u32,
    pub features: u64,
    /// The queues that the device works on.
    pub served_queues: usize,
    /// Further queues that a driver sets up and we never touch.
    pub idle_queues: usize,
    pub config: Vec<u8>,
}

impl Description {
    fn new(name: &'static str, id: u32, served_queues: usize) -> Self {
        Self { name, id, features: COMMON_FEATURES, served_queues, idle_queues: 0, config: Vec::new() }
    }

    /// Bytes beyond the configuration read as zero.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        let mut config = self.config.iter().skip(offset);
        data.fill_with(|| config.next().copied().unwrap_or(0));
    }
}

pub trait Device: Send {
    fn describe(&self) -> Description;

    /// Works until the queues are empty or their turn is over. A bad request fails only itself; an error means a broken queue,
    /// and ends the VM.
    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError>;

    /// Becomes readable when the host has work for the device.
    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
