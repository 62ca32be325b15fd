//! Loads the kernel by Linux's 64-bit boot protocol, which every x86-64 kernel supports.

use std::fs::File;
use std::io::Seek;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryRegion};

use super::layout::{self, MmioSlot};
use super::{acpi, command_line, regs};
use crate::GuestRam;
use crate::arch::SetupError;

// Values of fields in the setup header.
const BOOT_FLAG_MAGIC: u16 = 0xaa55;
const HEADER_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
const LOADER_TYPE_UNDEFINED: u8 = 0xff;

/// The type of an e820 entry that describes usable RAM.
const E820_RAM: u32 = 1;

// Bits of a paging-structure entry.
const PTE_PRESENT: u64 = 1 << 0;
const PTE_WRITABLE: u64 = 1 << 1;
/// Makes a page-directory entry map a huge page, instead of pointing to a page table.
const PDE_PAGE_SIZE: u64 = 1 << 7;
const PAGE_DIRECTORY_ENTRIES: u64 = 512;

/// Writes the kernel, the initrd and all that the kernel reads at boot into `memory`. Returns the kernel's entry point.
pub fn load_kernel(
    memory: &GuestRam,
    kernel: &mut File,
    initrd: &mut File,
    vcpu_count: u8,
    slots: &[MmioSlot],
) -> Result<u64, SetupError> {
    let loaded = Elf::load(memory, None, kernel, Some(GuestAddress(layout::HIGH_MEMORY_START)))?;
    let (initrd_start, initrd_size) = load_initrd(memory, initrd, loaded.kernel_end)?;

    memory.write_obj(zero_page(memory, initrd_start, initrd_size), GuestAddress(layout::ZERO_PAGE_START))?;
    memory.write_slice(command_line::KERNEL_COMMAND_LINE.as_bytes(), GuestAddress(layout::CMDLINE_START.into()))?;
    memory.write_slice(&acpi::build_tables(vcpu_count, slots), GuestAddress(layout::ACPI_TABLES_START))?;
    memory.write_obj(regs::BOOT_GDT, GuestAddress(layout::BOOT_GDT_START))?;
    write_boot_page_tables(memory)?;
    Ok(loaded.kernel_load.0)
}

/// Loads the initrd at the top of the RAM below the MMIO gap. Returns its address and its size.
fn load_initrd(memory: &GuestRam, initrd: &mut File, kernel_end: u64) -> Result<(u32, u32), SetupError> {
    let size = u32::try_from(initrd.metadata()?.len()).unwrap_or(u32::MAX);
    let first_region_end = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let page_size = layout::PAGE_SIZE as u64;
    let address = GuestAddress(first_region_end.saturating_sub(size.into()) / page_size * page_size);
    let start = match u32::try_from(address.0) {
        Ok(start) if address.0 >= kernel_end => start,
        _ => return Err(SetupError::NoRoom(GuestMemoryError::InvalidGuestAddress(address))),
    };
    initrd.rewind()?;
    memory.read_exact_volatile_from(address, initrd, size as usize)?;
    Ok((start, size))
}

/// Builds the boot parameters, which tell the kernel where its RAM, command line, initrd and ACPI tables are.
fn zero_page(memory: &GuestRam, initrd_start: u32, initrd_size: u32) -> boot_params {
    let mut params = boot_params { acpi_rsdp_addr: layout::ACPI_TABLES_START, ..boot_params::default() };
    params.hdr.boot_flag = BOOT_FLAG_MAGIC;
    params.hdr.header = HEADER_MAGIC;
    params.hdr.type_of_loader = LOADER_TYPE_UNDEFINED;
    params.hdr.cmd_line_ptr = layout::CMDLINE_START;
    params.hdr.ramdisk_image = initrd_start;
    params.hdr.ramdisk_size = initrd_size;

    let low_memory = 0..layout::EBDA_START;
    let high_memory =
        memory.iter().map(|region| region.start_addr().0.max(layout::HIGH_MEMORY_START)..region.last_addr().0 + 1);
    for (index, range) in std::iter::once(low_memory).chain(high_memory).enumerate() {
        params.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: E820_RAM };
        params.e820_entries += 1;
    }
    params
}

/// Identity-maps the first GiB. The kernel must be entered with paging on, and builds its own tables at once.
fn write_boot_page_tables(memory: &GuestRam) -> Result<(), GuestMemoryError> {
    let flags = PTE_PRESENT | PTE_WRITABLE;
    memory.write_obj(layout::PDPT_START | flags, GuestAddress(layout::PML4_START))?;
    memory.write_obj(layout::PAGE_DIRECTORY_START | flags, GuestAddress(layout::PDPT_START))?;
    for index in 0..PAGE_DIRECTORY_ENTRIES {
        let page_address = index * layout::HUGE_PAGE_SIZE as u64;
        let entry_address = layout::PAGE_DIRECTORY_START + index * size_of::<u64>() as u64;
        memory.write_obj(page_address | PDE_PAGE_SIZE | flags, GuestAddress(entry_address))?;
    }
    Ok(())
}
