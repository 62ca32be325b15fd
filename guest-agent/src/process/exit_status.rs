//! Turns the status of a process that has ended into an exit code.

use rustix::process::WaitStatus;

/// Returns the exit code as a shell reports it, which is 128 + n for signal n.
pub fn exit_code(status: WaitStatus) -> u8 {
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)
}
