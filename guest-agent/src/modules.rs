//! Loads a stock kernel's drivers, without the parts that only cost time.

use std::fs::File;
use std::io::{self, Read};

use memchr::memmem;
use rustix::system::{finit_module, init_module};

/// The kernel checks a signature only if the file ends with this. The host has chosen the modules, so it proves nothing.
const SIGNATURE_MARK: &[u8] = b"~Module signature appended~\n";
/// For a section of this name the kernel first parses all of its own types, which only eBPF programs need.
const TYPES_SECTION: &[u8] = b"\0.BTF\0";

pub fn load(mut file: File) -> io::Result<()> {
    let mut module = Vec::new();
    file.read_to_end(&mut module)?;
    // Some kernels insist on the signature.
    Ok(init_module(lighten(&mut module), c"").or_else(|_| finit_module(file, c"", 0))?)
}

fn lighten(module: &mut [u8]) -> &[u8] {
    // The sections' names come last.
    if let Some(name) = memmem::rfind(module, TYPES_SECTION) {
        module[name + 1] = b'_';
    }
    module.strip_suffix(SIGNATURE_MARK).unwrap_or(module)
}
