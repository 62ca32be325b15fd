//! Creates and inspects the vCPUs.

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::cpuid::CpuidTemplate;
use super::regs;
use crate::arch::SetupError;

/// Creates `count` vCPUs. The first is ready to enter the kernel at `entry_point`, and the kernel starts the others.
pub fn create_vcpus(kvm: &Kvm, vm: &VmFd, count: u8, entry_point: u64) -> Result<Vec<VcpuFd>, SetupError> {
    let cpuid = CpuidTemplate::new(kvm, count)?;
    let mut vcpus = Vec::new();
    for id in 0..count {
        let vcpu = vm.create_vcpu(id.into())?;
        vcpu.set_cpuid2(&cpuid.for_vcpu(id.into())?)?;
        regs::set_boot_msrs(&vcpu)?;
        if id == 0 {
            regs::set_boot_registers(&vcpu, entry_point)?;
        }
        vcpus.push(vcpu);
    }
    Ok(vcpus)
}

/// Says where a vCPU that has stopped was executing.
pub fn describe_position(vcpu: &VcpuFd) -> String {
    vcpu.get_regs().map_or_else(|error| format!("an unknown RIP ({error})"), |regs| format!("RIP {:#x}", regs.rip))
}
