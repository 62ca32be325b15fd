//! Sets, saves and restores a vCPU's model-specific registers (MSRs). The names are those of the Intel SDM.

use std::collections::BTreeMap;
use std::ops::Range;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::arch::SetupError;

const IA32_TIME_STAMP_COUNTER: u32 = 0x10;
const IA32_MISC_ENABLE: u32 = 0x1a0;
const MISC_ENABLE_FAST_STRINGS: u64 = 1 << 0;
const IA32_MTRR_DEF_TYPE: u32 = 0x2ff;
const MTRR_ENABLE: u64 = 1 << 11;
const MTRR_TYPE_WRITE_BACK: u64 = 6;
const IA32_TSC_DEADLINE: u32 = 0x6e0;
/// The memory type range registers, which KVM emulates but does not list.
const MTRRS: [Range<u32>; 5] = [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// The MSRs of Hyper-V, which KVM lists although our guests are not offered them. Some of them count time.
const HYPER_V_MSRS: Range<u32> = 0x4000_0000..0x4000_0200;

/// The values of MSRs, by their index.
pub type MsrValues = BTreeMap<u32, u64>;

/// Sets the MSRs that firmware would have set.
pub fn set_for_boot(vcpu: &VcpuFd) -> Result<(), SetupError> {
    let misc_enable = read(vcpu, IA32_MISC_ENABLE)?.ok_or(SetupError::Msr(IA32_MISC_ENABLE))?;
    write(vcpu, &boot_values(misc_enable))
}

/// Returns the MSRs that make memory cached by default, and turn on fast string instructions.
///
/// The other bits of `misc_enable` are kept. Two of them say that BTS and PEBS are unavailable.
fn boot_values(misc_enable: u64) -> [(u32, u64); 2] {
    [
        (IA32_MTRR_DEF_TYPE, MTRR_ENABLE | MTRR_TYPE_WRITE_BACK),
        (IA32_MISC_ENABLE, misc_enable | MISC_ENABLE_FAST_STRINGS),
    ]
}

/// The MSRs of each vCPU before it has run.
///
/// A snapshot holds only those that have changed since. KVM lists many that it would refuse to set on this processor.
pub struct ResetMsrs(Vec<MsrValues>);

impl ResetMsrs {
    pub fn read(kvm: &Kvm, vcpus: &[VcpuFd]) -> Result<Self, SetupError> {
        let listed = kvm.get_msr_index_list()?;
        let listed = listed.as_slice().iter().copied().filter(|index| !HYPER_V_MSRS.contains(index));
        let indexes = listed.chain(MTRRS.into_iter().flatten());
        Ok(Self(vcpus.iter().map(|vcpu| read_all(vcpu, indexes.clone())).collect::<Result<_, _>>()?))
    }

    /// Returns the MSRs that have changed in the vCPU with this id, apart from its time-stamp counter.
    pub(super) fn changed(&self, id: usize, vcpu: &VcpuFd) -> Result<MsrValues, SetupError> {
        let at_reset = &self.0[id];
        let mut values = read_all(vcpu, at_reset.keys().copied())?;
        values.retain(|index, value| *index != IA32_TIME_STAMP_COUNTER && at_reset.get(index) != Some(value));
        Ok(values)
    }
}

/// Reads the time-stamp counter (TSC).
pub fn read_tsc(vcpu: &VcpuFd) -> Result<u64, SetupError> {
    read(vcpu, IA32_TIME_STAMP_COUNTER)?.ok_or(SetupError::Msr(IA32_TIME_STAMP_COUNTER))
}

/// Sets the TSC and the MSRs that [`ResetMsrs::changed`] has returned. The local APIC must have been restored.
pub fn restore(vcpu: &VcpuFd, tsc: u64, saved: &MsrValues) -> Result<(), SetupError> {
    write(vcpu, &restore_order(tsc, saved))
}

/// Lists the writes that restore a vCPU's MSRs. The timer's deadline is a value of the TSC, so it comes after that.
fn restore_order(tsc: u64, saved: &MsrValues) -> Vec<(u32, u64)> {
    // The deadline reads as zero once it has passed, even if the interrupt has not been delivered yet. A deadline of now
    // makes up for that interrupt.
    let deadline = saved.get(&IA32_TSC_DEADLINE).copied().unwrap_or(tsc);
    let others = saved.iter().map(|(index, value)| (*index, *value)).filter(|(index, _)| *index != IA32_TSC_DEADLINE);
    [(IA32_TIME_STAMP_COUNTER, tsc)].into_iter().chain(others).chain([(IA32_TSC_DEADLINE, deadline)]).collect()
}

/// Reads those of `indexes` that the vCPU has.
fn read_all(vcpu: &VcpuFd, indexes: impl Iterator<Item = u32>) -> Result<MsrValues, SetupError> {
    let mut values = MsrValues::new();
    for index in indexes {
        values.extend(read(vcpu, index)?.map(|value| (index, value)));
    }
    Ok(values)
}

fn read(vcpu: &VcpuFd, index: u32) -> Result<Option<u64>, SetupError> {
    let mut list = to_list(&[(index, 0)])?;
    let count = vcpu.get_msrs(&mut list)?;
    Ok(list.as_slice()[..count].first().map(|entry| entry.data))
}

fn write(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<(), SetupError> {
    check_count(values, vcpu.set_msrs(&to_list(values)?)?)
}

fn to_list(values: &[(u32, u64)]) -> Result<Msrs, kvm_ioctls::Error> {
    let entries: Vec<_> = values.iter().map(|&(index, data)| kvm_msr_entry { index, data, reserved: 0 }).collect();
    Msrs::from_entries(&entries).map_err(|_| kvm_ioctls::Error::new(libc::E2BIG))
}

/// Fails unless KVM has set all of `values`. It stops at the first that it refuses, and reports only the `count` so far.
fn check_count(values: &[(u32, u64)], count: usize) -> Result<(), SetupError> {
    values.get(count).map_or(Ok(()), |(refused, _)| Err(SetupError::Msr(*refused)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bits_that_kvm_has_set_in_misc_enable_are_kept() {
        assert_eq!(boot_values(0x1800), [(0x2ff, 0x806), (0x1a0, 0x1801)]);
    }

    #[test]
    fn an_msr_that_kvm_refuses_is_named() {
        assert!(check_count(&boot_values(0), 2).is_ok());
        assert!(check_count(&boot_values(0), 1).unwrap_err().to_string().contains("0x1a0"));
    }

    #[test]
    fn the_tsc_is_restored_first_and_its_deadline_last() {
        let saved = MsrValues::from([(0x1, 1), (0x6e0, 900), (0xc000_0082, 2)]);
        assert_eq!(restore_order(500, &saved), [(0x10, 500), (0x1, 1), (0xc000_0082, 2), (0x6e0, 900)]);
    }

    #[test]
    fn a_timer_that_expired_during_the_pause_fires_after_the_restore() {
        assert_eq!(restore_order(500, &MsrValues::new()), [(0x10, 500), (0x6e0, 500)]);
    }
}
