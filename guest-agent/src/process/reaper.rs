//! Reaps every process of the guest, as PID 1 must, and tells whoever waits for one.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::lock;

#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<HashMap<u32, oneshot::Sender<u8>>>>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut children = signal(SignalKind::child())?;
        let reaper = Self::default();
        let waiters = reaper.0.clone();
        tokio::spawn(async move {
            while children.recv().await.is_some() {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    if let Some(waiter) = lock(&waiters).remove(&pid.as_raw_pid().unsigned_abs()) {
                        waiter.send(code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)).ok();
                    }
                }
            }
        });
        Ok(reaper)
    }

    /// The exit code of a child. It must be called before the next `await`, which is when reaping can happen.
    pub fn exit_of(&self, pid: u32) -> oneshot::Receiver<u8> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.0).insert(pid, sender);
        receiver
    }
}
