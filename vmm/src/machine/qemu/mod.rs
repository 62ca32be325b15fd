//! The qemu machine. QEMU emulates the processor, and provides its own block, net, rng and balloon devices. It reaches
//! our fs and vsock devices over vhost-user.

mod arguments;
mod ram;
mod vhost_user;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;

use vmtool_confine::AllowedFile;
use vmtool_trace::OrTrace;

use super::{Machine, MachineParts};
use crate::control::{DiskMode, VmSpec};
use crate::supervisor::Supervisor;
use crate::virtio::{DeviceWorker, VirtioDevice};
use ram::SharedRam;

/// A QEMU process. It cannot boot the guest until [`Machine::start`] serves its vhost-user devices.
pub struct QemuMachine {
    child: Child,
    /// Each vhost-user device with our end of its socket, until it moves to its own thread.
    devices: Vec<(Box<dyn VirtioDevice>, UnixStream)>,
    /// The guest's memory, until it moves to the thread that prefaults it.
    ram: Option<SharedRam>,
}

impl QemuMachine {
    /// Starts QEMU. Must be called while this process has one thread, and QEMU is killed when that thread ends.
    pub fn spawn(program: &Path, spec: &VmSpec, parts: MachineParts) -> io::Result<Self> {
        let ram = SharedRam::create(spec.memory_mib, parts.kernel.metadata()?.len())?;
        let mut command = arguments::qemu_command(program, spec, &parts, &ram.file);

        let mut backends: Vec<(String, Box<dyn VirtioDevice>)> = Vec::new();
        for fs in parts.file_systems {
            backends.push((format!("vhost-user-fs-device,queue-size=1024,tag={}", fs.tag), Box::new(fs)));
        }
        backends.push(("vhost-user-vsock-device".to_owned(), Box::new(parts.vsock)));
        let mut devices = Vec::new();
        let mut qemu_sockets = Vec::new();
        for (qemu_device, device) in backends {
            let (our_socket, qemu_socket) = UnixStream::pair()?;
            arguments::add_vhost_user_device(&mut command, &qemu_device, &qemu_socket);
            devices.push((device, our_socket));
            qemu_sockets.push(qemu_socket);
        }

        let mut inherited = vec![ram.file.as_fd(), parts.kernel.as_fd(), parts.initrd.as_fd(), parts.frames.as_fd()];
        let mut disks = Vec::new();
        for (disk, file) in &parts.disks {
            inherited.push(file.as_fd());
            disks.push(AllowedFile { target: file, is_writable: disk.mode != DiskMode::ReadOnly });
        }
        inherited.extend(qemu_sockets.iter().map(AsFd::as_fd));
        let child = vmtool_confine::spawn_qemu(command, &inherited, &parts.kernel, &disks)?;
        tracing::debug!(program = %program.display(), pid = child.id(), "started QEMU");
        Ok(Self { child, devices, ram: Some(ram) })
    }
}

impl Machine for QemuMachine {
    fn qemu_pid(&self) -> Option<u32> {
        Some(self.child.id())
    }

    /// Serves each device on its own thread. QEMU closes their sockets only when it exits, so those threads
    /// end with it.
    fn start(&mut self, supervisor: &Supervisor) -> io::Result<()> {
        if let Some(ram) = self.ram.take() {
            std::thread::Builder::new().name("ram".to_owned()).spawn(move || {
                // If this fails, the boot is only slower.
                ram.prefault_boot_pages().ok_or_trace("prefault the guest's memory");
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
