//! The kvm machine: processors, memory, a serial console and virtio-mmio devices, and nothing else.
#![allow(unsafe_code, reason = "handing memory and eventfds to KVM")]

mod access;
mod mmio;

use std::io;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{IoEventAddress, Kvm, VcpuExit, VcpuFd, VmFd};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use access::{Unavailable, check, open};

use super::{Machine, Parts};
use crate::Memory;
use crate::arch::{self, DeviceSlot, Ports, SetupError};
use crate::control::Spec;
use crate::supervisor::Supervisor;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::Block;
use crate::virtio::net::Net;
use crate::virtio::rng::Rng;
use crate::virtio::{Device, Lifecycle};
use mmio::Transport;

/// What every processor can reach. It also keeps the VM and its memory alive.
struct Bus {
    _vm: VmFd,
    _memory: Memory,
    ports: Mutex<Ports>,
    transports: Vec<Mutex<Transport>>,
}

pub(crate) struct KvmMachine {
    bus: Arc<Bus>,
    processors: Vec<VcpuFd>,
}

impl KvmMachine {
    pub fn new(kvm: &Kvm, spec: &Spec, mut parts: Parts, supervisor: &Supervisor) -> Result<Self, SetupError> {
        let vm = kvm.create_vm()?;
        let memory = Memory::from_ranges(&arch::ram_ranges(spec.memory_mib))?;
        // Before the interrupt controller exists, as afterwards each slot waits out a grace period.
        register_memory(&vm, &memory)?;
        let ports = Mutex::new(arch::create_platform(&vm)?);

        let [root, mounts] = parts.file_systems;
        let mut devices: Vec<Box<dyn Device>> = vec![
            Box::new(Rng),
            Box::new(Balloon),
            Box::new(root),
            Box::new(mounts),
            Box::new(parts.vsock),
            Box::new(Net::new(spec.link, parts.frames)?),
        ];
        for (disk, file) in parts.disks {
            devices.push(Box::new(Block::new(disk, file)?));
        }
        let slots: Vec<_> = DeviceSlot::all().take(devices.len()).collect();
        let devices = devices.into_iter().map(|device| Lifecycle::new(device, supervisor.clone()));
        let attached = devices.zip(&slots).map(|(device, slot)| attach(&vm, &memory, device, slot).map(Mutex::new));
        let transports = attached.collect::<Result<_, _>>()?;

        let entry = arch::load(&memory, &mut parts.kernel, &mut parts.initrd, spec.cpus, &slots)?;
        let processors = arch::create_processors(kvm, &vm, spec.cpus, entry)?;
        Ok(Self { bus: Arc::new(Bus { _vm: vm, _memory: memory, ports, transports }), processors })
    }
}

impl Machine for KvmMachine {
    fn helper_process(&self) -> Option<u32> {
        None
    }

    fn stop(&mut self) -> io::Result<()> {
        // The processors are threads of this process, and end with it.
        Ok(())
    }

    fn run(&mut self, supervisor: &Supervisor) -> io::Result<()> {
        for processor in self.processors.drain(..) {
            let bus = self.bus.clone();
            supervisor.spawn("vcpu", move || bus.run(processor))?;
        }
        Ok(())
    }
}

fn register_memory(vm: &VmFd, memory: &Memory) -> Result<(), SetupError> {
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
        // SAFETY: the regions do not overlap, and `Bus` keeps them mapped while any processor runs.
        unsafe { vm.set_user_memory_region(region) }?;
    }
    Ok(())
}

fn attach(vm: &VmFd, memory: &Memory, device: Lifecycle, slot: &DeviceSlot) -> Result<Transport, SetupError> {
    let notify = IoEventAddress::Mmio((slot.address + VIRTIO_MMIO_QUEUE_NOTIFY).into());
    let mut kicks = Vec::new();
    for queue in (0u32..).take(device.description.served_queues) {
        let kick = new_eventfd()?;
        vm.register_ioevent(&kick, &notify, queue)?;
        // SAFETY: `into_raw_fd` has just given up the only ownership of this descriptor.
        kicks.push(Arc::new(unsafe { OwnedFd::from_raw_fd(kick.into_raw_fd()) }));
    }
    let irqfd = new_eventfd()?;
    vm.register_irqfd(&irqfd, slot.interrupt)?;
    Ok(Transport::new(device, memory.clone(), kicks, irqfd))
}

fn new_eventfd() -> io::Result<EventFd> {
    EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)
}

impl Bus {
    /// Runs one processor until the guest powers off or resets.
    fn run(&self, mut processor: VcpuFd) -> io::Result<()> {
        let ports = || self.ports.lock().map_err(|_| io::Error::other("another processor failed"));
        loop {
            match processor.run() {
                Ok(VcpuExit::MmioRead(address, data)) => {
                    data.fill(0);
                    self.with_transport(address, |transport, offset| transport.read(offset, data));
                }
                Ok(VcpuExit::MmioWrite(address, data)) => {
                    self.with_transport(address, |transport, offset| transport.write(offset, data));
                }
                Ok(VcpuExit::IoIn(port, data)) => ports()?.read(port, data),
                Ok(VcpuExit::IoOut(port, data)) if ports()?.write(port, data).is_continue() => {}
                Ok(VcpuExit::IoOut(..) | VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => return Ok(()),
                Ok(other) => return Err(io::Error::other(format!("a processor stopped with {other:?}"))),
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn with_transport(&self, address: u64, access: impl FnOnce(&mut Transport, u32)) {
        if let Some((index, offset)) = DeviceSlot::containing(address)
            && let Some(Ok(mut transport)) = self.transports.get(index).map(Mutex::lock)
        {
            access(&mut transport, offset);
        }
    }
}
