//! The trace log, which `VMTOOL_LOG` turns on in each of vmtool's processes.
//!
//! A trace may name paths, hosts, tools, sizes and times. It must never hold a secret, the value of a variable, the text
//! of a command or the content of a file. Only vmtool's own events are written, because libraries trace whole messages.
//!
//! The VMM, the egress process and the guest agent cannot open the log. They write marked lines to their standard error,
//! and the bridge copies those into the log with [`relay`].

mod format;
mod output;
mod stopwatch;

use std::fmt::Display;
use std::panic::Location;

pub use output::{
    FILE_VARIABLE, LEVEL_VARIABLE, TraceError, level, relay, request_relay, start_from_environment, start_relayed,
};
pub use stopwatch::Stopwatch;

/// Discards an error that the caller can go on after, but leaves a trace of it.
pub trait OrTrace<T> {
    /// Like [`Result::ok`]. `action` completes the phrase "cannot ...", as in `"remove the socket"`.
    ///
    /// The error's text is logged, so do not use this on an error that may quote a secret or a file's content.
    fn ok_or_trace(self, action: &str) -> Option<T>;
}

impl<T, E: Display> OrTrace<T> for Result<T, E> {
    #[track_caller]
    fn ok_or_trace(self, action: &str) -> Option<T> {
        match self {
            Ok(value) => Some(value),
            Err(error) => {
                trace_error(action, &error, Location::caller());
                None
            }
        }
    }
}

#[cold]
fn trace_error(action: &str, error: &dyn Display, location: &Location<'_>) {
    tracing::debug!("cannot {action}: {error} ({}:{})", location.file(), location.line());
}
