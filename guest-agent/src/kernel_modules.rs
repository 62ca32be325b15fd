//! Loads the modules of a stock kernel, skipping the signature check and BTF parsing because they slow the boot.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};

use memchr::memmem;
use rustix::io::Errno;
use rustix::system::{finit_module, init_module};

/// The marker at the end of a signed module. The kernel checks the signature only if it is present. The host chose the
/// modules, so the check would add no protection.
const SIGNATURE_MARKER: &[u8] = b"~Module signature appended~\n";
/// The name of the ELF section that holds BTF type information. If a module has one, the kernel first parses all of its
/// own types, which only eBPF programs need.
const BTF_SECTION_NAME: &[u8] = b"\0.BTF\0";

/// Loads the module in `file` into the kernel.
pub fn load(mut file: File) -> io::Result<()> {
    let mut module = Vec::new();
    file.read_to_end(&mut module)?;
    if init_module(hide_signature_and_btf(&mut module), c"").is_err() {
        // Some kernels require the signature, so load the unmodified file.
        finit_module(file, c"", 0)?;
    }
    Ok(())
}

/// Like [`load`], for a module in memory.
pub fn load_content(module: &[u8], parameters: &CStr) -> Result<(), Errno> {
    match init_module(hide_signature_and_btf(&mut module.to_vec()), parameters) {
        Err(Errno::KEYREJECTED | Errno::PERM) => init_module(module, parameters),
        loaded => loaded,
    }
}

/// Renames the `.BTF` section to `_BTF`, and returns the module without its signature marker.
fn hide_signature_and_btf(module: &mut [u8]) -> &[u8] {
    // The table of section names is near the end of the file.
    if let Some(offset) = memmem::rfind(module, BTF_SECTION_NAME) {
        module[offset + 1] = b'_';
    }
    module.strip_suffix(SIGNATURE_MARKER).unwrap_or(module)
}
