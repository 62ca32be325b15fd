//! The names and the kernel format of x86-64.

/// The architecture's name in an OCI image.
pub const OCI_ARCHITECTURE: &str = "amd64";
/// How the releases of Debian's and Ubuntu's kernels for VMs end.
pub const VM_KERNEL_SUFFIXES: [&str; 2] = ["-cloud-amd64", "-generic"];
/// The usual file name of a compressed kernel.
pub const KERNEL_FILE: &str = "bzImage";
/// The tuned kernel's file name, in the cache and in the release tarball.
pub const TUNED_KERNEL_FILE: &str = "tuned.bzImage";
/// The formats that a kernel file can have, for messages.
pub const KERNEL_FORMAT: &str = "a whole x86 bzImage or vmlinux";

// The offsets of fields in a bzImage's setup header, from the Linux x86 boot protocol.
const SETUP_SECTS_FIELD: usize = 0x1f1;
const HEADER_MAGIC_FIELD: usize = 0x202;
const PAYLOAD_OFFSET_FIELD: usize = 0x248;
const PAYLOAD_LENGTH_FIELD: usize = 0x24c;

/// Returns the compressed ELF kernel inside a bzImage, or `None` if the file is not one.
pub fn compressed_kernel(bzimage: &[u8]) -> Option<&[u8]> {
    if !bzimage.get(HEADER_MAGIC_FIELD..)?.starts_with(b"HdrS") {
        return None;
    }
    let field = |offset: usize| Some(u32::from_le_bytes(*bzimage.get(offset..)?.first_chunk()?) as usize);
    // The payload's offset counts from the end of the boot sector and the setup sectors.
    let setup_bytes = (usize::from(*bzimage.get(SETUP_SECTS_FIELD)?) + 1) * 512;
    let start = setup_bytes + field(PAYLOAD_OFFSET_FIELD)?;
    bzimage.get(start..start + field(PAYLOAD_LENGTH_FIELD)?)
}

/// Whether an ELF file's class is 64-bit and its `e_machine` is x86-64.
pub fn is_native_elf(elf: &[u8]) -> bool {
    elf.get(4) == Some(&2) && elf.get(18..20) == Some(&[62, 0])
}

/// Whether the kernel has the ELF note `XEN_ELFNOTE_PHYS32_ENTRY`. It names the PVH entry point, which QEMU needs to
/// boot an uncompressed kernel.
pub fn has_pvh_entry(elf: &[u8]) -> bool {
    elf.windows(8).any(|note| note == b"\x12\0\0\0Xen\0")
}

/// Wraps `payload` in the smallest file that [`compressed_kernel`] accepts.
#[cfg(test)]
pub fn kernel_file_with(payload: &[u8]) -> Vec<u8> {
    let mut image = vec![0; 1024];
    image[SETUP_SECTS_FIELD] = 1;
    image[HEADER_MAGIC_FIELD..][..4].copy_from_slice(b"HdrS");
    image[PAYLOAD_LENGTH_FIELD..][..4].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
    [&image, payload].concat()
}

/// Returns an x86-64 ELF file that has `content` between its header and one section header.
#[cfg(test)]
pub fn elf_file_with(content: &[u8]) -> Vec<u8> {
    let mut header = [0; 64];
    header[..5].copy_from_slice(b"\x7fELF\x02");
    // These are `e_machine`, `e_shoff` and `e_shnum`.
    header[18] = 62;
    header[0x28..0x30].copy_from_slice(&(64 + content.len()).to_le_bytes());
    header[0x3c] = 1;
    [&header, content, &[1; 64]].concat()
}
