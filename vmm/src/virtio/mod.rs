//! The virtio devices. A device knows guest memory, its queues and an interrupt, but not the machine or the transport.
//!
//! Nothing that the guest puts in a queue is trusted.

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
use std::time::Duration;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use queue::{QueueError, Virtqueue};
pub use worker::DeviceWorker;

use crate::GuestRam;

/// The largest queue size. QEMU offers this size to the driver whatever a vhost-user back end says.
pub const MAX_QUEUE_SIZE: u16 = 1024;
/// The feature with which each side tells the other at which ring index it next wants a notification.
pub const FEATURE_EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
/// The features that a device offers by default.
const COMMON_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | FEATURE_EVENT_IDX;

/// Tells the guest that a queue has used buffers.
pub trait Interrupt: Send + Sync {
    fn signal(&self);
}

/// What a driver learns about a device before using it.
#[derive(Debug, Clone)]
pub struct DeviceInfo {
    /// The name for the device's thread, traces and errors.
    pub name: &'static str,
    /// The virtio device id, which says what type of device it is.
    pub id: u32,
    /// The feature bits that the device offers.
    pub features: u64,
    /// The number of queues that the device processes.
    pub served_queues: usize,
    /// The number of further queues that the driver sets up, but the device never uses.
    pub unused_queues: usize,
    /// The device configuration space, which never changes.
    pub config: Vec<u8>,
}

impl DeviceInfo {
    fn new(name: &'static str, id: u32, served_queues: usize) -> Self {
        Self { name, id, features: COMMON_FEATURES, served_queues, unused_queues: 0, config: Vec::new() }
    }

    /// Fills `data` from the configuration space. Bytes beyond its end read as zero.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        let mut config = self.config.iter().skip(offset);
        data.fill_with(|| config.next().copied().unwrap_or(0));
    }
}

/// A virtio device, which a [`DeviceWorker`] runs on a thread of its own.
pub trait VirtioDevice: Send {
    fn info(&self) -> DeviceInfo;

    /// Processes requests until the queues are empty or their budgets are exhausted.
    ///
    /// A bad request fails only that request. An error from this method means that a queue is broken, and ends the VM.
    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError>;

    /// Returns a descriptor that becomes readable when the host has work for the device, if the device has one.
    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Returns how soon [`Self::process`] must be called again even if nothing happens, if it must.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Completes every request that the device has taken but not completed. It then no longer touches guest memory.
    fn drain(&mut self, _memory: &GuestRam, _queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        Ok(())
    }
}
