//! The qemu machine. QEMU emulates the processor, and provides its own block, net, rng and balloon devices. It reaches
//! our fs and vsock devices over vhost-user.

mod arguments;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzzing;
mod qmp;
mod snapshot;
mod vhost_user;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;

use vmtool_confine::AllowedFile;

#[cfg(feature = "fuzzing")]
pub use fuzzing::vhost_user_messages;
pub use snapshot::make_snapshot;

use super::interface::{ExitCounts, LoadedGuest, Machine, MachineParts};
use crate::arch::{self, TscMeasurement};
use crate::control::{BootSource, DiskMode, KernelFiles, MachineSpec};
use crate::ram::{self, RamMapping};
use crate::supervisor::Supervisor;
use crate::virtio::{DeviceWorker, VirtioDevice};
use snapshot::Restore;

/// A guest that QEMU is about to run.
pub struct QemuGuest {
    /// QEMU's command line so far.
    command: Command,
    ram: File,
    kernel_files: Option<KernelFiles>,
    startup: Startup,
}

/// The work that is done for a guest while QEMU starts.
enum Startup {
    /// Allocating these ranges of its memory. A boot would otherwise take a page fault for each of some 40,000 small pages.
    Prefault(RamMapping, [Range<usize>; 3]),
    Restore(Box<Restore>),
}

impl QemuGuest {
    pub fn load(program: &Path, spec: &MachineSpec, source: BootSource) -> io::Result<Self> {
        let tsc = TscMeasurement::start();
        let ram = ram::create_file(spec.memory_size())?;
        let mapping = RamMapping::shared(&ram)?;
        let mut command = arguments::qemu_command(program, spec, &ram);
        match source {
            BootSource::Kernel(files) => {
                arguments::add_kernel(&mut command, &files, tsc.finish());
                let kernel_size = usize::try_from(files.kernel.metadata()?.len()).map_err(io::Error::other)?;
                let startup = Startup::Prefault(mapping, arch::qemu_boot_ranges(spec.memory_size(), kernel_size));
                Ok(Self { command, ram, kernel_files: Some(files), startup })
            }
            BootSource::Snapshot(file) => {
                let restore = Restore::prepare(file, mapping, tsc, &mut command)?;
                Ok(Self { command, ram, kernel_files: None, startup: Startup::Restore(Box::new(restore)) })
            }
        }
    }
}

impl LoadedGuest for QemuGuest {
    /// Starts QEMU, which is killed when the calling thread ends.
    fn attach(self: Box<Self>, parts: MachineParts, _: &Supervisor) -> io::Result<Box<dyn Machine>> {
        let Self { mut command, ram, kernel_files, startup } = *self;
        arguments::add_built_in_devices(&mut command, &parts);

        let mut backends: Vec<(String, Box<dyn VirtioDevice>)> = Vec::new();
        for fs in parts.file_systems {
            backends.push((format!("vhost-user-fs-device,queue-size=1024,tag={}", fs.tag), Box::new(fs)));
        }
        backends.push(("vhost-user-vsock-device".to_owned(), Box::new(parts.vsock)));
        let mut devices = Vec::new();
        let mut device_ids = Vec::new();
        let mut qemu_sockets = Vec::new();
        for (qemu_device, device) in backends {
            let (our_socket, qemu_socket) = UnixStream::pair()?;
            device_ids.push(arguments::add_vhost_user_device(&mut command, &qemu_device, &qemu_socket));
            devices.push((device, our_socket));
            qemu_sockets.push(qemu_socket);
        }

        let mut inherited = vec![ram.as_fd(), parts.frames.as_fd()];
        let mut allowed = Vec::new();
        if let Some(KernelFiles { kernel, initrd }) = &kernel_files {
            inherited.extend([kernel.as_fd(), initrd.as_fd()]);
            allowed.push(AllowedFile { target: kernel, is_writable: false });
        }
        for (disk, file) in &parts.disks {
            inherited.push(file.as_fd());
            allowed.push(AllowedFile { target: file, is_writable: disk.mode != DiskMode::ReadOnly });
        }
        inherited.extend(qemu_sockets.iter().map(AsFd::as_fd));
        if let Startup::Restore(restore) = &startup {
            inherited.extend(restore.qemus_descriptors());
        }
        let child = vmtool_confine::spawn_qemu(command, &inherited, &allowed)?;
        tracing::debug!(pid = child.id(), "started QEMU");
        Ok(Box::new(QemuMachine { child, devices, device_ids, startup: Some(startup) }))
    }
}

/// A QEMU process. It cannot run the guest until [`Machine::start`] serves its vhost-user devices.
struct QemuMachine {
    child: Child,
    /// Each vhost-user device with our end of its socket, until it moves to its own thread.
    devices: Vec<(Box<dyn VirtioDevice>, UnixStream)>,
    /// QEMU's ids of those devices.
    device_ids: Vec<String>,
    /// It is here until it moves to its own thread.
    startup: Option<Startup>,
}

impl Machine for QemuMachine {
    fn qemu_pid(&self) -> Option<u32> {
        Some(self.child.id())
    }

    fn exit_counts(&self) -> Option<Arc<ExitCounts>> {
        None
    }

    /// Serves each device on its own thread. QEMU closes their sockets only when it exits, so those threads
    /// end with it.
    fn start(&mut self, supervisor: &Supervisor) -> io::Result<()> {
        if let Some(startup) = self.startup.take() {
            let (supervisor, device_ids) = (supervisor.clone(), std::mem::take(&mut self.device_ids));
            std::thread::Builder::new().name("startup".to_owned()).spawn(move || match startup {
                Startup::Prefault(mapping, ranges) => ranges.into_iter().for_each(|range| mapping.prefault(range)),
                Startup::Restore(restore) => restore.run(&device_ids).unwrap_or_else(|error| supervisor.fail(error)),
            })?;
        }
        for (device, socket) in self.devices.drain(..) {
            let worker = DeviceWorker::new(device, supervisor.clone());
            supervisor.spawn("vhost-user", move || vhost_user::serve(worker, socket).map_err(io::Error::other))?;
        }
        Ok(())
    }

    fn stop(&mut self) -> io::Result<()> {
        self.child.kill()?;
        let status = self.child.wait()?;
        tracing::debug!(%status, "QEMU has exited");
        Ok(())
    }
}
