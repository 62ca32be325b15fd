//! Reaps every process of the guest, as PID 1 must, and tells whoever waits for one.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::exit_status::exit_code;
use super::{Terminal, lock};

#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<HashMap<u32, Waiter>>>);

struct Waiter {
    exit: oneshot::Sender<u8>,
    terminal: Option<Arc<Terminal>>,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut children = signal(SignalKind::child())?;
        let reaper = Self::default();
        let waiters = reaper.0.clone();
        tokio::spawn(async move {
            while children.recv().await.is_some() {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                    let (number, mut waiters) = (pid.as_raw_pid().unsigned_abs(), lock(&waiters));
                    if status.stopped() {
                        waiters
                            .get(&number)
                            .and_then(|waiter| waiter.terminal.as_ref())
                            .inspect(|its| its.note_stop(pid));
                    } else if let Some(waiter) = waiters.remove(&number) {
                        waiter.exit.send(exit_code(status)).ok();
                    }
                }
            }
        });
        Ok(reaper)
    }

    /// The exit code of a child. It must be called before the next `await`, which is when reaping can happen.
    pub fn exit_of(&self, pid: u32, terminal: Option<Arc<Terminal>>) -> oneshot::Receiver<u8> {
        let (exit, receiver) = oneshot::channel();
        lock(&self.0).insert(pid, Waiter { exit, terminal });
        receiver
    }
}
