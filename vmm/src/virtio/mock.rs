//! A mock guest driver for tests. It uses real rings in real guest memory, but no hypervisor.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::HashMap;
use std::sync::Arc;

use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::RawDescriptor;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{Interrupt, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;

pub const MEMORY_SIZE: usize = 16 << 20;
const QUEUE_SIZE: u16 = 256;
/// The memory that each queue takes. Its descriptor table comes first.
const QUEUE_AREA_SIZE: u32 = 0x4000;
const AVAIL_RING_OFFSET: u32 = 0x1000;
const USED_RING_OFFSET: u32 = 0x2000;
/// The address of the first buffer, which lies above all queues.
const BUFFERS_START: u64 = 1 << 20;

/// An interrupt that does nothing.
pub struct NoInterrupt;

impl Interrupt for NoInterrupt {
    fn signal(&self) {}
}

/// The driver's side of one queue.
#[derive(Default)]
struct DriverQueue {
    next_descriptor: u16,
    avail_idx: u16,
    /// The position in the used ring up to which the driver has read.
    last_used_idx: u16,
    /// The address and length of each writable buffer, by the head of its chain.
    writable: HashMap<u32, Vec<(u64, u32)>>,
}

/// Drives one device on the calling thread. It never reuses a buffer's memory, and does not check for a full ring.
pub struct MockDriver {
    device: Box<dyn VirtioDevice>,
    memory: GuestRam,
    device_queues: Vec<Virtqueue>,
    driver_queues: Vec<DriverQueue>,
    next_buffer_address: u64,
}

/// Returns the guest address of `offset` within the area of the queue with this index.
fn queue_address(queue: usize, offset: u32) -> u32 {
    (u32::try_from(queue).unwrap() + 1) * QUEUE_AREA_SIZE + offset
}

impl MockDriver {
    pub fn new(device: impl VirtioDevice + 'static) -> Self {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)]).unwrap();
        let mut device_queues = Vec::new();
        let mut driver_queues = Vec::new();
        for index in 0..device.info().served_queues {
            let mut ring = Queue::new(QUEUE_SIZE).unwrap();
            ring.set_desc_table_address(Some(queue_address(index, 0)), None);
            ring.set_avail_ring_address(Some(queue_address(index, AVAIL_RING_OFFSET)), None);
            ring.set_used_ring_address(Some(queue_address(index, USED_RING_OFFSET)), None);
            ring.set_ready(true);
            device_queues.push(Virtqueue::new(ring, &memory, Arc::new(NoInterrupt)).unwrap());
            driver_queues.push(DriverQueue::default());
        }
        Self { device: Box::new(device), memory, device_queues, driver_queues, next_buffer_address: BUFFERS_START }
    }

    /// Makes a chain available. `readable` holds the content of its readable buffers, and `writable` the sizes
    /// of the rest.
    pub fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) {
        let mut descriptors = Vec::new();
        let lengths = readable.iter().map(|bytes| u32::try_from(bytes.len()).unwrap()).chain(writable.iter().copied());
        for (index, length) in lengths.enumerate() {
            let address = self.next_buffer_address;
            // The gap exposes a device that takes the buffers to be contiguous.
            self.next_buffer_address += u64::from(length) + 8;
            let is_last = index + 1 == readable.len() + writable.len();
            let mut flags = if is_last { 0 } else { VRING_DESC_F_NEXT };
            match readable.get(index) {
                Some(bytes) => self.memory.write_slice(bytes, GuestAddress(address)).unwrap(),
                None => flags |= VRING_DESC_F_WRITE,
            }
            descriptors.push((address, length, u16::try_from(flags).unwrap()));
        }
        let head = self.offer_raw(queue, &descriptors);
        let writable = descriptors[readable.len()..].iter().map(|(address, length, _)| (*address, *length));
        self.driver_queues[queue].writable.insert(head.into(), writable.collect());
    }

    /// Makes a chain available whose descriptors have any address, length and flags. Returns the index of its head.
    pub fn offer_raw(&mut self, queue: usize, descriptors: &[(u64, u32, u16)]) -> u16 {
        let state = &mut self.driver_queues[queue];
        let at = |offset| GuestAddress(queue_address(queue, offset).into());
        let head = state.next_descriptor;
        for (address, length, flags) in descriptors {
            let index = state.next_descriptor;
            state.next_descriptor = (index + 1) % QUEUE_SIZE;
            let descriptor = RawDescriptor::from(Descriptor::new(*address, *length, *flags, state.next_descriptor));
            self.memory.write_obj(descriptor, at(u32::from(index) * 16)).unwrap();
        }
        // Both rings start with 16 bits of flags and a 16-bit index, and their entries follow.
        self.memory.write_obj(head, at(AVAIL_RING_OFFSET + 4 + u32::from(state.avail_idx % QUEUE_SIZE) * 2)).unwrap();
        state.avail_idx += 1;
        self.memory.write_obj(state.avail_idx, at(AVAIL_RING_OFFSET + 2)).unwrap();
        head
    }

    /// Lets the device make one pass over its queues.
    pub fn process(&mut self) -> Result<(), QueueError> {
        for queue in &mut self.device_queues {
            queue.reset_budget();
        }
        self.device.process(&self.memory, &mut self.device_queues)
    }

    /// Has the device complete the requests that it has taken, as it does before a reset.
    #[cfg(test)]
    pub fn drain(&mut self) -> Result<(), QueueError> {
        self.device.drain(&self.memory, &mut self.device_queues)
    }

    /// Takes the next chain from the used ring, and returns what the device wrote to it.
    pub fn pop_used(&mut self, queue: usize) -> Option<Vec<u8>> {
        let state = &mut self.driver_queues[queue];
        let at = |offset| GuestAddress(queue_address(queue, offset).into());
        if self.memory.read_obj::<u16>(at(USED_RING_OFFSET + 2)).unwrap() == state.last_used_idx {
            return None;
        }
        let entry = at(USED_RING_OFFSET + 4 + u32::from(state.last_used_idx % QUEUE_SIZE) * 8);
        let [head, written]: [u32; 2] = self.memory.read_obj(entry).unwrap();
        state.last_used_idx += 1;
        let mut bytes = Vec::new();
        for (address, length) in state.writable.remove(&head).unwrap_or_default() {
            self.memory.write_all_volatile_to(GuestAddress(address), &mut bytes, length as usize).unwrap();
        }
        bytes.truncate(written as usize);
        Some(bytes)
    }

    /// Offers a chain as [`Self::offer`] does, lets the device process it, and returns what the device wrote.
    pub fn request(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) -> Vec<u8> {
        self.offer(queue, readable, writable);
        self.process().unwrap();
        self.pop_used(queue).expect("the device did not complete the request")
    }
}
