//! The two machines that run a guest, behind one trait.

pub mod kvm;
mod qemu;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use crate::control::{DiskSpec, MachineKind, VmSpec};
use crate::supervisor::Supervisor;
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;

/// The files and devices that either machine is built from.
pub struct MachineParts {
    pub kernel: File,
    pub initrd: File,
    pub disks: Vec<(DiskSpec, File)>,
    /// The devices for the guest's root and for its mounts, in that order.
    pub file_systems: [Fs; 2],
    pub vsock: Vsock,
    /// The socket that carries the network device's Ethernet frames.
    pub frames: OwnedFd,
}

/// Runs a guest's vCPUs, and connects its virtio devices to it.
pub trait Machine {
    /// Returns QEMU's process id, if QEMU runs the guest.
    fn qemu_pid(&self) -> Option<u32>;

    /// Starts the threads that run the guest or serve its devices. It is called after the process is confined.
    fn start(&mut self, supervisor: &Supervisor) -> io::Result<()>;

    /// Ends whatever would outlive this process.
    fn stop(&mut self) -> io::Result<()>;
}

/// Builds the machine that `spec` names. Must be called while this process has one thread, which must outlive the VM.
pub fn create(spec: &VmSpec, parts: MachineParts, supervisor: &Supervisor) -> io::Result<Box<dyn Machine>> {
    Ok(match &spec.machine {
        MachineKind::Qemu(program) => Box::new(qemu::QemuMachine::spawn(program, spec, parts)?),
        MachineKind::Kvm => {
            let device = kvm::open_kvm().map_err(io::Error::other)?;
            Box::new(kvm::KvmMachine::new(&device, spec, parts, supervisor).map_err(io::Error::other)?)
        }
    })
}
