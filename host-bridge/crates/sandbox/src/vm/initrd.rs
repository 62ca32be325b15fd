//! Builds the initial RAM disk in memory for each boot. It holds the agent, its instructions and the kernel's modules.

use std::fs::{self, File};
use std::io::{self, Write};

use rustix::fs::{MemfdFlags, memfd_create};
use vmtool_protocol::setup::{SETUP_FILE, Setup};
use vmtool_store::kernel::Kernel;

/// The agent's static binary, which `build.rs` compiles.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// Returns the RAM disk as an uncompressed cpio archive in a memfd.
pub fn build(kernel: &Kernel, setup: &Setup) -> io::Result<File> {
    let mut archive = File::from(memfd_create("initrd", MemfdFlags::CLOEXEC)?);
    append(&mut archive, "init", AGENT)?;
    append(&mut archive, SETUP_FILE, &serde_json::to_vec(setup)?)?;
    for module in setup.modules.iter().chain(&setup.balloon_modules) {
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
