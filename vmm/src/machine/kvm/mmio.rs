//! The virtio-mmio transport, version 2: the registers through which a driver finds and sets up a device.
//!
//! The guest may write any value to any register, in any order. Its reads never get here: the transport lists the values
//! of its registers, and the bus keeps a copy of them in the guest's address space.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::QueueState;

use super::workers::WorkerHandle;
use crate::GuestRam;
use crate::virtio::{FEATURE_EVENT_IDX, Interrupt, MAX_QUEUE_SIZE, Virtqueue};

const MAGIC_VALUE: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR_ID: u32 = u32::from_le_bytes(*b"vmtl");

/// The offsets and values of the registers of a slot without a device. Linux skips a slot whose device id is 0.
pub const EMPTY_SLOT_REGISTERS: [(u32, u32); 3] =
    [(VIRTIO_MMIO_MAGIC_VALUE, MAGIC_VALUE), (VIRTIO_MMIO_VERSION, VERSION), (VIRTIO_MMIO_VENDOR_ID, VENDOR_ID)];

/// The values that the driver has written since the last reset.
#[derive(Default)]
struct Registers {
    status: u32,
    device_features_sel: u32,
    driver_features_sel: u32,
    driver_features: u64,
    queue_sel: u32,
    queues: Vec<QueueState>,
}

/// One device behind its virtio-mmio registers.
pub struct MmioTransport {
    worker: WorkerHandle,
    memory: GuestRam,
    /// The ioeventfd that KVM signals when the driver writes `QueueNotify`, so that write never gets here.
    kick: Arc<OwnedFd>,
    interrupt: Arc<dyn Interrupt>,
    registers: Registers,
}

impl MmioTransport {
    pub fn new(worker: WorkerHandle, memory: GuestRam, kick: Arc<OwnedFd>, interrupt: Arc<dyn Interrupt>) -> Self {
        let mut transport = Self { worker, memory, kick, interrupt, registers: Registers::default() };
        transport.reset();
        transport
    }

    /// Lists the offsets and values of the registers that never change, with the configuration space.
    pub fn constant_registers(&self) -> impl Iterator<Item = (u32, u32)> {
        let info = &self.worker.info;
        let registers = [
            (VIRTIO_MMIO_DEVICE_ID, info.id),
            // The only cause of an interrupt is a used buffer, and a driver that finds none just returns.
            (VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_INT_VRING),
            // A length of all ones says that there is no shared memory region.
            (VIRTIO_MMIO_SHM_LEN_LOW, u32::MAX),
            (VIRTIO_MMIO_SHM_LEN_HIGH, u32::MAX),
        ];
        let config = (0..info.config.len()).step_by(size_of::<u32>()).map(|offset| {
            let mut word = [0; size_of::<u32>()];
            info.read_config(offset, &mut word);
            u32::from_le_bytes(word)
        });
        let config_offsets = (VIRTIO_MMIO_CONFIG..).step_by(size_of::<u32>());
        EMPTY_SLOT_REGISTERS.into_iter().chain(registers).chain(config_offsets.zip(config))
    }

    /// Lists the offsets and values of the registers that a write can change. All others read as zero.
    pub fn variable_registers(&self) -> [(u32, u32); 4] {
        let queue = self.registers.queues.get(self.registers.queue_sel as usize);
        [
            (VIRTIO_MMIO_DEVICE_FEATURES, get_word(self.worker.info.features, self.registers.device_features_sel)),
            (VIRTIO_MMIO_QUEUE_NUM_MAX, queue.map_or(0, |queue| queue.max_size.into())),
            (VIRTIO_MMIO_QUEUE_READY, queue.is_some_and(|queue| queue.ready).into()),
            (VIRTIO_MMIO_STATUS, self.registers.status),
        ]
    }

    /// Handles the guest's write to a register. It is ignored if the register is unknown, or the write is not
    /// 32 bits wide.
    pub fn write(&mut self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_sel = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_sel = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                set_word(&mut registers.driver_features, registers.driver_features_sel, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_sel = value,
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => {
                if let Some(queue) = registers.queues.get_mut(registers.queue_sel as usize) {
                    write_queue_register(queue, offset, value);
                }
            }
        }
    }

    fn reset(&mut self) {
        self.worker.stop();
        let queue_count = self.worker.info.served_queues + self.worker.info.unused_queues;
        let queues = vec![QueueState { max_size: MAX_QUEUE_SIZE, ..QueueState::default() }; queue_count];
        self.registers = Registers { queues, ..Registers::default() };
    }

    /// Sets bits in the device status, and activates the device when the driver first sets `DRIVER_OK`.
    fn set_status(&mut self, status: u32) {
        let newly_set = status & !self.registers.status;
        self.registers.status |= status;
        if newly_set & VIRTIO_CONFIG_S_DRIVER_OK != 0
            && let Err(error) = self.activate()
        {
            tracing::debug!(device = self.worker.info.name, %error, "cannot activate a device");
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        }
    }

    /// Checks the queues that the driver has set up, and starts the device on them.
    fn activate(&mut self) -> io::Result<()> {
        let event_idx_enabled = self.registers.driver_features & FEATURE_EVENT_IDX != 0;
        let mut queues = Vec::new();
        for state in self.registers.queues.iter().take(self.worker.info.served_queues) {
            let state = QueueState { event_idx_enabled, ..*state };
            queues.push(Virtqueue::from_state(state, &self.memory, self.interrupt.clone()).map_err(io::Error::other)?);
        }
        self.worker.start(self.memory.clone(), queues, self.kick.clone());
        Ok(())
    }
}

/// Handles a write to one of the registers that belong to the selected queue.
fn write_queue_register(queue: &mut QueueState, offset: u32, value: u32) {
    match offset {
        VIRTIO_MMIO_QUEUE_NUM => queue.size = value.try_into().unwrap_or(0),
        VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
        VIRTIO_MMIO_QUEUE_DESC_LOW => set_word(&mut queue.desc_table, 0, value),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => set_word(&mut queue.desc_table, 1, value),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_word(&mut queue.avail_ring, 0, value),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_word(&mut queue.avail_ring, 1, value),
        VIRTIO_MMIO_QUEUE_USED_LOW => set_word(&mut queue.used_ring, 0, value),
        VIRTIO_MMIO_QUEUE_USED_HIGH => set_word(&mut queue.used_ring, 1, value),
        _ => {}
    }
}

/// Returns the low 32 bits of `value` for index 0, the high 32 bits for index 1, and zero for any other index.
fn get_word(value: u64, index: u32) -> u32 {
    let word = value.checked_shr(index.saturating_mul(32)).unwrap_or(0) & u64::from(u32::MAX);
    word.try_into().unwrap_or(0)
}

/// Sets the low 32 bits of `target` for index 0, or the high 32 bits for index 1. Any other index is ignored.
fn set_word(target: &mut u64, index: u32, word: u32) {
    if index < 2 {
        let shift = index * 32;
        *target &= !(u64::from(u32::MAX) << shift);
        *target |= u64::from(word) << shift;
    }
}
