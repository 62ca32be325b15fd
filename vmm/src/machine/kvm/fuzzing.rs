//! Fuzzes the virtio-mmio transport with arbitrary register writes, while the device runs on its own thread.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::EventfdFlags;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use vm_memory::{Bytes, GuestAddress};

use super::mmio::MmioTransport;
use super::workers::WorkerManager;
use crate::GuestRam;
use crate::arch::MmioSlot;
use crate::supervisor::Supervisor;
use crate::virtio::fuzzing::{Input, RawQueue, descriptor};
use crate::virtio::rng::Rng;
use crate::virtio::{DeviceWorker, Interrupt, MAX_QUEUE_SIZE};

const MEMORY_SIZE: usize = 0x1000;
/// The status that a driver ends with: ACKNOWLEDGE, DRIVER, DRIVER_OK and FEATURES_OK.
const STATUS_LIVE: u32 = 15;
/// Writes that start the device on [`RawQueue::DISJOINT`], which random ones would hardly ever do.
const SET_UP: [(u32, u64); 6] = [
    (VIRTIO_MMIO_QUEUE_NUM, RawQueue::DISJOINT.size as u64),
    (VIRTIO_MMIO_QUEUE_DESC_LOW, RawQueue::DISJOINT.desc_table),
    (VIRTIO_MMIO_QUEUE_AVAIL_LOW, RawQueue::DISJOINT.avail_ring),
    (VIRTIO_MMIO_QUEUE_USED_LOW, RawQueue::DISJOINT.used_ring),
    (VIRTIO_MMIO_QUEUE_READY, 1),
    (VIRTIO_MMIO_STATUS, STATUS_LIVE as u64),
];
/// Register values that are worth trying: statuses, queue sizes, addresses of rings, and the edges of memory.
const VALUES: &[u32] = &[0, 1, 2, 3, 4, 15, 16, 1024, 0x100, 0x200, 0x300, 0xff0, 0x1000, 1 << 29, u32::MAX];
const TIMEOUT: Duration = Duration::from_secs(15);

struct CountedInterrupt(mpsc::Sender<()>);

impl Interrupt for CountedInterrupt {
    fn signal(&self) {
        // The receiver is gone once the harness has ended.
        self.0.send(()).ok();
    }
}

/// Plays the driver of an rng device.
struct Driver {
    transport: MmioTransport,
    memory: GuestRam,
    kick: Arc<OwnedFd>,
    interrupts: mpsc::Receiver<()>,
    manager: JoinHandle<std::io::Result<()>>,
}

impl Driver {
    fn new() -> Self {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)]).unwrap();
        let (manager, mut handles) = WorkerManager::new(vec![DeviceWorker::new(Box::new(Rng), Supervisor::new().0)]);
        let kick = Arc::new(rustix::event::eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        let (sender, interrupts) = mpsc::channel();
        let interrupt = Arc::new(CountedInterrupt(sender));
        let transport = MmioTransport::new(handles.remove(0), memory.clone(), kick.clone(), interrupt);
        Self { transport, memory, kick, interrupts, manager: thread::spawn(|| manager.run()) }
    }

    fn read(&self, offset: u32) -> u32 {
        let mut registers = self.transport.constant_registers().chain(self.transport.variable_registers());
        registers.find(|(at, _)| *at == offset).map_or(0, |(_, value)| value)
    }

    fn write_all(&mut self, writes: &[(u32, u64)]) {
        for (offset, value) in writes {
            self.transport.write(*offset, &value.to_le_bytes()[..4]);
        }
    }

    /// Offers a buffer for random bytes, and kicks the device.
    fn request(&self) {
        let queue = RawQueue::DISJOINT;
        self.memory.write_slice(&descriptor(0x800, 16, VRING_DESC_F_WRITE, 0), GuestAddress(queue.desc_table)).unwrap();
        queue.offer(&self.memory, 0);
        rustix::io::write(&self.kick, &1u64.to_ne_bytes()).unwrap();
    }

    fn step(&mut self, input: &mut Input<'_>) {
        match input.below(16) {
            0 => self.write_all(&SET_UP),
            1 => self.write_all(&[input.pick(&SET_UP)]),
            2 => self.write_all(&[(VIRTIO_MMIO_STATUS, input.below(16).into())]),
            3 | 4 => self.request(),
            5 => {
                let (address, length) = (input.any::<u16>() % 0x400, input.below(32));
                self.memory.write_slice(input.bytes(length.into()), GuestAddress(address.into())).unwrap();
            }
            // A write of any width, at any offset.
            6 => {
                let (offset, length) = (input.any::<u32>() % MmioSlot::SIZE, input.below(9));
                self.transport.write(offset, input.bytes(length.into()));
            }
            _ => self.write_all(&[(u32::from(input.below(0x44)) * 4, input.mostly(VALUES).into())]),
        }
    }
}

/// Makes the writes that `input` encodes, and panics unless a reset then brings the device back to work.
pub fn mmio_writes(input: &[u8]) {
    let input = &mut Input(input);
    let mut driver = Driver::new();
    while !input.is_spent() {
        driver.step(input);
    }

    driver.write_all(&[(VIRTIO_MMIO_STATUS, 0)]);
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), 0);
    assert_eq!(driver.read(VIRTIO_MMIO_QUEUE_NUM_MAX), u32::from(MAX_QUEUE_SIZE));
    driver.memory.write_slice(&[0; MEMORY_SIZE], GuestAddress(0)).unwrap();
    driver.interrupts.try_iter().for_each(drop);
    driver.write_all(&SET_UP);
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), STATUS_LIVE);
    driver.request();
    driver.interrupts.recv_timeout(TIMEOUT).expect("the device does not work after a reset");
    let used_index: u16 = driver.memory.read_obj(GuestAddress(RawQueue::DISJOINT.used_ring + 2)).unwrap();
    assert_eq!(used_index, 1, "the device has kept its position across a reset");
    drop(driver.transport);
    driver.manager.join().unwrap().unwrap();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;

    use super::*;
    use crate::virtio::fuzzing::fixed_seed_config;

    #[test]
    fn a_queue_outside_memory_fails_the_device() {
        let mut driver = Driver::new();
        driver.write_all(&[(VIRTIO_MMIO_QUEUE_DESC_HIGH, 1)]);
        driver.write_all(&SET_UP);
        assert_eq!(driver.read(VIRTIO_MMIO_STATUS), STATUS_LIVE | VIRTIO_CONFIG_S_NEEDS_RESET);
    }

    proptest! {
        #![proptest_config(fixed_seed_config(256))]

        #[test]
        fn a_reset_recovers_from_any_writes(input in prop::collection::vec(any::<u8>(), 0..600)) {
            mmio_writes(&input);
        }
    }
}
