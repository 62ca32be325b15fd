//! The request that this process stop, which comes from a signal or a lost link, and the deadline for obeying it.
//!
//! While a VM could lose data, a signal only makes the request. The command then shuts its VM down and returns.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, Once, OnceLock};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level;
use tokio_util::sync::CancellationToken;

use crate::sync::lock;

/// The longest time from the request to this process's exit. Whoever asks vmtool to stop waits as long.
pub const DEADLINE: Duration = Duration::from_secs(40);
/// A shell reports a process that died of signal n with this exit code plus n.
pub const SIGNAL_EXIT_BASE: u8 = 128;

static REQUEST: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
static FIRST_SIGNAL: OnceLock<i32> = OnceLock::new();
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug, thiserror::Error)]
#[error("vmtool was told to stop")]
pub struct Interrupted;

/// While one exists, a signal requests a shutdown instead of ending the process.
pub struct SignalDeferral(());

impl Drop for SignalDeferral {
    fn drop(&mut self) {
        DEFERRALS.fetch_sub(1, Ordering::SeqCst);
    }
}

pub fn defer_signals() -> io::Result<SignalDeferral> {
    static IS_HANDLING: Mutex<bool> = Mutex::new(false);
    DEFERRALS.fetch_add(1, Ordering::SeqCst);
    let (deferral, mut is_handling) = (SignalDeferral(()), lock(&IS_HANDLING));
    if !*is_handling {
        // A signal that the caller has chosen to ignore, as `nohup` does, stays ignored.
        let ignored = ignored_signals();
        let wanted = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|signal| ignored & 1 << (signal - 1) == 0);
        let mut signals = Signals::new(wanted)?;
        std::thread::Builder::new().name("signals".to_owned()).spawn(move || signals.forever().for_each(handle))?;
        *is_handling = true;
    }
    Ok(deferral)
}

/// As a bit mask, in which signal 1 is the lowest bit.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}

/// A second signal does not cut the shutdown short, since `timeout` and a closing terminal each send two.
fn handle(signal: i32) {
    FIRST_SIGNAL.get_or_init(|| signal);
    if DEFERRALS.load(Ordering::SeqCst) == 0 {
        reraise_signal();
    }
    request();
}

/// Asks every command of this process to stop, and ends the process at the deadline.
pub fn request() {
    static WATCHDOG: Once = Once::new();
    REQUEST.cancel();
    WATCHDOG.call_once(|| {
        let watch = || {
            std::thread::sleep(DEADLINE);
            reraise_signal();
            low_level::exit(libc::EXIT_FAILURE)
        };
        // Without the thread, each step of the shutdown still has its own time limit.
        std::thread::Builder::new().name("deadline".to_owned()).spawn(watch).ok();
    });
}

pub async fn requested() {
    REQUEST.cancelled().await;
}

/// Fails if a shutdown has been requested.
pub fn check() -> Result<(), Interrupted> {
    if REQUEST.is_cancelled() { Err(Interrupted) } else { Ok(()) }
}

/// Runs `work`, and stops polling it as soon as a shutdown is requested.
pub async fn unless_requested<T>(work: impl Future<Output = T>) -> Result<T, Interrupted> {
    tokio::select! {
        biased;
        () = requested() => Err(Interrupted),
        result = work => Ok(result),
    }
}

/// The exit code that stands for the signal that was deferred, if one was.
pub fn signal_exit_code() -> Option<u8> {
    SIGNAL_EXIT_BASE.checked_add(u8::try_from(*FIRST_SIGNAL.get()?).ok()?)
}

/// Dies of the signal that was deferred, if one was. A shell ends its script after Ctrl+C only if the command did that.
pub fn reraise_signal() {
    if let Some(signal) = FIRST_SIGNAL.get() {
        low_level::emulate_default_handler(*signal).ok();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_extension_has_the_same_deadline() {
        let declaration = format!("const SHUTDOWN_DEADLINE_MS = {}_000;", super::DEADLINE.as_secs());
        assert!(include_str!("../../../../extension/src/connection.ts").contains(&declaration));
    }
}
