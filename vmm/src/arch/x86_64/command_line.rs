//! The guest kernel's command line.
#![allow(unsafe_code, reason = "reading the time-stamp counter")]

use std::time::{Duration, Instant};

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
pub fn qemu_kernel_command_line() -> String {
    format!("{KERNEL_COMMAND_LINE} init_on_alloc=1 norandmaps tsc=reliable tsc_early_khz={}", measure_tsc_khz())
}

fn measure_tsc_khz() -> u128 {
    let (start_time, start_tsc) = sample_clock_and_tsc();
    std::thread::sleep(Duration::from_millis(5));
    let (end_time, end_tsc) = sample_clock_and_tsc();
    u128::from(end_tsc.wrapping_sub(start_tsc)) * 1_000_000 / (end_time - start_time).as_nanos()
}

/// Reads the clock and the TSC at the same moment. The thread can be preempted between the two, so this keeps the
/// fastest of several attempts.
fn sample_clock_and_tsc() -> (Instant, u64) {
    let attempt = || {
        let time = Instant::now();
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        let tsc = unsafe { std::arch::x86_64::_rdtsc() };
        (time.elapsed(), time, tsc)
    };
    let mut fastest = attempt();
    for _ in 0..8 {
        fastest = fastest.min(attempt());
    }
    let (_, time, tsc) = fastest;
    (time, tsc)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_emulated_guest_is_told_to_trust_the_tsc() {
        assert!(!KERNEL_COMMAND_LINE.contains("tsc="));
        assert!(qemu_kernel_command_line().contains(" tsc=reliable "));
    }
}
