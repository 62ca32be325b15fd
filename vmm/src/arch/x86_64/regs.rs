//! Sets a vCPU's initial registers and MSRs. The names of bits and registers are those of the Intel SDM.

use kvm_bindings::{Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use super::layout;
use crate::arch::SetupError;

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

const IA32_MTRR_DEF_TYPE: u32 = 0x2ff;
const MTRR_ENABLE: u64 = 1 << 11;
const MTRR_TYPE_WRITE_BACK: u64 = 6;
const IA32_MISC_ENABLE: u32 = 0x1a0;
const MISC_ENABLE_FAST_STRINGS: u64 = 1 << 0;

/// Sets the MSRs that firmware would have set.
pub fn set_boot_msrs(vcpu: &VcpuFd) -> Result<(), SetupError> {
    let list = |entries: &[kvm_msr_entry]| Msrs::from_entries(entries).map_err(|_| kvm_ioctls::Error::new(libc::E2BIG));
    let mut at_reset = list(&[kvm_msr_entry { index: IA32_MISC_ENABLE, ..Default::default() }])?;
    let count = vcpu.get_msrs(&mut at_reset)?;
    check_count(at_reset.as_slice(), count)?;
    let entries = boot_msrs(at_reset.as_slice()[0].data);
    check_count(&entries, vcpu.set_msrs(&list(&entries)?)?)
}

/// Returns the MSRs that make memory cached by default, and turn on fast string instructions.
///
/// The other bits of `misc_enable` are kept. Two of them say that BTS and PEBS are unavailable.
fn boot_msrs(misc_enable: u64) -> [kvm_msr_entry; 2] {
    [
        kvm_msr_entry { index: IA32_MTRR_DEF_TYPE, data: MTRR_ENABLE | MTRR_TYPE_WRITE_BACK, reserved: 0 },
        kvm_msr_entry { index: IA32_MISC_ENABLE, data: misc_enable | MISC_ENABLE_FAST_STRINGS, reserved: 0 },
    ]
}

/// Fails unless KVM has handled all of `entries`. It stops at the first that it refuses, and reports only the `count` so far.
fn check_count(entries: &[kvm_msr_entry], count: usize) -> Result<(), SetupError> {
    entries.get(count).map_or(Ok(()), |refused| Err(SetupError::Msr(refused.index)))
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bits_that_kvm_has_set_in_misc_enable_are_kept() {
        assert_eq!(boot_msrs(0x1800).map(|msr| (msr.index, msr.data)), [(0x2ff, 0x806), (0x1a0, 0x1801)]);
    }

    #[test]
    fn an_msr_that_kvm_refuses_is_named() {
        assert!(check_count(&boot_msrs(0), 2).is_ok());
        assert!(check_count(&boot_msrs(0), 1).unwrap_err().to_string().contains("0x1a0"));
    }
}
