//! The VMM process, and the tail of what it and the guest's console have printed.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use vmtool_base::{helper, text};

const CONSOLE_TAIL_BYTES: usize = 8192;
const CONSOLE_TAIL_LINES: usize = 25;
/// How long the VMM gets to end QEMU and itself once its socket has closed.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// Dropping it ends the process.
pub struct VmmProcess {
    stop: CancellationToken,
    /// Set when the process has gone: how, and its last words.
    epitaph: watch::Receiver<Option<String>>,
}

impl VmmProcess {
    /// Returns the control socket too.
    pub fn start() -> io::Result<(Self, UnixStream)> {
        let (control, far_end) = UnixStream::pair()?;
        let (console, console_far_end) = io::pipe()?;
        let mut command = helper::ourselves(helper::VMM_ROLE);
        command.stdin(OwnedFd::from(far_end)).stdout(console_far_end.try_clone()?).stderr(console_far_end);
        let mut child = tokio::process::Command::from(command).spawn()?;
        let console = pipe::Receiver::from_owned_fd(console.into())?;

        let stop = CancellationToken::new();
        let (announce, epitaph) = watch::channel(None);
        let (stopped, socket) = (stop.clone(), control.try_clone()?);
        let end = async move {
            if stopped.run_until_cancelled(child.wait()).await.is_none() {
                socket.shutdown(std::net::Shutdown::Both).ok();
                if tokio::time::timeout(EXIT_GRACE, child.wait()).await.is_err() {
                    child.start_kill().ok();
                }
            }
            child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
        };
        tokio::spawn(async move {
            let (status, tail) = tokio::join!(end, tail_of(console));
            announce.send(Some(if tail.is_empty() {
                format!("({status})")
            } else {
                format!("({status}). Its console ended with:\n{tail}")
            }))
        });
        Ok((Self { stop, epitaph }, control))
    }

    pub fn is_ending(&self) -> bool {
        self.stop.is_cancelled() || self.epitaph.borrow().is_some()
    }

    /// Returns how it ended, and its last words.
    pub async fn end(&self) -> String {
        self.stop.cancel();
        self.epitaph
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|epitaph| epitaph.clone())
            .unwrap_or_default()
    }
}

impl Drop for VmmProcess {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

async fn tail_of(mut console: pipe::Receiver) -> String {
    let (mut tail, mut chunk) = (VecDeque::new(), vec![0; 4096]);
    while let Ok(count @ 1..) = console.read(&mut chunk).await {
        tail.extend(&chunk[..count]);
        tail.drain(..tail.len().saturating_sub(CONSOLE_TAIL_BYTES));
    }
    let printed = text::printable(&String::from_utf8_lossy(tail.make_contiguous()));
    let lines: Vec<_> =
        printed.lines().filter(|line| !line.trim().is_empty()).map(|line| format!("  | {line}")).collect();
    lines[lines.len().saturating_sub(CONSOLE_TAIL_LINES)..].join("\n")
}
