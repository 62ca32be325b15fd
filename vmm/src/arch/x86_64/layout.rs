//! Where things are in the guest's physical address space.

use vm_memory::GuestAddress;

pub const GDT: u64 = 0x1000;
pub const BOOT_PARAMETERS: u64 = 0x2000;
pub const BOOT_STACK_TOP: u64 = 0x4000;
/// Three pages, the top level first.
pub const PAGE_TABLES: u64 = 0x4000;
pub const COMMAND_LINE: u32 = 0x8000;
pub const LOW_RAM_END: u64 = 0x9_f000;
/// In the range where the kernel looks for ACPI's root pointer.
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const HIGH_RAM: u64 = 0x10_0000;
/// RAM gives way to devices from here to 4 GiB.
pub const DEVICE_HOLE: u32 = 0xc000_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that Intel's virtualisation needs for itself.
pub const TSS: usize = 0xfffb_d000;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_INTERRUPT: u32 = 4;
pub const SLEEP_PORT: u16 = 0x600;
/// ACPI's number for "off".
pub const SLEEP_STATE_OFF: u8 = 5;

pub fn ram_ranges(mebibytes: u32) -> Vec<(GuestAddress, usize)> {
    let size = (mebibytes as usize) << 20;
    let low = size.min(DEVICE_HOLE as usize);
    [(GuestAddress(0), low), (GuestAddress(1 << 32), size - low)].into_iter().filter(|(_, size)| *size > 0).collect()
}

/// The registers and the interrupt line of one virtio device.
pub struct DeviceSlot {
    pub address: u32,
    pub interrupt: u32,
}

impl DeviceSlot {
    pub const SIZE: u32 = 0x1000;

    /// As many as the I/O APIC has lines above the serial port's.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..)
            .zip(SERIAL_INTERRUPT + 1..24)
            .map(|(index, interrupt)| Self { address: DEVICE_HOLE + index * Self::SIZE, interrupt })
    }

    /// The index of the slot that holds `address`, and the offset within it.
    pub fn containing(address: u64) -> Option<(usize, u32)> {
        let offset = u32::try_from(address).ok()?.checked_sub(DEVICE_HOLE)?;
        Some(((offset / Self::SIZE) as usize, offset % Self::SIZE))
    }
}
