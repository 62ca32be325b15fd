//! The two machines that run a guest, behind common traits.

mod console;
mod interface;
pub mod kvm;
mod qemu;

use std::fs::File;
use std::io;

pub use interface::{ExitCounts, LoadedGuest, MachineParts};
#[cfg(feature = "fuzzing")]
pub use qemu::vhost_user_messages;

use crate::control::{BootSource, KernelFiles, MachineKind, MachineSpec};

/// Builds the machine that `spec` describes, and loads its guest.
pub fn load(spec: &MachineSpec, source: BootSource) -> io::Result<Box<dyn LoadedGuest>> {
    Ok(match &spec.kind {
        MachineKind::Qemu(program) => Box::new(qemu::QemuGuest::load(program, spec, source)?),
        MachineKind::Kvm => Box::new(kvm::KvmGuest::load(spec, source).map_err(io::Error::other)?),
    })
}

/// Boots a guest that has no devices, pauses it when it prints the line `ready_line`, and saves it to `output`.
///
/// A restored guest gets one line break on its console. This must be called while the process has one thread, and the
/// process should exit afterwards.
pub fn make_snapshot(spec: &MachineSpec, files: KernelFiles, ready_line: &str, output: &File) -> io::Result<()> {
    match &spec.kind {
        MachineKind::Qemu(program) => qemu::make_snapshot(program, spec, &files, ready_line, output),
        MachineKind::Kvm => kvm::make_snapshot(spec, files, ready_line, output).map_err(io::Error::other),
    }
}
