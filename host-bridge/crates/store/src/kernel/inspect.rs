//! Reads from an uncompressed kernel its release and what is built into it.
//!
//! Few kernels carry their config, so each feature is recognised by a string that its code cannot do without. A kernel
//! that lacks the string lacks the feature. The reverse is only likely, so a kernel that passes is also booted once.

use memchr::memmem;

/// Each driver's module name, its Kconfig option, and a string in its code.
const DRIVERS: [(&str, &str, &str); 8] = [
    ("ext4", "EXT4_FS", "ext4_inode_cache\0"),
    ("overlay", "OVERLAY_FS", "lowerdir"),
    ("virtiofs", "VIRTIO_FS", "virtiofs\0"),
    ("virtio_blk", "VIRTIO_BLK", "virtio_blk\0"),
    ("virtio_net", "VIRTIO_NET", "virtio_net\0"),
    ("vmw_vsock_virtio_transport", "VIRTIO_VSOCKETS", "vmw_vsock_virtio_transport\0"),
    ("virtio_mmio", "VIRTIO_MMIO", "LNRO0005"),
    ("erofs", "EROFS_FS", "erofs_inode"),
];

/// The Kconfig option of each feature that the guest needs and that cannot be a module, and a string in its code.
const CORE_FEATURES: [(&str, &str); 4] = [
    ("ACPI", "acpi_os_name="),
    ("BLK_DEV_INITRD", "retain_initrd\0"),
    ("CGROUPS", "cgroup.kill\0"),
    ("DEVTMPFS", "devtmpfs.mount="),
];

fn contains(elf: &[u8], text: &str) -> bool {
    memmem::find(elf, text.as_bytes()).is_some()
}

/// Returns the release in the kernel's banner, which starts like `Linux version 6.1.0-9-amd64 (`.
pub fn release(elf: &[u8]) -> Option<&str> {
    const BANNER: &[u8] = b"Linux version ";
    const MAX_LENGTH: usize = 64;
    memmem::find_iter(elf, BANNER).find_map(|start| {
        let rest = &elf[start + BANNER.len()..];
        let release = &rest[..rest.iter().position(|byte| !byte.is_ascii_graphic() || *byte == b'/')?];
        (release.first()?.is_ascii_digit() && release.len() <= MAX_LENGTH).then(|| str::from_utf8(release).ok())?
    })
}

/// Returns the module names of the drivers that seem to be built in.
pub fn built_in_drivers(elf: &[u8]) -> impl Iterator<Item = &'static str> {
    DRIVERS.into_iter().filter(|(_, _, text)| contains(elf, text)).map(|(module, _, _)| module)
}

/// Returns the Kconfig options of the core features that the kernel lacks.
pub fn missing_core_features(elf: &[u8]) -> impl Iterator<Item = &'static str> {
    CORE_FEATURES.into_iter().filter(|(_, text)| !contains(elf, text)).map(|(option, _)| option)
}

/// Returns the Kconfig option that builds the driver `module`.
pub fn option_of(module: &str) -> &str {
    DRIVERS.into_iter().find(|(name, _, _)| *name == module).map_or(module, |(_, option, _)| option)
}

/// Returns what passes for an x86-64 kernel with everything built in but the options in `without`.
#[cfg(test)]
pub fn kernel_without(release: &str, without: &[&str]) -> Vec<u8> {
    let features = DRIVERS.map(|(_, option, text)| (option, text)).into_iter().chain(CORE_FEATURES);
    let texts: String = features.filter(|(option, _)| !without.contains(option)).map(|(_, text)| text).collect();
    crate::arch::elf_file_with(format!("Linux version %s\0Linux version {release} (a@b)\0{texts}").as_bytes())
}
