//! The virtio-mmio transport, version 2: the registers through which a driver finds and sets up a device.
//!
//! The guest may write any value to any register, in any order.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::QueueState;
use vmm_sys_util::eventfd::EventFd;
use vmtool_trace::OrTrace;

use crate::GuestRam;
use crate::virtio::{DeviceWorker, FEATURE_EVENT_IDX, Interrupt, MAX_QUEUE_SIZE, Virtqueue};

const MAGIC_VALUE: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR_ID: u32 = u32::from_le_bytes(*b"vmtl");

/// A device's interrupt: its `InterruptStatus` register, and the irqfd that raises its line.
struct MmioInterrupt {
    status: AtomicU32,
    irqfd: EventFd,
}

impl Interrupt for MmioInterrupt {
    fn signal(&self) {
        self.status.fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
        self.irqfd.write(1).ok_or_trace("signal a device's irqfd");
    }
}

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
    worker: DeviceWorker,
    memory: GuestRam,
    /// The ioeventfd of each queue. KVM signals it when the driver writes `QueueNotify`, so that write never gets here.
    kicks: Vec<Arc<OwnedFd>>,
    interrupt: Arc<MmioInterrupt>,
    registers: Registers,
}

impl MmioTransport {
    pub fn new(worker: DeviceWorker, memory: GuestRam, kicks: Vec<Arc<OwnedFd>>, irqfd: EventFd) -> Self {
        let interrupt = Arc::new(MmioInterrupt { status: AtomicU32::new(0), irqfd });
        let mut transport = Self { worker, memory, kicks, interrupt, registers: Registers::default() };
        transport.reset();
        transport
    }

    /// Handles the guest's read of a register or of the configuration space. An unknown register reads as zero.
    pub fn read(&mut self, offset: u32, data: &mut [u8]) {
        let info = &self.worker.info;
        if let Some(config_offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            info.read_config(config_offset as usize, data);
            return;
        }
        let queue = self.registers.queues.get(self.registers.queue_sel as usize);
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC_VALUE,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => info.id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR_ID,
            VIRTIO_MMIO_DEVICE_FEATURES => get_word(info.features, self.registers.device_features_sel),
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt.status.load(Ordering::SeqCst),
            VIRTIO_MMIO_STATUS => self.registers.status,
            // A length of all ones says that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        };
        for (target, byte) in data.iter_mut().zip(value.to_le_bytes()) {
            *target = byte;
        }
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
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.interrupt.status.fetch_and(!value, Ordering::SeqCst);
            }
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
        self.interrupt.status.store(0, Ordering::SeqCst);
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
        self.worker.start(self.memory.clone(), queues, self.kicks.clone())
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use vm_memory::GuestAddress;

    use super::*;
    use crate::virtio::fuzzing::fixed_seed_config;
    use crate::virtio::rng::Rng;

    /// The status that a driver ends with: ACKNOWLEDGE, DRIVER, DRIVER_OK and FEATURES_OK.
    const STATUS_LIVE: u32 = 15;

    fn transport() -> MmioTransport {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
        let device = DeviceWorker::new(Box::new(Rng), crate::supervisor::Supervisor::new().0);
        MmioTransport::new(device, memory, Vec::new(), EventFd::new(0).unwrap())
    }

    fn read(transport: &mut MmioTransport, offset: u32) -> u32 {
        let mut data = [0; 4];
        transport.read(offset, &mut data);
        u32::from_le_bytes(data)
    }

    #[test]
    fn a_queue_outside_memory_fails_the_device() {
        let mut transport = transport();
        for (offset, value) in [
            (VIRTIO_MMIO_QUEUE_NUM, 8),
            (VIRTIO_MMIO_QUEUE_DESC_HIGH, 1),
            (VIRTIO_MMIO_QUEUE_READY, 1),
            (VIRTIO_MMIO_STATUS, STATUS_LIVE),
        ] {
            transport.write(offset, &value.to_le_bytes());
        }
        assert_eq!(read(&mut transport, VIRTIO_MMIO_STATUS), STATUS_LIVE | VIRTIO_CONFIG_S_NEEDS_RESET);
    }

    /// Writes that start the device on a valid queue, which random ones would hardly ever do.
    const SET_UP: [(u32, u32); 5] = [
        (VIRTIO_MMIO_QUEUE_NUM, 8),
        (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x100),
        (VIRTIO_MMIO_QUEUE_USED_LOW, 0x200),
        (VIRTIO_MMIO_QUEUE_READY, 1),
        (VIRTIO_MMIO_STATUS, STATUS_LIVE),
    ];

    /// Generates random register writes, with [`SET_UP`] mixed in.
    fn writes() -> impl Strategy<Value = Vec<(u32, u32)>> {
        let random = ((0..0x44u32).prop_map(|register| register * 4), prop_oneof![0..20u32, any::<u32>()]);
        let run = prop_oneof![9 => random.prop_map(|write| vec![write]), 1 => Just(SET_UP.to_vec())];
        prop::collection::vec(run, 0..200).prop_map(|runs| runs.concat())
    }

    proptest! {
        #![proptest_config(fixed_seed_config(256))]

        #[test]
        fn a_reset_recovers_from_any_writes(writes in writes()) {
            let mut transport = transport();
            for (offset, value) in writes {
                transport.write(offset, &value.to_le_bytes());
                read(&mut transport, offset);
            }
            transport.write(VIRTIO_MMIO_STATUS, &[0; 4]);
            prop_assert_eq!(read(&mut transport, VIRTIO_MMIO_STATUS), 0);
            prop_assert_eq!(read(&mut transport, VIRTIO_MMIO_QUEUE_NUM_MAX), u32::from(MAX_QUEUE_SIZE));
            for (offset, value) in SET_UP {
                transport.write(offset, &value.to_le_bytes());
            }
            prop_assert_eq!(read(&mut transport, VIRTIO_MMIO_STATUS), STATUS_LIVE);
            prop_assert_eq!(transport.worker.stop().len(), 1);
        }
    }
}
