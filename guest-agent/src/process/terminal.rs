//! A command's pseudo-terminal, and the job control that goes with it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{TerminalEvent, WindowSize};

use super::exit_status::exit_code;
use super::lock;
use crate::account::Account;
use crate::sys;

pub struct Terminal {
    outer_end: OwnedFd,
    ended: CancellationToken,
    stops: Notify,
    /// The session's leader, while it is stopped.
    stopped: Mutex<Option<Pid>>,
}

impl Terminal {
    /// Also returns the command's end.
    pub fn open(size: WindowSize, account: &Account, ended: CancellationToken) -> io::Result<(Self, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let outer_end = pty::openpt(flags)?;
        pty::unlockpt(&outer_end)?;
        let inner_end = pty::ioctl_tiocgptpeer(&outer_end, flags)?;
        rustix::fs::fchown(&inner_end, Some(account.uid), Some(account.gid))?;
        let mut modes = termios::tcgetattr(&inner_end)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&inner_end, OptionalActions::Now, &modes)?;
        let terminal = Self { outer_end, ended, stops: Notify::new(), stopped: Mutex::default() };
        terminal.take(TerminalEvent::Resized(size));
        Ok((terminal, inner_end))
    }

    pub fn outer_end(&self) -> io::Result<OwnedFd> {
        self.outer_end.try_clone()
    }

    pub fn take(&self, event: TerminalEvent) {
        match event {
            TerminalEvent::Resized(WindowSize { rows, columns, width_in_pixels, height_in_pixels }) => {
                let size =
                    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: width_in_pixels, ws_ypixel: height_in_pixels };
                termios::tcsetwinsize(&self.outer_end, size).ok();
            }
            TerminalEvent::Continued => {
                lock(&self.stopped).take().map(|leader| process::kill_process(leader, Signal::CONT));
            }
        }
    }

    pub(super) fn note_stop(&self, leader: Pid) {
        *lock(&self.stopped) = Some(leader);
        self.stops.notify_one();
    }

    /// False if the command ends first.
    pub async fn next_stop(&self) -> bool {
        self.ended.run_until_cancelled(self.stops.notified()).await.is_some()
    }
}

/// For a session's leader between fork and exec, whose input is the terminal. It returns in a child, the foreground job.
///
/// The kernel does not let Ctrl+Z stop a group that has no parent in its session. So the leader stays, as a shell would.
pub(super) fn become_job() -> io::Result<()> {
    let terminal = rustix::stdio::stdin();
    process::ioctl_tiocsctty(terminal)?;
    if let Some(job) = sys::fork()? {
        sys::live_apart(|| mirror(job).into());
    }
    process::setpgid(None, None)?;
    sys::take_foreground(terminal)
}

/// Stops and continues with `job`, and returns its exit code.
fn mirror(job: Pid) -> u8 {
    loop {
        match process::waitpid(Some(job), WaitOptions::UNTRACED) {
            Ok(Some((_, status))) if status.stopped() => {
                process::kill_process(process::getpid(), Signal::STOP).ok();
                // A shell has moved to a group of its own making.
                process::kill_process_group(process::getpgid(Some(job)).unwrap_or(job), Signal::CONT).ok();
            }
            Ok(Some((_, status))) => return exit_code(status),
            Ok(None) | Err(Errno::INTR) => {}
            Err(_) => return u8::MAX,
        }
    }
}
