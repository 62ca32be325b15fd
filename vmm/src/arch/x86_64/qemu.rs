//! How QEMU emulates an x86-64 machine, and where a booting kernel touches that machine's memory.

use std::ops::Range;

/// The QEMU program that emulates this architecture.
pub const QEMU_PROGRAM: &str = "qemu-system-x86_64";
/// The Debian package that holds [`QEMU_PROGRAM`].
pub const QEMU_PACKAGE: &str = "qemu-system-x86";
/// QEMU's machine type, with its options. The firmware is named because the usual default, SeaBIOS, puts the ACPI tables
/// at the top of low memory, where QEMU then loads the RAM disk over them.
pub const QEMU_MACHINE: &str = "microvm,acpi=on,firmware=qboot.rom";
/// QEMU's CPU model. It has every feature, since the user's compilers may expect any of them, except those that only
/// slow emulation down: five-level paging, the fast string instructions (which QEMU runs a byte at a time), and the
/// memory protection features.
pub const QEMU_CPU: &str = "max,la57=off,erms=off,fsrm=off,smap=off,smep=off,mpx=off,pku=off";

/// The physical address at which Linux is loaded (`CONFIG_PHYSICAL_START`).
const KERNEL_START: usize = 16 << 20;
/// The amount of RAM that `microvm` maps below 4 GiB. It maps the rest above.
const RAM_BELOW_4G: usize = 3 << 30;
/// Linux's `struct page` array takes one byte for this many bytes of RAM.
const RAM_BYTES_PER_MEMMAP_BYTE: usize = 64;
/// The approximate size of the hash tables that Linux allocates at boot.
const HASH_TABLES_SIZE: usize = 12 << 20;
/// The approximate size of everything else that a boot allocates.
const BOOT_ALLOCATIONS_SIZE: usize = 32 << 20;

/// Estimates which offsets in the guest's RAM a boot writes to, in the order of use. A wrong guess only costs memory.
pub fn qemu_boot_ranges(ram_size: usize, kernel_size: usize) -> [Range<usize>; 3] {
    let kernel = KERNEL_START..KERNEL_START.saturating_add(kernel_size);
    // The `struct page` array and the hash tables are at the top of RAM.
    let tables = ram_size.saturating_sub(ram_size / RAM_BYTES_PER_MEMMAP_BYTE + HASH_TABLES_SIZE)..ram_size;
    // Other allocations come from the bottom of the RAM above 4 GiB if there is any, and otherwise follow the kernel.
    let first_free = if ram_size > RAM_BELOW_4G { RAM_BELOW_4G } else { kernel.end };
    let allocations = first_free..first_free + BOOT_ALLOCATIONS_SIZE;
    [kernel, tables, allocations].map(|range| range.start..range.end.min(ram_size))
}
