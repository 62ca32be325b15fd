//! Puts the kernel in memory as Linux's 64-bit boot protocol wants it, which every x86-64 kernel understands.

use std::fs::File;
use std::io::Seek;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryRegion};

use super::layout::{self, DeviceSlot};
use super::{acpi, command_line, processor};
use crate::Memory;
use crate::arch::SetupError;

const USABLE_RAM: u32 = 1;
const UNREGISTERED_LOADER: u8 = 0xff;
const PAGE: u64 = 4096;

/// Returns the kernel's entry point.
pub fn load(
    memory: &Memory,
    kernel: &mut File,
    initrd: &mut File,
    cpus: u8,
    slots: &[DeviceSlot],
) -> Result<u64, SetupError> {
    let loaded = Elf::load(memory, None, kernel, Some(GuestAddress(layout::HIGH_RAM)))?;

    let initrd_size = u32::try_from(initrd.metadata()?.len()).unwrap_or(u32::MAX);
    let low_ram_end = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let initrd_start = low_ram_end.saturating_sub(initrd_size.into()) / PAGE * PAGE;
    let no_room = GuestMemoryError::InvalidGuestAddress(GuestAddress(initrd_start));
    let ramdisk_image =
        u32::try_from(initrd_start).ok().filter(|_| initrd_start >= loaded.kernel_end).ok_or(no_room)?;
    initrd.rewind()?;
    memory.read_exact_volatile_from(GuestAddress(initrd_start), initrd, initrd_size as usize)?;

    let mut parameters = boot_params { acpi_rsdp_addr: layout::ACPI_TABLES, ..boot_params::default() };
    parameters.hdr.boot_flag = 0xaa55;
    parameters.hdr.header = u32::from_le_bytes(*b"HdrS");
    parameters.hdr.type_of_loader = UNREGISTERED_LOADER;
    parameters.hdr.cmd_line_ptr = layout::COMMAND_LINE;
    (parameters.hdr.ramdisk_image, parameters.hdr.ramdisk_size) = (ramdisk_image, initrd_size);
    let high = memory.iter().map(|region| (region.start_addr().0.max(layout::HIGH_RAM), region.last_addr().0 + 1));
    for (index, (start, end)) in [(0, layout::LOW_RAM_END)].into_iter().chain(high).enumerate() {
        parameters.e820_table[index] = boot_e820_entry { addr: start, size: end - start, r#type: USABLE_RAM };
        parameters.e820_entries += 1;
    }

    memory.write_obj(parameters, GuestAddress(layout::BOOT_PARAMETERS))?;
    memory.write_slice(command_line::COMMON.as_bytes(), GuestAddress(layout::COMMAND_LINE.into()))?;
    memory.write_slice(&acpi::tables(cpus, slots), GuestAddress(layout::ACPI_TABLES))?;
    memory.write_obj(processor::GDT, GuestAddress(layout::GDT))?;
    map_first_gigabyte(memory)?;
    Ok(loaded.kernel_load.0)
}

/// The kernel starts with paging on, and builds its own tables at once.
fn map_first_gigabyte(memory: &Memory) -> Result<(), GuestMemoryError> {
    const PRESENT_AND_WRITABLE: u64 = 0b11;
    const HUGE: u64 = 1 << 7;
    let [top, middle, bottom] = [0, 1, 2].map(|level| layout::PAGE_TABLES + level * PAGE);
    memory.write_obj(middle | PRESENT_AND_WRITABLE, GuestAddress(top))?;
    memory.write_obj(bottom | PRESENT_AND_WRITABLE, GuestAddress(middle))?;
    (0..512).try_for_each(|page| {
        memory.write_obj(page << 21 | HUGE | PRESENT_AND_WRITABLE, GuestAddress(bottom + page * 8))
    })
}
