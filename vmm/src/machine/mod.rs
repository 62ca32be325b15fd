//! The two machines that run a guest, behind one trait.

pub mod kvm;
mod qemu;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use crate::control::{DiskSpec, MachineKind, Spec};
use crate::supervisor::Supervisor;
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;

/// What either machine is built from.
pub struct Parts {
    pub kernel: File,
    pub initrd: File,
    pub disks: Vec<(DiskSpec, File)>,
    pub file_systems: [Fs; 2],
    pub vsock: Vsock,
    pub frames: OwnedFd,
}

/// A guest's processors and the transport of its devices.
pub trait Machine {
    /// The id of the process that runs the guest, if that is not this one.
    fn helper_process(&self) -> Option<u32>;

    /// Starts the threads that run the guest or serve its devices. This process has been confined by then.
    fn run(&mut self, supervisor: &Supervisor) -> io::Result<()>;

    /// Ends whatever would outlive this process.
    fn stop(&mut self) -> io::Result<()>;
}

/// Builds the machine that `spec` names. It must be called while this process has one thread, by the thread that ends last.
pub fn create(spec: &Spec, parts: Parts, supervisor: &Supervisor) -> io::Result<Box<dyn Machine>> {
    Ok(match &spec.machine {
        MachineKind::Qemu(program) => Box::new(qemu::QemuMachine::start(program, spec, parts)?),
        MachineKind::Kvm => {
            let device = kvm::open().map_err(io::Error::other)?;
            Box::new(kvm::KvmMachine::new(&device, spec, parts, supervisor).map_err(io::Error::other)?)
        }
    })
}
