//! The one way in which a booted VM ends: the guest kills its commands and flushes its kept disk, and then the VMM exits.
//!
//! A task of its own does this, so it finishes whatever becomes of the call that asked for it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;
use vmtool_base::shutdown;
use vmtool_base::task::blocking;
use vmtool_protocol::client::Client;
use vmtool_protocol::guest::AgentClient;
use vmtool_store::kept::DirtyMarker;
use vmtool_trace::{OrTrace, Stopwatch};

use super::process::VmmProcess;
use crate::network::EgressProcess;

/// How long the guest gets to flush a kept disk. The rest of the deadline is for the processes to exit.
const KEPT_FLUSH_TIMEOUT: Duration = shutdown::DEADLINE.saturating_sub(Duration::from_secs(10));
/// How long it gets without a kept disk, when it only has to write back the files that its processes had mapped.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a VM was told to stop.
#[derive(Debug, Clone)]
pub enum StopCause {
    /// The session has ended, or has no more use for this VM.
    Released,
    /// The VM has crashed, or no longer answers as it should.
    Failed,
    /// The host has made this folder of the guest's root private.
    FolderMadePrivate(String),
    /// This shared folder has been moved, deleted or replaced on the host.
    ShareReplaced(String),
}

/// The parts of a VM that its stop has to reach.
pub struct VmParts {
    pub agent: Arc<Client>,
    pub process: VmmProcess,
    pub egress: EgressProcess,
    /// Set once the VM's kept disk has been marked. It is locked while the marker is made, and during the stop.
    pub dirty_marker: Arc<Mutex<Option<DirtyMarker>>>,
}

/// How a VM's stop went.
#[derive(Clone, Default)]
pub struct StopReport {
    /// Whether the guest confirmed that it had written everything out.
    pub is_flushed: bool,
    /// How the VMM ended, and the last lines of its console.
    pub exit_report: String,
}

/// Asks one VM to stop, and waits for that.
#[derive(Clone)]
pub struct StopHandle {
    /// Cancelled when a stop is requested.
    pub requested: CancellationToken,
    cause: Arc<OnceLock<StopCause>>,
    stopped: watch::Receiver<Option<StopReport>>,
}

impl StopHandle {
    /// Starts the task that waits for a request, and then stops `vm`.
    pub fn new(vm: Arc<VmParts>) -> Self {
        let requested = CancellationToken::new();
        let (announce, stopped) = watch::channel(None);
        let request = requested.clone().cancelled_owned();
        tokio::spawn(async move {
            request.await;
            announce.send_replace(Some(vm.stop().await));
        });
        Self { requested, cause: Arc::default(), stopped }
    }

    /// Starts the stop, which goes on in the background. Only the first request's cause counts.
    pub fn request(&self, cause: StopCause) {
        if !self.requested.is_cancelled() {
            tracing::debug!(?cause, "stopping the VM");
            self.cause.get_or_init(|| cause);
            self.requested.cancel();
        }
    }

    /// Returns the cause of the stop, or `None` if none has been requested.
    pub fn cause(&self) -> Option<StopCause> {
        self.cause.get().cloned()
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.borrow().is_some()
    }

    /// Waits until the VM has gone.
    pub async fn stopped(&self) -> StopReport {
        self.stopped.clone().wait_for(Option::is_some).await.ok().and_then(|done| done.clone()).unwrap_or_default()
    }
}

impl VmParts {
    async fn stop(&self) -> StopReport {
        let mut stopwatch = Stopwatch::start("stop");
        let mut marker_slot = self.dirty_marker.lock().await;
        let is_flushed = match marker_slot.take().map(Arc::new) {
            Some(marker) => {
                let announced = marker.clone();
                blocking(move || announced.begin_flush()).await;
                let is_flushed = self.flush(KEPT_FLUSH_TIMEOUT).await;
                // The marker goes first, while the VMM still holds the disk and no other VM can have set one of its own.
                blocking(move || marker.end_flush(is_flushed)).await;
                is_flushed
            }
            None => self.flush(FLUSH_TIMEOUT).await,
        };
        stopwatch.lap("end the guest's processes and flush");
        let (exit_report, ()) = tokio::join!(self.process.end(), self.egress.end());
        stopwatch.lap("end the VMM and the egress process");
        StopReport { is_flushed, exit_report }
    }

    /// Tells the guest to end its processes and write everything out, and returns whether it confirmed that in time.
    async fn flush(&self, limit: Duration) -> bool {
        let answer =
            tokio::time::timeout(limit, self.agent.shut_down()).await.ok_or_trace("wait for the guest to flush");
        answer.and_then(|answer| answer.ok_or_trace("flush the guest")).is_some()
    }
}
