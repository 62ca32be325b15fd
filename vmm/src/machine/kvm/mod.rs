//! The kvm machine. It has only vCPUs, RAM, a serial console and virtio-mmio devices.
#![allow(unsafe_code, reason = "handing memory and eventfds to KVM")]

mod access;
mod mmio;
mod retries;

use std::io;
use std::ops::ControlFlow;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{IoEventAddress, Kvm, VcpuExit, VcpuFd, VmFd};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use access::{KvmUnavailable, check_kvm, open_kvm};

use super::{Machine, MachineParts};
use crate::GuestRam;
use crate::arch::{self, MmioSlot, Platform, SetupError};
use crate::control::VmSpec;
use crate::supervisor::Supervisor;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::Block;
use crate::virtio::net::Net;
use crate::virtio::rng::Rng;
use crate::virtio::{DeviceWorker, VirtioDevice};
use mmio::MmioTransport;
use retries::{RunRetries, retry_if_interrupted};

/// A VM on KVM, with its kernel loaded.
pub(crate) struct KvmMachine {
    bus: Arc<Bus>,
    /// The vCPUs, until each moves to its own thread.
    vcpus: Vec<VcpuFd>,
}

/// The devices that every vCPU can reach. It also keeps the VM and its memory alive while any vCPU runs.
struct Bus {
    _vm: VmFd,
    _memory: GuestRam,
    platform: Platform,
    /// The virtio devices, by the index of their [`MmioSlot`].
    transports: Vec<Mutex<MmioTransport>>,
}

impl KvmMachine {
    pub fn new(kvm: &Kvm, spec: &VmSpec, mut parts: MachineParts, supervisor: &Supervisor) -> Result<Self, SetupError> {
        let vm = retry_if_interrupted(|| kvm.create_vm())?;
        let memory = GuestRam::from_ranges(&arch::ram_ranges(spec.memory_mib))?;
        // Memory goes first. Once the interrupt controller exists, KVM waits out a grace period for each memory slot.
        register_memory(&vm, &memory)?;
        let platform = Platform::new(&vm)?;

        let [root, mounts] = parts.file_systems;
        let mut devices: Vec<Box<dyn VirtioDevice>> = vec![
            Box::new(Rng),
            Box::new(Balloon),
            Box::new(root),
            Box::new(mounts),
            Box::new(parts.vsock),
            Box::new(Net::new(spec.net, parts.frames)?),
        ];
        for (disk, file) in parts.disks {
            devices.push(Box::new(Block::new(disk, file)?));
        }
        let slots: Vec<_> = MmioSlot::all().take(devices.len()).collect();
        let mut transports = Vec::new();
        for (device, slot) in devices.into_iter().zip(&slots) {
            let worker = DeviceWorker::new(device, supervisor.clone());
            transports.push(Mutex::new(attach_device(&vm, &memory, worker, slot)?));
        }

        let entry_point = arch::load_kernel(&memory, &mut parts.kernel, &mut parts.initrd, spec.cpus, &slots)?;
        let vcpus = arch::create_vcpus(kvm, &vm, spec.cpus, entry_point)?;
        Ok(Self { bus: Arc::new(Bus { _vm: vm, _memory: memory, platform, transports }), vcpus })
    }
}

impl Machine for KvmMachine {
    fn qemu_pid(&self) -> Option<u32> {
        None
    }

    fn start(&mut self, supervisor: &Supervisor) -> io::Result<()> {
        for vcpu in self.vcpus.drain(..) {
            let bus = self.bus.clone();
            supervisor.spawn("vcpu", move || bus.run_vcpu(vcpu))?;
        }
        Ok(())
    }

    fn stop(&mut self) -> io::Result<()> {
        // The vCPUs are threads of this process, and end with it.
        Ok(())
    }
}

/// Gives each region of `memory` to KVM as a memory slot, and asks the host to back it with huge pages.
fn register_memory(vm: &VmFd, memory: &GuestRam) -> Result<(), SetupError> {
    for (slot, region) in (0..).zip(memory.iter()) {
        // SAFETY: this is advice about a mapping that we own, and changes none of its content.
        unsafe { libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE) };
        let region = kvm_userspace_memory_region {
            slot,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
            flags: 0,
        };
        // SAFETY: the regions do not overlap, and `Bus` keeps them mapped while any vCPU runs.
        unsafe { vm.set_user_memory_region(region) }?;
    }
    Ok(())
}

/// Puts a device in `slot`, with an ioeventfd for each queue's notifications and an irqfd for its interrupt.
fn attach_device(
    vm: &VmFd,
    memory: &GuestRam,
    worker: DeviceWorker,
    slot: &MmioSlot,
) -> Result<MmioTransport, SetupError> {
    let notify_register = IoEventAddress::Mmio((slot.address + VIRTIO_MMIO_QUEUE_NOTIFY).into());
    let mut kicks = Vec::new();
    for queue_index in (0u32..).take(worker.info.served_queues) {
        let kick = new_eventfd()?;
        vm.register_ioevent(&kick, &notify_register, queue_index)?;
        // SAFETY: `into_raw_fd` has just given up the only ownership of this descriptor.
        kicks.push(Arc::new(unsafe { OwnedFd::from_raw_fd(kick.into_raw_fd()) }));
    }
    let irqfd = new_eventfd()?;
    vm.register_irqfd(&irqfd, slot.irq)?;
    Ok(MmioTransport::new(worker, memory.clone(), kicks, irqfd))
}

fn new_eventfd() -> io::Result<EventFd> {
    EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)
}

impl Bus {
    /// Runs one vCPU until the guest powers off.
    fn run_vcpu(&self, mut vcpu: VcpuFd) -> io::Result<()> {
        let mut retries = RunRetries::default();
        loop {
            let outcome = match vcpu.run() {
                Ok(exit) => self.handle_exit(exit),
                Err(error) => {
                    retries.allow(error)?;
                    continue;
                }
            };
            retries = RunRetries::default();
            match outcome {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => return Ok(()),
                Err(error) => return Err(io::Error::other(format!("{error} at {}", arch::describe_position(&vcpu)))),
            }
        }
    }

    fn handle_exit(&self, exit: VcpuExit<'_>) -> io::Result<ControlFlow<()>> {
        match exit {
            VcpuExit::MmioRead(address, data) => {
                data.fill(0);
                if let Some((mut transport, offset)) = self.transport_at(address) {
                    transport.read(offset, data);
                }
            }
            VcpuExit::MmioWrite(address, data) => {
                if let Some((mut transport, offset)) = self.transport_at(address) {
                    transport.write(offset, data);
                }
            }
            other => return self.platform.handle_exit(other),
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Locks the device whose registers include `address`, and returns it with the offset of that address.
    fn transport_at(&self, address: u64) -> Option<(MutexGuard<'_, MmioTransport>, u32)> {
        let (index, offset) = MmioSlot::locate(address)?;
        Some((self.transports.get(index)?.lock().ok()?, offset))
    }
}
