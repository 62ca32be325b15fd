//! Saves and restores what KVM holds of a paused VM: its vCPUs, its interrupt controllers and its clock.
#![allow(unsafe_code, reason = "KVM_SET_XSAVE has no safe wrapper")]

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_debugregs, kvm_irqchip,
    kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vmtool_trace::OrTrace;

use super::msrs::{self, MsrValues, ResetMsrs};
use super::platform::{ConsoleState, Platform};
use crate::arch::SetupError;

/// All of a VM's state apart from its memory and its virtio devices.
#[derive(Serialize, Deserialize)]
pub struct MachineState {
    vcpus: Vec<VcpuState>,
    /// One value of the time-stamp counter for all vCPUs, so that KVM keeps them in step.
    tsc: u64,
    /// The value of kvmclock, in nanoseconds.
    clock: u64,
    interrupt_controllers: Vec<kvm_irqchip>,
    console: ConsoleState,
}

impl MachineState {
    pub fn save(vm: &VmFd, vcpus: &[VcpuFd], platform: &Platform, reset: &ResetMsrs) -> Result<Self, SetupError> {
        let mut states = Vec::new();
        let mut tsc = 0;
        for (id, vcpu) in vcpus.iter().enumerate() {
            states.push(VcpuState::save(vcpu, || reset.changed(id, vcpu))?);
            tsc = tsc.max(msrs::read_tsc(vcpu)?);
        }
        let clock = vm.get_clock()?.clock;
        let mut interrupt_controllers = Vec::new();
        for chip_id in [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC] {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip)?;
            interrupt_controllers.push(chip);
        }
        Ok(Self { vcpus: states, tsc, clock, interrupt_controllers, console: platform.save_console()? })
    }

    /// Restores the state into a new VM, whose memory and CPUID are in place.
    pub fn restore(&self, vm: &VmFd, vcpus: &[VcpuFd], platform: &Platform) -> Result<(), SetupError> {
        for (state, vcpu) in self.vcpus.iter().zip(vcpus) {
            state.restore(vcpu, self.tsc)?;
        }
        vm.set_clock(&kvm_clock_data { clock: self.clock, ..Default::default() })?;
        for chip in &self.interrupt_controllers {
            vm.set_irqchip(chip)?;
        }
        Ok(platform.restore_console(&self.console)?)
    }
}

#[derive(Serialize, Deserialize)]
struct VcpuState {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: MsrValues,
    events: kvm_vcpu_events,
}

impl VcpuState {
    fn save(vcpu: &VcpuFd, read_msrs: impl FnOnce() -> Result<MsrValues, SetupError>) -> Result<Self, SetupError> {
        // The fields are read in this order. Reading the MP state can deliver a pending INIT, which changes the rest, and
        // any of the reads can change the pending events.
        Ok(Self {
            mp_state: vcpu.get_mp_state()?,
            regs: vcpu.get_regs()?,
            sregs: vcpu.get_sregs()?,
            xsave: vcpu.get_xsave()?,
            xcrs: vcpu.get_xcrs()?,
            debug_regs: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs: read_msrs()?,
            events: vcpu.get_vcpu_events()?,
        })
    }

    /// The order matters: setting the registers clears pending events, the special registers choose the local APIC's
    /// mode, and that APIC's timer mode decides whether a deadline is accepted.
    fn restore(&self, vcpu: &VcpuFd, tsc: u64) -> Result<(), SetupError> {
        vcpu.set_mp_state(self.mp_state)?;
        vcpu.set_regs(&self.regs)?;
        vcpu.set_sregs(&self.sregs)?;
        // SAFETY: KVM reads beyond this structure only in a process that has asked for AMX, which ours never does.
        unsafe { vcpu.set_xsave(&self.xsave) }?;
        vcpu.set_xcrs(&self.xcrs)?;
        vcpu.set_debug_regs(&self.debug_regs)?;
        vcpu.set_lapic(&self.lapic)?;
        msrs::restore(vcpu, tsc, &self.msrs)?;
        vcpu.set_vcpu_events(&self.events)?;
        // This keeps the guest's watchdogs from reporting the pause. It fails for a kernel that does not use kvmclock.
        vcpu.kvmclock_ctrl().ok_or_trace("tell the guest that it was paused");
        Ok(())
    }
}
