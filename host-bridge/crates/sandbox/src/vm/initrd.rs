//! Builds the initial RAM disk in memory. It holds the agent and the kernel's modules, and nothing about a project.

use std::fs::{self, File};
use std::io::{self, Write};

use rustix::fs::{MemfdFlags, memfd_create};
use vmtool_protocol::setup::{STARTUP_FILE, Startup};
use vmtool_store::kernel::Kernel;
use vmtool_vmm::control::{KernelFiles, MachineKind};

/// The agent's static binary, which `build.rs` compiles.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// Returns the files with which `machine` boots `kernel`.
pub fn kernel_files(kernel: &Kernel, startup: &Startup, machine: &MachineKind) -> io::Result<KernelFiles> {
    Ok(KernelFiles { kernel: kernel.open(matches!(machine, MachineKind::Qemu(_)))?, initrd: build(kernel, startup)? })
}

/// Returns the RAM disk as an uncompressed cpio archive in a memfd.
fn build(kernel: &Kernel, startup: &Startup) -> io::Result<File> {
    let mut archive = File::from(memfd_create("initrd", MemfdFlags::CLOEXEC)?);
    append(&mut archive, "init", AGENT)?;
    append(&mut archive, STARTUP_FILE, &serde_json::to_vec(startup)?)?;
    for module in startup.modules.iter().chain(&startup.balloon_modules) {
        append(&mut archive, module, &fs::read(kernel.folder.join(module))?)?;
    }
    append(&mut archive, "TRAILER!!!", &[])?;
    Ok(archive)
}

/// Appends one executable file in cpio's "newc" format.
fn append(archive: &mut File, name: &str, content: &[u8]) -> io::Result<()> {
    let padding = |length: usize| &[0; 3][..length.next_multiple_of(4) - length];
    // Inode, mode, owner, group, links, time, size, four device numbers, the name's length, checksum.
    let fields =
        [0, 0o100_755, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0].map(|field| format!("{field:08x}"));
    let header = format!("070701{}{name}\0", fields.concat());
    for part in [header.as_bytes(), padding(header.len()), content, padding(content.len())] {
        archive.write_all(part)?;
    }
    Ok(())
}
