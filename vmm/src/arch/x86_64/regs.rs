//! Sets a vCPU's initial registers. The names of bits and registers are those of the Intel SDM.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use super::layout;

/// The global descriptor table that the boot protocol asks for: a flat 64-bit code segment at [`BOOT_CS`], and a flat
/// data segment at [`BOOT_DS`].
pub const BOOT_GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
/// The offset of the table's last byte.
const BOOT_GDT_LIMIT: u16 = 4 * 8 - 1;
const BOOT_CS: u16 = 0x10;
const BOOT_DS: u16 = 0x18;

const SEGMENT_TYPE_DATA_READ_WRITE_ACCESSED: u8 = 0x3;
const SEGMENT_TYPE_CODE_EXECUTE_READ_ACCESSED: u8 = 0xb;
const SEGMENT_TYPE_TSS_BUSY: u8 = 0xb;

/// Protection enable.
const CR0_PE: u64 = 1 << 0;
/// Extension type, which is always set on a 64-bit processor.
const CR0_ET: u64 = 1 << 4;
/// Paging.
const CR0_PG: u64 = 1 << 31;
/// Physical address extension, which long mode requires.
const CR4_PAE: u64 = 1 << 5;
/// Long mode enable.
const EFER_LME: u64 = 1 << 8;
/// Long mode active.
const EFER_LMA: u64 = 1 << 10;
/// A reserved bit that must be set.
const RFLAGS_FIXED: u64 = 1 << 1;

/// Puts the boot processor in long mode at `entry_point`, in the state that Linux's 64-bit boot protocol requires.
pub fn set_boot_registers(vcpu: &VcpuFd, entry_point: u64) -> Result<(), kvm_ioctls::Error> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let code = kvm_segment { selector: BOOT_CS, type_: SEGMENT_TYPE_CODE_EXECUTE_READ_ACCESSED, l: 1, ..flat };
    let data = kvm_segment { selector: BOOT_DS, type_: SEGMENT_TYPE_DATA_READ_WRITE_ACCESSED, db: 1, ..flat };

    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = code;
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.tr = kvm_segment { type_: SEGMENT_TYPE_TSS_BUSY, limit: 0xffff, present: 1, ..Default::default() };
    sregs.gdt.base = layout::BOOT_GDT_START;
    sregs.gdt.limit = BOOT_GDT_LIMIT;
    sregs.cr0 = CR0_PE | CR0_ET | CR0_PG;
    sregs.cr3 = layout::PML4_START;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LME | EFER_LMA;
    vcpu.set_sregs(&sregs)?;

    vcpu.set_regs(&kvm_regs {
        rip: entry_point,
        rsi: layout::ZERO_PAGE_START,
        rsp: layout::BOOT_STACK_POINTER,
        rflags: RFLAGS_FIXED,
        ..Default::default()
    })
}
