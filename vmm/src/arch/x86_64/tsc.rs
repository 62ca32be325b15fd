//! Measures the rate of the host's time-stamp counter (TSC), which an emulated guest reads as its own.
#![allow(unsafe_code, reason = "reading the time-stamp counter")]

use std::time::{Duration, Instant};

/// The shortest measurement that is precise enough.
const MIN_DURATION: Duration = Duration::from_millis(5);

/// A measurement that is under way. Other work can be done meanwhile.
pub struct TscMeasurement(Instant, u64);

impl TscMeasurement {
    pub fn start() -> Self {
        let (time, tsc) = sample_clock_and_tsc();
        Self(time, tsc)
    }

    /// Returns the rate in kHz.
    pub fn finish(&self) -> u32 {
        let Self(start_time, start_tsc) = *self;
        std::thread::sleep(MIN_DURATION.saturating_sub(start_time.elapsed()));
        let (end_time, end_tsc) = sample_clock_and_tsc();
        let khz = u128::from(end_tsc.wrapping_sub(start_tsc)) * 1_000_000 / (end_time - start_time).as_nanos();
        khz.try_into().unwrap_or(u32::MAX)
    }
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
