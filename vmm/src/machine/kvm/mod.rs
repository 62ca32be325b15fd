//! The kvm machine. It has only vCPUs, RAM, a serial console and virtio-mmio devices.

mod access;
mod bus;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzzing;
mod mmio;
mod retries;
mod snapshot;
mod vcpu_loop;
mod vm;
mod workers;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use kvm_ioctls::VcpuFd;
use vmtool_trace::Stopwatch;

pub use access::{KvmUnavailable, check_kvm};
#[cfg(feature = "fuzzing")]
pub use fuzzing::mmio_writes;
pub use snapshot::make_snapshot;

use super::console::RESUME_INPUT;
use super::interface::{ExitCounts, LoadedGuest, Machine, MachineParts};
use crate::arch::{MachineState, SetupError};
use crate::control::{BootSource, MachineSpec};
use crate::ram::RamMapping;
use crate::snapshot::Snapshot;
use crate::supervisor::Supervisor;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::Block;
use crate::virtio::net::Net;
use crate::virtio::rng::Rng;
use crate::virtio::{DeviceWorker, VirtioDevice};
use bus::Bus;
use vm::KvmVm;
use workers::WorkerManager;

/// A VM on KVM whose guest is loaded.
pub struct KvmGuest(KvmVm);

impl KvmGuest {
    pub fn load(spec: &MachineSpec, source: BootSource) -> Result<Self, SetupError> {
        let mut stopwatch = Stopwatch::start("load");
        let kvm = access::open_kvm().map_err(io::Error::other)?;
        let console = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut ram = RamMapping::anonymous(spec.memory_size()).map_err(SetupError::Memory)?;
        match source {
            BootSource::Kernel(files) => {
                let vm = KvmVm::new(&kvm, spec, ram, console)?;
                stopwatch.lap("create the VM");
                vm.load_kernel(files)?;
                stopwatch.lap("load the kernel");
                Ok(Self(vm))
            }
            BootSource::Snapshot(file) => {
                let snapshot = Snapshot::<MachineState>::open(file).map_err(io::Error::other)?;
                stopwatch.lap("read the snapshot's index");
                snapshot.load_memory(ram.bytes_mut()).map_err(io::Error::other)?;
                stopwatch.lap("load the memory");
                let vm = KvmVm::new(&kvm, spec, ram, console)?;
                stopwatch.lap("create the VM");
                let state = snapshot.state_for(&vm.host).map_err(io::Error::other)?;
                state.restore(&vm.fd, &vm.vcpus, &vm.platform)?;
                vm.platform.type_on_console(RESUME_INPUT)?;
                stopwatch.lap("restore the machine");
                Ok(Self(vm))
            }
        }
    }
}

impl LoadedGuest for KvmGuest {
    fn attach(self: Box<Self>, parts: MachineParts, supervisor: &Supervisor) -> io::Result<Box<dyn Machine>> {
        let [root, mounts] = parts.file_systems;
        let mut devices: Vec<Box<dyn VirtioDevice>> = vec![
            Box::new(Rng),
            Box::new(Balloon),
            Box::new(root),
            Box::new(mounts),
            Box::new(parts.vsock),
            Box::new(Net::new(parts.net, parts.frames)?),
        ];
        for (disk, file) in parts.disks {
            devices.push(Box::new(Block::new(disk, file)?));
        }
        let workers = devices.into_iter().map(|device| DeviceWorker::new(device, supervisor.clone()));
        let (manager, handles) = WorkerManager::new(workers.collect());
        let (bus, vcpus) = Bus::new(self.0, handles).map_err(io::Error::other)?;
        Ok(Box::new(KvmMachine { bus: Arc::new(bus), vcpus, manager: Some(manager) }))
    }
}

/// A VM on KVM with its devices.
struct KvmMachine {
    bus: Arc<Bus>,
    /// The vCPUs, until each moves to its own thread.
    vcpus: Vec<VcpuFd>,
    /// The manager of the devices' threads, until it moves to its own thread.
    manager: Option<WorkerManager>,
}

impl Machine for KvmMachine {
    fn qemu_pid(&self) -> Option<u32> {
        None
    }

    fn exit_counts(&self) -> Option<Arc<ExitCounts>> {
        Some(self.bus.exit_counts.clone())
    }

    fn start(&mut self, supervisor: &Supervisor) -> io::Result<()> {
        for mut vcpu in self.vcpus.drain(..) {
            let bus = self.bus.clone();
            supervisor.spawn("vcpu", move || {
                vmtool_confine::confine_vcpu_thread()?;
                vcpu_loop::run(&mut vcpu, &bus, || false)
            })?;
        }
        if let Some(manager) = self.manager.take() {
            supervisor.spawn("devices", move || manager.run())?;
        }
        Ok(())
    }

    fn stop(&mut self) -> io::Result<()> {
        // The vCPUs are threads of this process, and end with it.
        Ok(())
    }
}
