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
use vmtool_trace::OrTrace;

use super::exit_status::exit_code;
use crate::account::Account;
use crate::mutex::lock;
use crate::sys;

/// The agent's side of a pseudo-terminal.
pub struct Terminal {
    master: OwnedFd,
    command_ended: CancellationToken,
    /// Notified each time the command stops.
    stopped: Notify,
    /// The session leader, while it is stopped.
    stopped_leader: Mutex<Option<Pid>>,
}

impl Terminal {
    /// Opens a pseudo-terminal, and returns it with its slave, which `account` owns.
    pub fn open(size: WindowSize, account: &Account, command_ended: CancellationToken) -> io::Result<(Self, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        rustix::fs::fchown(&slave, Some(account.uid), Some(account.gid))?;
        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let terminal = Self { master, command_ended, stopped: Notify::new(), stopped_leader: Mutex::default() };
        terminal.handle_event(TerminalEvent::Resized(size));
        Ok((terminal, slave))
    }

    pub fn clone_master(&self) -> io::Result<OwnedFd> {
        self.master.try_clone()
    }

    /// Resizes the terminal, or continues its stopped command.
    pub fn handle_event(&self, event: TerminalEvent) {
        match event {
            TerminalEvent::Resized(WindowSize { rows, columns, width_in_pixels, height_in_pixels }) => {
                let size =
                    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: width_in_pixels, ws_ypixel: height_in_pixels };
                termios::tcsetwinsize(&self.master, size).ok_or_trace("resize the terminal");
            }
            TerminalEvent::Continued => {
                if let Some(leader) = lock(&self.stopped_leader).take() {
                    process::kill_process(leader, Signal::CONT).ok_or_trace("continue the stopped command");
                }
            }
        }
    }

    /// Records that the session leader has stopped, which means that the command has.
    pub(super) fn notify_stopped(&self, leader: Pid) {
        *lock(&self.stopped_leader) = Some(leader);
        self.stopped.notify_one();
    }

    /// Waits until the command stops or ends, and returns whether it stopped.
    pub async fn wait_until_stopped(&self) -> bool {
        self.command_ended.run_until_cancelled(self.stopped.notified()).await.is_some()
    }
}

/// Makes stdin the controlling terminal, and forks the foreground job. On success, only that child returns.
///
/// The caller must be a session leader between fork and exec, so nothing here may allocate, lock or trace. Ctrl+Z
/// cannot stop an orphaned process group, which is one with no parent in its session. The leader therefore stays as the
/// job's parent, as a shell would.
pub(super) fn fork_foreground_job() -> io::Result<()> {
    let terminal = rustix::stdio::stdin();
    process::ioctl_tiocsctty(terminal)?;
    if let Some(job) = sys::fork()? {
        sys::close_fds_run_and_exit(|| supervise_job(job).into());
    }
    process::setpgid(None, None)?;
    sys::take_foreground(terminal)
}

/// Stops this process whenever `job` stops, continues `job` when this process is continued, and returns its exit code.
///
/// This runs in a forked child with no descriptors, so it has no way to report or trace an error.
fn supervise_job(job: Pid) -> u8 {
    loop {
        match process::waitpid(Some(job), WaitOptions::UNTRACED) {
            Ok(Some((_, status))) if status.stopped() => {
                process::kill_process(process::getpid(), Signal::STOP).ok();
                // The group is looked up, because a job that is a shell may have moved to another one.
                let job_group = process::getpgid(Some(job)).unwrap_or(job);
                process::kill_process_group(job_group, Signal::CONT).ok();
            }
            Ok(Some((_, status))) => return exit_code(status),
            Ok(None) | Err(Errno::INTR) => {}
            Err(_) => return u8::MAX,
        }
    }
}
