//! The virtio-mmio transport, version 2: the registers through which a driver finds and sets up a device.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState};
use vmm_sys_util::eventfd::EventFd;

use crate::Memory;
use crate::virtio::{EVENT_IDX, Interrupt, Lifecycle, MAX_QUEUE_SIZE, QueueError, Virtqueue};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VENDOR: u32 = u32::from_le_bytes(*b"vmtl");

pub struct InterruptLine {
    status: AtomicU32,
    irqfd: EventFd,
}

impl Interrupt for InterruptLine {
    fn signal(&self) {
        self.status.fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
        self.irqfd.write(1).ok();
    }
}

/// What the driver has written since the last reset.
#[derive(Default)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    queues: Vec<QueueState>,
}

pub struct Transport {
    device: Lifecycle,
    memory: Memory,
    /// KVM signals these itself when the driver writes the notify register.
    kicks: Vec<Arc<OwnedFd>>,
    interrupt: Arc<InterruptLine>,
    registers: Registers,
}

impl Transport {
    pub fn new(device: Lifecycle, memory: Memory, kicks: Vec<Arc<OwnedFd>>, irqfd: EventFd) -> Self {
        let interrupt = Arc::new(InterruptLine { status: AtomicU32::new(0), irqfd });
        let mut transport = Self { device, memory, kicks, interrupt, registers: Registers::default() };
        transport.reset();
        transport
    }

    pub fn read(&mut self, offset: u32, data: &mut [u8]) {
        let description = &self.device.description;
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            return description.read_config(offset as usize, data);
        }
        let queue = self.registers.queues.get(self.registers.selected_queue as usize);
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => description.id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => half(description.features, self.registers.device_features_page),
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt.status.load(Ordering::SeqCst),
            VIRTIO_MMIO_STATUS => self.registers.status,
            // A length of all ones says that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        };
        data.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, value)| *byte = value);
    }

    pub fn write(&mut self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                set_half(&mut registers.driver_features, registers.driver_features_page, value)
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_INTERRUPT_ACK => drop(self.interrupt.status.fetch_and(!value, Ordering::SeqCst)),
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => {
                let Some(queue) = registers.queues.get_mut(registers.selected_queue as usize) else { return };
                // Each address is a pair of registers, the low one at a multiple of 8.
                let page = offset % 8 / 4;
                match offset {
                    VIRTIO_MMIO_QUEUE_NUM => queue.size = value.try_into().unwrap_or(0),
                    VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
                    VIRTIO_MMIO_QUEUE_DESC_LOW | VIRTIO_MMIO_QUEUE_DESC_HIGH => {
                        set_half(&mut queue.desc_table, page, value)
                    }
                    VIRTIO_MMIO_QUEUE_AVAIL_LOW | VIRTIO_MMIO_QUEUE_AVAIL_HIGH => {
                        set_half(&mut queue.avail_ring, page, value)
                    }
                    VIRTIO_MMIO_QUEUE_USED_LOW | VIRTIO_MMIO_QUEUE_USED_HIGH => {
                        set_half(&mut queue.used_ring, page, value)
                    }
                    _ => {}
                }
            }
        }
    }

    fn reset(&mut self) {
        self.device.stop();
        self.interrupt.status.store(0, Ordering::SeqCst);
        let count = self.device.description.served_queues + self.device.description.idle_queues;
        let queues = vec![QueueState { max_size: MAX_QUEUE_SIZE, ..QueueState::default() }; count];
        self.registers = Registers { queues, ..Registers::default() };
    }

    fn set_status(&mut self, status: u32) {
        let newly_set = status & !self.registers.status;
        self.registers.status |= status;
        if newly_set & VIRTIO_CONFIG_S_DRIVER_OK != 0 && self.start().is_err() {
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        }
    }

    fn start(&mut self) -> io::Result<()> {
        let event_idx_enabled = self.registers.driver_features & EVENT_IDX != 0;
        let queue = |state: &QueueState| {
            Virtqueue::new(
                Queue::try_from(QueueState { event_idx_enabled, ..*state })?,
                &self.memory,
                self.interrupt.clone(),
            )
        };
        let served = self.registers.queues.iter().take(self.device.description.served_queues);
        let queues = served.map(queue).collect::<Result<_, QueueError>>().map_err(io::Error::other)?;
        self.device.start(self.memory.clone(), queues, self.kicks.clone())
    }
}

fn half(value: u64, page: u32) -> u32 {
    let part = value.checked_shr(page.saturating_mul(32)).unwrap_or(0) & u64::from(u32::MAX);
    part.try_into().unwrap_or(0)
}

fn set_half(target: &mut u64, page: u32, value: u32) {
    if page < 2 {
        *target = *target & !(u64::from(u32::MAX) << (page * 32)) | u64::from(value) << (page * 32);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use vm_memory::GuestAddress;

    use super::*;
    use crate::virtio::fuzzing::seeded;
    use crate::virtio::rng::Rng;

    fn transport() -> Transport {
        let memory = Memory::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
        let device = Lifecycle::new(Box::new(Rng), crate::supervisor::Supervisor::new().0);
        Transport::new(device, memory, Vec::new(), EventFd::new(0).unwrap())
    }

    fn read(transport: &mut Transport, offset: u32) -> u32 {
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
            (VIRTIO_MMIO_STATUS, 15u32),
        ] {
            transport.write(offset, &value.to_le_bytes());
        }
        assert_eq!(read(&mut transport, VIRTIO_MMIO_STATUS), 15 | VIRTIO_CONFIG_S_NEEDS_RESET);
    }

    /// Writes that start the device on a valid queue, which random ones would hardly ever do.
    const SET_UP: [(u32, u32); 5] = [
        (VIRTIO_MMIO_QUEUE_NUM, 8),
        (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x100),
        (VIRTIO_MMIO_QUEUE_USED_LOW, 0x200),
        (VIRTIO_MMIO_QUEUE_READY, 1),
        (VIRTIO_MMIO_STATUS, 15),
    ];

    fn writes() -> impl Strategy<Value = Vec<(u32, u32)>> {
        let wild = ((0..0x44u32).prop_map(|register| register * 4), prop_oneof![0..20u32, any::<u32>()]);
        let run = prop_oneof![9 => wild.prop_map(|write| vec![write]), 1 => Just(SET_UP.to_vec())];
        prop::collection::vec(run, 0..200).prop_map(|runs| runs.concat())
    }

    proptest! {
        #![proptest_config(seeded(256))]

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
            SET_UP.iter().for_each(|(offset, value)| transport.write(*offset, &value.to_le_bytes()));
            prop_assert_eq!(read(&mut transport, VIRTIO_MMIO_STATUS), 15);
            prop_assert_eq!(transport.device.stop().len(), 1);
        }
    }
}
