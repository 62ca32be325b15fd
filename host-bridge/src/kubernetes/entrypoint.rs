//! A pod's main process, which ends the pod when no client has been connected for a while.
//!
//! Every link holds a shared lock on one file, and touches it so that even a short link is noticed.

use std::fs::{File, TryLockError};
use std::io;
use std::time::{Duration, Instant, SystemTime};

use rustix::process::WaitOptions;
use tokio::signal::unix::{SignalKind, signal};
use vmtool_base::stored;
use vmtool_base::user::User;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The idle timeout once the pod has been told to stop. It is the client's chance to download, within the grace period.
const LAST_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

fn open_lock_file(user: &User) -> io::Result<File> {
    stored::make_private_folder(&user.state())?;
    File::options().create(true).append(true).open(user.state().join("clients"))
}

/// Keeps this pod alive until the result is dropped.
pub fn announce_client(user: &User) -> io::Result<File> {
    let file = open_lock_file(user)?;
    file.lock_shared()?;
    file.set_modified(SystemTime::now())?;
    Ok(file)
}

/// Returns when there has been no link for `idle_timeout`. A pod that `is_pooled` waits for its first one for ever.
pub async fn run(user: &User, mut idle_timeout: Duration, is_pooled: bool) -> io::Result<()> {
    let mut termination = signal(SignalKind::terminate())?;
    let file = open_lock_file(user)?;
    let mut last_touch = file.metadata()?.modified()?;
    let mut last_use = (!is_pooled).then(Instant::now);
    while last_use.is_none_or(|time| time.elapsed() < idle_timeout) {
        if tokio::time::timeout(POLL_INTERVAL, termination.recv()).await.is_ok() {
            idle_timeout = idle_timeout.min(LAST_IDLE_TIMEOUT);
            last_use = Some(Instant::now());
        }
        // As process 1, this inherits the helper processes of links that have ended.
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        let is_in_use = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        file.unlock()?;
        let touch = file.metadata()?.modified()?;
        if std::mem::replace(&mut last_touch, touch) != touch || is_in_use {
            last_use = Some(Instant::now());
        }
    }
    Ok(())
}
