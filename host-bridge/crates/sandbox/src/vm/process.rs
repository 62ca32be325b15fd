//! The VMM process, and the last lines that it and the guest's console have printed.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Child;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use vmtool_base::helper;
use vmtool_trace::OrTrace;

use crate::helper_output::OutputTail;

/// How long the VMM gets to end QEMU and itself once its socket has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The handle of the VMM process. Dropping it ends the process.
pub struct VmmProcess {
    stop: CancellationToken,
    /// Set when the process has gone, to its exit status and its last lines.
    exit_report: watch::Receiver<Option<String>>,
}

impl VmmProcess {
    /// Starts the process, and also returns its control socket.
    pub fn start() -> io::Result<(Self, UnixStream)> {
        let (control, childs_end) = UnixStream::pair()?;
        let mut command = helper::self_command(helper::VMM_ROLE);
        command.stdin(OwnedFd::from(childs_end)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = tokio::process::Command::from(command).spawn()?;
        let (console, stderr) = child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;

        let stop = CancellationToken::new();
        let (report_sender, exit_report) = watch::channel(None);
        let exit = wait_or_stop(child, control.try_clone()?, stop.clone());
        tokio::spawn(async move {
            let tail = OutputTail::default();
            let (status, (), ()) = tokio::join!(exit, tail.read("guest", console), tail.read("vmm", stderr));
            tracing::debug!(status, "the VMM has exited");
            let lines: String = tail.lines().iter().map(|line| format!("\n  | {line}")).collect();
            let console = if lines.is_empty() { "" } else { ". Its console ended with:" };
            report_sender.send_replace(Some(format!("({status}){console}{lines}")));
        });
        Ok((Self { stop, exit_report }, control))
    }

    /// Whether the process has exited, or has been told to.
    pub fn is_ending(&self) -> bool {
        self.stop.is_cancelled() || self.exit_report.borrow().is_some()
    }

    /// Ends the process, and returns its exit status and its last lines.
    pub async fn end(&self) -> String {
        self.stop.cancel();
        let mut exit_report = self.exit_report.clone();
        exit_report.wait_for(Option::is_some).await.ok().and_then(|report| report.clone()).unwrap_or_default()
    }
}

impl Drop for VmmProcess {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

/// Returns the exit status of the VMM. On `stop` it closes the control socket, and kills a VMM that does not exit then.
async fn wait_or_stop(mut child: Child, control: UnixStream, stop: CancellationToken) -> String {
    if stop.run_until_cancelled(child.wait()).await.is_none() {
        control.shutdown(std::net::Shutdown::Both).ok_or_trace("close the VMM's control socket");
        if tokio::time::timeout(EXIT_TIMEOUT, child.wait()).await.is_err() {
            child.start_kill().ok_or_trace("kill the VMM");
        }
    }
    child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
}
