//! The kvm machine's physical address space, I/O ports and interrupt lines.

use vm_memory::GuestAddress;

pub const PAGE_SIZE: usize = 4096;
/// The size of a page that one page-directory entry maps.
pub const HUGE_PAGE_SIZE: usize = 2 << 20;

/// The global descriptor table that the kernel starts with.
pub const BOOT_GDT_START: u64 = 0x1000;
/// The kernel's `boot_params`, which the boot protocol calls the zero page.
pub const ZERO_PAGE_START: u64 = 0x2000;
/// The initial stack pointer. The stack is the page below it.
pub const BOOT_STACK_POINTER: u64 = 0x4000;
/// The top level of the page tables that the kernel starts with.
pub const PML4_START: u64 = 0x4000;
/// Their page-directory-pointer table.
pub const PDPT_START: u64 = 0x5000;
/// Their page directory.
pub const PAGE_DIRECTORY_START: u64 = 0x6000;
/// The kernel command line.
pub const CMDLINE_START: u32 = 0x8000;
/// The end of usable RAM below 1 MiB, where a PC has its extended BIOS data area.
pub const EBDA_START: u64 = 0x9_f000;
/// The ACPI tables. The RSDP comes first, and lies in the range that the kernel searches for it.
pub const ACPI_TABLES_START: u64 = 0xe_0000;
/// The start of usable RAM above the legacy BIOS area.
pub const HIGH_MEMORY_START: u64 = 0x10_0000;
/// The start of the range that holds device registers instead of RAM.
pub const MMIO_GAP_START: u32 = 0xc000_0000;
/// The end of that range, where RAM continues.
const MMIO_GAP_END: u64 = 1 << 32;
pub const IOAPIC_START: u32 = 0xfec0_0000;
pub const LAPIC_START: u32 = 0xfee0_0000;
/// Three pages that KVM needs for a task state segment on Intel processors.
pub const KVM_TSS_START: usize = 0xfffb_d000;

/// The first I/O port of the serial console.
pub const COM1_PORT: u16 = 0x3f8;
/// The number of its registers, each of which has a port.
pub const COM1_PORT_COUNT: u8 = 8;
pub const COM1_IRQ: u32 = 4;
/// The number of the I/O APIC's interrupt lines.
const IOAPIC_PINS: u32 = 24;
/// The I/O port of ACPI's sleep control and sleep status registers.
pub const ACPI_SLEEP_PORT: u16 = 0x600;
/// The `SLP_TYP` value that the guest writes there to enter state S5, which is soft off.
pub const SLP_TYP_S5: u8 = 5;

/// Returns the start and size of each region of RAM: one below the MMIO gap, and one above it if any RAM is left.
pub fn ram_ranges(memory_mib: u32) -> Vec<(GuestAddress, usize)> {
    let size = (memory_mib as usize) << 20;
    let below_gap = size.min(MMIO_GAP_START as usize);
    let ranges = [(GuestAddress(0), below_gap), (GuestAddress(MMIO_GAP_END), size - below_gap)];
    ranges.into_iter().filter(|(_, size)| *size > 0).collect()
}

/// The register address and the interrupt line of one virtio-mmio device.
pub struct MmioSlot {
    pub address: u32,
    pub irq: u32,
}

impl MmioSlot {
    /// The size of each device's register range.
    pub const SIZE: u32 = 0x1000;

    /// Lists every slot. There is one for each I/O APIC line above the serial port's.
    pub fn all() -> impl Iterator<Item = Self> {
        let irqs = COM1_IRQ + 1..IOAPIC_PINS;
        (0..).zip(irqs).map(|(index, irq)| Self { address: MMIO_GAP_START + index * Self::SIZE, irq })
    }

    /// Returns the index of the slot that would hold `address`, and the offset within that slot.
    pub fn locate(address: u64) -> Option<(usize, u32)> {
        let offset = u32::try_from(address).ok()?.checked_sub(MMIO_GAP_START)?;
        Some(((offset / Self::SIZE) as usize, offset % Self::SIZE))
    }
}
