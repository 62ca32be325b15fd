//! The guest kernel's command line.
#![allow(unsafe_code, reason = "reading the time-stamp counter")]

use std::time::{Duration, Instant};

/// - A panic resets at once by a triple fault, which ends the VM on both machines.
/// - There is no PCI bus or keyboard controller to probe, and no device needs the 64 MiB of bounce buffers.
/// - The guest has one user and nothing to hide from it, so it needs no defences against itself.
/// - Nothing reads the pressure figures, which each switch of task would update.
/// - A stock kernel would test a source of entropy that it has no need of, and prepare names for tracing.
/// - Both machines give a steady time-stamp counter, which a busy host must not make the kernel distrust.
pub const COMMON: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off i8042.nokbd i8042.noaux 8250.nr_uarts=1 \
    swiotlb=noforce mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off rodata=off \
    lsm=landlock audit=0 cryptomgr.notests nowatchdog psi=0 tsc=reliable no_timer_check rcupdate.rcu_expedited=1 \
    initcall_blacklist=jent_mod_init,trace_eval_init";

/// Under emulation the guest reads the host's counter. Left to measure its rate against emulated timers, the kernel
/// sometimes fails and hangs, so we tell it.
///
/// The emulator keeps translated code by its address. At random addresses each new process would have all of its libraries
/// translated again, which makes a start several times as slow.
pub fn emulated_command_line() -> String {
    let (start, first) = sample();
    std::thread::sleep(Duration::from_millis(5));
    let (end, last) = sample();
    let kilohertz = u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos();
    format!("{COMMON} norandmaps tsc_early_khz={kilohertz}")
}

/// The clock and the counter at one moment: the tightest of several tries, since we can be preempted in any.
fn sample() -> (Instant, u64) {
    let attempt = || {
        let before = Instant::now();
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, count)
    };
    let (_, time, count) = (0..8).map(|_| attempt()).fold(attempt(), Ord::min);
    (time, count)
}
