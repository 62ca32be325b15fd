//! Connects the vCPUs to the devices, in such a way that a request to a virtio device needs no exit from KVM.
//!
//! A driver touches three registers for each request. Its notification goes to an ioeventfd. After the interrupt, it reads
//! the status from a read-only page, and its acknowledgement goes to another ioeventfd, which nothing reads.
#![allow(unsafe_code, reason = "taking over an eventfd's descriptor")]

use std::io;
use std::ops::ControlFlow;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VcpuExit, VcpuFd, VmFd};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_QUEUE_NOTIFY};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use vmtool_trace::OrTrace;

use super::mmio::{self, MmioTransport};
use super::vm::KvmVm;
use super::workers::WorkerHandle;
use crate::GuestRam;
use crate::arch::{MmioSlot, Platform, SetupError};
use crate::machine::interface::{DEVICE_SLOTS, ExitCounts};
use crate::virtio::Interrupt;

/// An edge-triggered line of the interrupt controller.
///
/// It is raised from the device's own thread. An irqfd would leave that to a work queue of the host's kernel.
struct InterruptLine {
    vm: Arc<VmFd>,
    irq: u32,
}

impl Interrupt for InterruptLine {
    fn signal(&self) {
        for level in [true, false] {
            self.vm.set_irq_line(self.irq, level).ok_or_trace("signal a device's interrupt");
        }
    }
}

/// The devices that every vCPU can reach.
pub struct Bus {
    pub vm: Arc<VmFd>,
    pub platform: Platform,
    pub exit_counts: Arc<ExitCounts>,
    register_pages: GuestRam,
    /// The virtio devices, by the index of their [`MmioSlot`].
    transports: Vec<Mutex<MmioTransport>>,
}

impl Bus {
    /// Puts each device in a slot of `vm`, and leaves the other slots empty. Also returns the VM's vCPUs.
    pub fn new(vm: KvmVm, devices: Vec<WorkerHandle>) -> Result<(Self, Vec<VcpuFd>), SetupError> {
        let KvmVm { fd: vm, memory, register_pages, platform, vcpus, .. } = vm;
        let mut bus = Self { vm, platform, exit_counts: Arc::default(), register_pages, transports: Vec::new() };
        let acknowledgements = new_eventfd()?;
        let mut devices = devices.into_iter();
        for slot in MmioSlot::all().take(DEVICE_SLOTS) {
            let Some(device) = devices.next() else {
                bus.publish(slot.address, mmio::EMPTY_SLOT_REGISTERS)?;
                continue;
            };
            let register = |offset: u32| IoEventAddress::Mmio((slot.address + offset).into());
            // A device looks at all of its queues after any kick, so they share one.
            let kick = new_eventfd()?;
            bus.vm.register_ioevent(&kick, &register(VIRTIO_MMIO_QUEUE_NOTIFY), NoDatamatch)?;
            bus.vm.register_ioevent(&acknowledgements, &register(VIRTIO_MMIO_INTERRUPT_ACK), NoDatamatch)?;
            // SAFETY: `into_raw_fd` has just given up the only ownership of this descriptor.
            let kick = Arc::new(unsafe { OwnedFd::from_raw_fd(kick.into_raw_fd()) });
            let interrupt = Arc::new(InterruptLine { vm: bus.vm.clone(), irq: slot.irq });
            let transport = MmioTransport::new(device, memory.clone(), kick, interrupt);
            bus.publish(slot.address, transport.constant_registers().chain(transport.variable_registers()))?;
            bus.transports.push(Mutex::new(transport));
        }
        if devices.next().is_some() {
            return Err(io::Error::other("there are more devices than slots").into());
        }
        // KVM forgets an ioeventfd only when it is told to, so the one for acknowledgements can be closed here.
        Ok((bus, vcpus))
    }

    /// Handles an exit of a vCPU. Returns `Break` if the guest has powered off.
    pub fn handle_exit(&self, exit: VcpuExit<'_>) -> io::Result<ControlFlow<()>> {
        let counter = match exit {
            VcpuExit::IoIn(..) | VcpuExit::IoOut(..) => &self.exit_counts.io,
            VcpuExit::MmioRead(..) => &self.exit_counts.mmio_read,
            VcpuExit::MmioWrite(..) => &self.exit_counts.mmio_write,
            _ => &self.exit_counts.other,
        };
        counter.fetch_add(1, Ordering::Relaxed);
        match exit {
            // Only an address outside all slots can trap on a read.
            VcpuExit::MmioRead(_, data) => data.fill(0),
            VcpuExit::MmioWrite(address, data) => {
                if let Some((mut transport, slot_address, offset)) = self.transport_at(address) {
                    transport.write(offset, data);
                    self.publish(slot_address, transport.variable_registers())?;
                }
            }
            other => return self.platform.handle_exit(other),
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Stores the values of a slot's registers, each given with its offset, where the guest reads them.
    fn publish(&self, slot_address: u32, registers: impl IntoIterator<Item = (u32, u32)>) -> io::Result<()> {
        for (offset, value) in registers {
            let address = GuestAddress((slot_address + offset).into());
            self.register_pages.store(value.to_le(), address, Ordering::Release).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Locks the device whose registers include `address`. Also returns its slot's address, and the offset from there.
    fn transport_at(&self, address: u64) -> Option<(MutexGuard<'_, MmioTransport>, u32, u32)> {
        let (index, offset) = MmioSlot::locate(address)?;
        Some((self.transports.get(index)?.lock().ok()?, u32::try_from(address).ok()? - offset, offset))
    }
}

fn new_eventfd() -> io::Result<EventFd> {
    EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)
}
