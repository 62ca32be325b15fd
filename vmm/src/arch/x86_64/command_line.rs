//! The guest kernel's command line.

/// The command line for both machines.
///
/// - `panic`, `reboot`: a panic resets at once by a triple fault, which ends the VM on both machines.
/// - `pci`, `i8042`, `swiotlb`: there is no PCI bus or keyboard controller to probe, and no device needs the 64 MiB of
///   bounce buffers.
/// - `mitigations` and the other hardening options: the guest has one user and no secrets from that user, so the kernel
///   need not defend itself.
/// - `psi`: nothing reads the pressure stall information, which every task switch would update.
/// - `initcall_blacklist`: a stock kernel would test the jitter entropy source, which it does not need, and prepare
///   enum names for tracing.
pub const KERNEL_COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off i8042.nokbd i8042.noaux 8250.nr_uarts=1 \
    swiotlb=noforce mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off rodata=off \
    lsm=landlock audit=0 cryptomgr.notests nowatchdog psi=0 no_timer_check rcupdate.rcu_expedited=1 \
    initcall_blacklist=jent_mod_init,trace_eval_init";

/// Builds the command line for the qemu machine, which adds some options to [`KERNEL_COMMAND_LINE`].
///
/// - `init_on_alloc`: QEMU drops the code that it has translated from a page only when the guest writes that page. It does
///   not see the file server's writes, so a page that is reused for another program would go on running the old one.
///   With this option, the guest clears each page first.
/// - `norandmaps`: QEMU caches translated code by its address. With randomised addresses it would translate every
///   library again for each new process, which makes a process several times slower to start.
/// - `tsc`: a busy host must not make the kernel distrust the time-stamp counter (TSC). On KVM the option would hide a
///   TSC that really is unstable, for which the guest has kvmclock instead.
/// - `tsc_early_khz`: an emulated guest reads the host's TSC. If the kernel has to calibrate that against emulated
///   timers, it sometimes fails and hangs.
pub fn qemu_kernel_command_line(tsc_khz: u32) -> String {
    format!("{KERNEL_COMMAND_LINE} init_on_alloc=1 norandmaps tsc=reliable tsc_early_khz={tsc_khz}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_emulated_guest_is_told_to_trust_the_tsc() {
        assert!(!KERNEL_COMMAND_LINE.contains("tsc="));
        assert!(qemu_kernel_command_line(1).contains(" tsc=reliable "));
    }
}
