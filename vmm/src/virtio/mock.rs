//! A guest driver for tests: real rings in real guest memory, and no hypervisor.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::HashMap;
use std::sync::Arc;

use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::RawDescriptor;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{Device, Interrupt, QueueError, Virtqueue};
use crate::Memory;

pub const MEMORY_SIZE: usize = 16 << 20;
const SIZE: u16 = 256;
const AVAILABLE: u32 = 0x1000;
const USED: u32 = 0x2000;

pub struct Unheard;

impl Interrupt for Unheard {
    fn signal(&self) {}
}

#[derive(Default)]
struct Ring {
    next_descriptor: u16,
    offered: u16,
    seen: u16,
    writable: HashMap<u32, Vec<(u64, u32)>>,
}

pub struct Driver {
    device: Box<dyn Device>,
    memory: Memory,
    queues: Vec<Virtqueue>,
    rings: Vec<Ring>,
    next_buffer: u64,
}

fn place(queue: usize, offset: u32) -> u32 {
    (u32::try_from(queue).unwrap() + 1) * 0x4000 + offset
}

impl Driver {
    pub fn new(device: impl Device + 'static) -> Self {
        let memory = Memory::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)]).unwrap();
        let queue = |index| {
            let mut ring = Queue::new(SIZE).unwrap();
            ring.set_desc_table_address(Some(place(index, 0)), None);
            ring.set_avail_ring_address(Some(place(index, AVAILABLE)), None);
            ring.set_used_ring_address(Some(place(index, USED)), None);
            ring.set_ready(true);
            Virtqueue::new(ring, &memory, Arc::new(Unheard)).unwrap()
        };
        let queues: Vec<_> = (0..device.describe().served_queues).map(queue).collect();
        let rings = queues.iter().map(|_| Ring::default()).collect();
        Self { device: Box::new(device), memory, queues, rings, next_buffer: 1 << 20 }
    }

    /// Offers a chain of these buffers: first those for the device to read, then the sizes of those for it to fill.
    pub fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) {
        let mut buffers = Vec::new();
        let lengths = readable.iter().map(|bytes| u32::try_from(bytes.len()).unwrap()).chain(writable.iter().copied());
        for (index, length) in lengths.enumerate() {
            let address = self.next_buffer;
            self.next_buffer += u64::from(length) + 8;
            readable.get(index).inspect(|bytes| self.memory.write_slice(bytes, GuestAddress(address)).unwrap());
            let next = if index + 1 < readable.len() + writable.len() { VRING_DESC_F_NEXT } else { 0 };
            let flags = next | if index < readable.len() { 0 } else { VRING_DESC_F_WRITE };
            buffers.push((address, length, u16::try_from(flags).unwrap()));
        }
        let head = self.offer_raw(queue, &buffers);
        let writable = buffers[readable.len()..].iter().map(|(address, length, _)| (*address, *length));
        self.rings[queue].writable.insert(head.into(), writable.collect());
    }

    /// Offers descriptors of any address, length and flags.
    pub fn offer_raw(&mut self, queue: usize, descriptors: &[(u64, u32, u16)]) -> u16 {
        let ring = &mut self.rings[queue];
        let at = |offset| GuestAddress(place(queue, offset).into());
        let head = ring.next_descriptor;
        for (address, length, flags) in descriptors {
            let index = ring.next_descriptor;
            ring.next_descriptor = (index + 1) % SIZE;
            let descriptor = RawDescriptor::from(Descriptor::new(*address, *length, *flags, ring.next_descriptor));
            self.memory.write_obj(descriptor, at(u32::from(index) * 16)).unwrap();
        }
        self.memory.write_obj(head, at(AVAILABLE + 4 + u32::from(ring.offered % SIZE) * 2)).unwrap();
        ring.offered += 1;
        self.memory.write_obj(ring.offered, at(AVAILABLE + 2)).unwrap();
        head
    }

    pub fn process(&mut self) -> Result<(), QueueError> {
        self.queues.iter_mut().for_each(Virtqueue::begin_turn);
        self.device.process(&self.memory, &mut self.queues)
    }

    /// What the device wrote to the next chain that it completed.
    pub fn completed(&mut self, queue: usize) -> Option<Vec<u8>> {
        let ring = &mut self.rings[queue];
        let at = |offset| GuestAddress(place(queue, offset).into());
        if self.memory.read_obj::<u16>(at(USED + 2)).unwrap() == ring.seen {
            return None;
        }
        let [head, written]: [u32; 2] = self.memory.read_obj(at(USED + 4 + u32::from(ring.seen % SIZE) * 8)).unwrap();
        ring.seen += 1;
        let mut bytes = Vec::new();
        for (address, length) in ring.writable.remove(&head).unwrap_or_default() {
            self.memory.write_all_volatile_to(GuestAddress(address), &mut bytes, length as usize).unwrap();
        }
        bytes.truncate(written as usize);
        Some(bytes)
    }

    pub fn request(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) -> Vec<u8> {
        self.offer(queue, readable, writable);
        self.process().unwrap();
        self.completed(queue).expect("the device did not complete the request")
    }
}
