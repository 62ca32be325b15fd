//! Graceful shutdown: the request that this process stop, which comes from a signal or a lost link, and its deadline.
//!
//! While a VM could lose data, a signal does not end the process but only makes the request. The command then shuts its
//! VM down and returns.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, Once, OnceLock};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level;
use tokio_util::sync::CancellationToken;
use vmtool_trace::OrTrace;

use crate::sync::lock;

/// The longest time from the request to this process's exit. A client that asks vmtool to stop waits this long.
pub const DEADLINE: Duration = Duration::from_secs(40);
/// A shell reports a process that was killed by signal n with this exit code plus n.
pub const SIGNAL_EXIT_BASE: u8 = 128;

static REQUEST: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
static FIRST_SIGNAL: OnceLock<i32> = OnceLock::new();
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

/// The error of work that was abandoned because a shutdown was requested.
#[derive(Debug, thiserror::Error)]
#[error("vmtool was told to stop")]
pub struct Interrupted;

/// A guard. While one exists, a termination signal requests a shutdown instead of ending the process.
pub struct SignalDeferral(());

impl Drop for SignalDeferral {
    fn drop(&mut self) {
        DEFERRALS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Defers SIGHUP, SIGINT, SIGQUIT and SIGTERM until the result is dropped. The first call starts the thread that
/// handles them.
pub fn defer_signals() -> io::Result<SignalDeferral> {
    static HAS_HANDLER: Mutex<bool> = Mutex::new(false);
    DEFERRALS.fetch_add(1, Ordering::SeqCst);
    let deferral = SignalDeferral(());
    let mut has_handler = lock(&HAS_HANDLER);
    if !*has_handler {
        // A signal that our parent has chosen to ignore, as `nohup` does, stays ignored.
        let ignored = ignored_signals();
        let wanted = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|signal| ignored & 1 << (signal - 1) == 0);
        let mut signals = Signals::new(wanted)?;
        let handle_all = move || signals.forever().for_each(handle_signal);
        std::thread::Builder::new().name("signals".to_owned()).spawn(handle_all)?;
        *has_handler = true;
    }
    Ok(deferral)
}

/// Returns the signals that this process ignores, as a bit mask in which signal 1 is the lowest bit.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}

/// Requests a shutdown, or ends the process if signals are not deferred.
///
/// A second signal does not cut the shutdown short, because `timeout` and a closing terminal each send two.
fn handle_signal(signal: i32) {
    FIRST_SIGNAL.get_or_init(|| signal);
    if DEFERRALS.load(Ordering::SeqCst) == 0 {
        reraise_signal();
    }
    request();
    tracing::debug!(signal, "a signal has requested a shutdown");
}

/// Asks every command of this process to stop, and ends the process if it is still running at the deadline.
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
        std::thread::Builder::new().name("deadline".to_owned()).spawn(watch).ok_or_trace("start the shutdown watchdog");
    });
}

/// Completes when a shutdown has been requested.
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

/// Returns the exit code that a shell would report for the deferred signal, if one has arrived.
pub fn signal_exit_code() -> Option<u8> {
    SIGNAL_EXIT_BASE.checked_add(u8::try_from(*FIRST_SIGNAL.get()?).ok()?)
}

/// Ends the process with the deferred signal, if one has arrived.
///
/// A shell stops its script after Ctrl+C only if the command was killed by the signal, so an exit code is not enough.
pub fn reraise_signal() {
    if let Some(signal) = FIRST_SIGNAL.get() {
        low_level::emulate_default_handler(*signal).ok_or_trace("raise the deferred signal");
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
