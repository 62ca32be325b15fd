//! Reaps every child and orphan in the guest, as PID 1 must, and delivers the exit codes of commands.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::exit_status::exit_code;
use super::terminal::Terminal;
use crate::mutex::lock;

/// A handle to the task that reaps processes.
#[derive(Clone, Default)]
pub struct Reaper {
    /// The running commands, by process id.
    waiters: Arc<Mutex<HashMap<u32, Waiter>>>,
}

/// Who is notified when a command exits or stops.
struct Waiter {
    exit: oneshot::Sender<u8>,
    terminal: Option<Arc<Terminal>>,
}

impl Reaper {
    /// Starts a task that reaps on each `SIGCHLD`.
    pub fn start() -> io::Result<Self> {
        let mut sigchld = signal(SignalKind::child())?;
        let reaper = Self::default();
        let task_reaper = reaper.clone();
        tokio::spawn(async move {
            while sigchld.recv().await.is_some() {
                task_reaper.reap_all();
            }
        });
        Ok(reaper)
    }

    /// Returns a receiver for the exit code of the child `pid`. Its `terminal` is notified whenever it stops.
    ///
    /// Call this after spawning and before the next `await`, at which the child could be reaped.
    pub fn register(&self, pid: u32, terminal: Option<Arc<Terminal>>) -> oneshot::Receiver<u8> {
        let (exit, receiver) = oneshot::channel();
        lock(&self.waiters).insert(pid, Waiter { exit, terminal });
        receiver
    }

    /// Handles every child that has exited or stopped, without blocking.
    fn reap_all(&self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let raw_pid = pid.as_raw_pid().unsigned_abs();
            let mut waiters = lock(&self.waiters);
            if status.stopped() {
                if let Some(Waiter { terminal: Some(terminal), .. }) = waiters.get(&raw_pid) {
                    terminal.notify_stopped(pid);
                }
            } else if let Some(waiter) = waiters.remove(&raw_pid) {
                // The receiver is gone if the call has been dropped.
                waiter.exit.send(exit_code(status)).ok();
            }
        }
    }
}
