//! Creates and inspects the vCPUs.

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::cpuid::CpuidTemplate;
use super::host::HostTraits;
use super::{msrs, regs};
use crate::arch::SetupError;

/// Creates `count` vCPUs in their reset state, and also returns what a guest on them learns about the host.
pub fn create_vcpus(kvm: &Kvm, vm: &VmFd, count: u8) -> Result<(Vec<VcpuFd>, HostTraits), SetupError> {
    let cpuid = CpuidTemplate::new(kvm, count)?;
    let mut vcpus = Vec::new();
    for id in 0..count {
        let vcpu = vm.create_vcpu(id.into())?;
        vcpu.set_cpuid2(&cpuid.for_vcpu(id.into())?)?;
        vcpus.push(vcpu);
    }
    // KVM knows no rate for a TSC that is unstable, and the guest then keeps time with kvmclock.
    let tsc_khz = vcpus.first().and_then(|vcpu| vcpu.get_tsc_khz().ok()).unwrap_or(0);
    Ok((vcpus, HostTraits { features: cpuid.feature_words(), tsc_khz }))
}

/// Makes the first vCPU ready to enter the kernel at `entry_point`. The kernel starts the others.
pub fn prepare_to_boot(vcpus: &[VcpuFd], entry_point: u64) -> Result<(), SetupError> {
    for (id, vcpu) in vcpus.iter().enumerate() {
        msrs::set_for_boot(vcpu)?;
        if id == 0 {
            regs::set_boot_registers(vcpu, entry_point)?;
        }
    }
    Ok(())
}

/// Says where a vCPU that has stopped was executing.
pub fn describe_position(vcpu: &VcpuFd) -> String {
    vcpu.get_regs().map_or_else(|error| format!("an unknown RIP ({error})"), |regs| format!("RIP {:#x}", regs.rip))
}
