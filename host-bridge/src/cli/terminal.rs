//! Hands the user's terminal to a program in a VM. The terminal is this process's own, or is at the other end of a link.

use std::error::Error;
use std::io;
use std::pin::pin;

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use vmtool_base::shutdown;
use vmtool_base::task::blocking;
use vmtool_base::terminal::{self, RawMode};
use vmtool_protocol::guest::{ExitReason, TerminalEvent, WindowSize};
use vmtool_sandbox::session::CommandOutcome;

use super::{OWN_FAILURE, TIMED_OUT};
use crate::remote::remote_end::LinkedTerminal;

/// The user's terminal, with its size at the start.
pub enum Terminal {
    Own(WindowSize),
    Linked(WindowSize, LinkedTerminal),
}

/// How a program has ended.
pub trait Ending {
    /// Whether it may have been killed, and so had no chance to restore the screen.
    fn was_killed(&self) -> bool;
}

impl Ending for CommandOutcome {
    fn was_killed(&self) -> bool {
        !matches!(self.exit_reason, ExitReason::Exited(..shutdown::SIGNAL_EXIT_BASE))
    }
}

/// The exit code of vmtool on a remote machine.
impl Ending for u8 {
    fn was_killed(&self) -> bool {
        matches!(*self, TIMED_OUT | OWN_FAILURE | shutdown::SIGNAL_EXIT_BASE..)
    }
}

impl Terminal {
    /// Returns its current size. A linked terminal reports a change as an event instead.
    pub fn size(&self) -> WindowSize {
        match self {
            Self::Own(size) => terminal::size().unwrap_or(*size),
            Self::Linked(size, _) => *size,
        }
    }

    /// Gives the terminal to the program that `run` waits for, and passes its events on with `send_event`. `next_stop`
    /// waits until the program stops, as by Ctrl+Z.
    pub async fn attend<T: Ending, E: Into<Box<dyn Error>>>(
        self,
        run: impl Future<Output = Result<T, E>>,
        send_event: impl AsyncFn(TerminalEvent),
        next_stop: impl AsyncFn(),
    ) -> Result<T, Box<dyn Error>> {
        let Self::Linked(_, LinkedTerminal { mut events, control }) = self else {
            return in_own_terminal(run, send_event, next_stop).await;
        };
        control.report_ready();
        let forward_events = async {
            while let Some(event) = events.recv().await {
                send_event(event).await;
            }
        };
        let report_stops = async {
            loop {
                next_stop().await;
                control.report_stop();
            }
        };
        tokio::select! {
            outcome = run => outcome.map_err(Into::into),
            ((), never) = async { tokio::join!(forward_events, report_stops) } => never,
        }
    }
}

/// Puts our terminal into raw mode while the program runs.
///
/// When the program stops, as by Ctrl+Z, this process stops too, which hands the terminal back to the user's shell.
async fn in_own_terminal<T: Ending, E: Into<Box<dyn Error>>>(
    run: impl Future<Output = Result<T, E>>,
    send_event: impl AsyncFn(TerminalEvent),
    next_stop: impl AsyncFn(),
) -> Result<T, Box<dyn Error>> {
    let mut resizes = signal(SignalKind::window_change())?;
    let mut continues = signal(SignalKind::from_raw(Signal::CONT.as_raw()))?;
    // Entering raw mode and leaving it both wait for the terminal's janitor process.
    let mut raw_mode = blocking(RawMode::enter).await?;
    let mut run = Box::pin(run);
    let mut was_suspended = false;
    let outcome = loop {
        let forward_events_until_stop = async {
            if was_suspended {
                send_event(TerminalEvent::Continued).await;
            }
            let mut stop = pin!(next_stop());
            loop {
                if let Some(size) = terminal::size() {
                    send_event(TerminalEvent::Resized(size)).await;
                }
                tokio::select! {
                    _ = resizes.recv() => {}
                    _ = continues.recv() => raw_mode.reapply()?,
                    () = &mut stop => return io::Result::Ok(()),
                }
            }
        };
        tokio::select! {
            outcome = &mut run => break outcome.map_err(Into::into),
            stopped = forward_events_until_stop => if let Err(error) = stopped {
                break Err(error.into());
            }
        }
        raw_mode = suspend(raw_mode).await?;
        was_suspended = true;
    };
    drop(run);
    raw_mode.needs_reset = outcome.as_ref().ok().is_none_or(T::was_killed);
    blocking(move || drop(raw_mode)).await;
    outcome
}

/// Restores the terminal, stops our process group as Ctrl+Z would, and enters raw mode again when it is continued.
async fn suspend(mut raw_mode: RawMode) -> io::Result<RawMode> {
    raw_mode.needs_reset = false;
    blocking(move || drop(raw_mode)).await;
    // Only the main thread is sure to stop before this call returns. If there is no shell to return to, the kernel ignores
    // the signal, and the program goes on at once.
    rustix::process::kill_current_process_group(Signal::TSTP)?;
    blocking(RawMode::enter).await
}
