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
use crate::network::Egress;

/// How long the guest gets to flush a kept disk. The rest of the deadline is for the processes to exit.
const KEPT_FLUSH_LIMIT: Duration = shutdown::DEADLINE.saturating_sub(Duration::from_secs(10));
/// Without a kept disk, it only has to write back the files that its processes had mapped.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub enum StopCause {
    /// The session has ended, or has no more use for this VM.
    Released,
    /// The VM has crashed, or no longer answers as it should.
    Failed,
    /// This file of the guest's root has changed on the host.
    ToolChanged(String),
    /// This shared folder has been moved, deleted or replaced on the host.
    ShareReplaced(String),
}

/// The parts of a VM that its stop has to reach.
pub struct Running {
    pub agent: Arc<Client>,
    pub process: VmmProcess,
    pub egress: Egress,
    /// Set once the VM's kept disk has been marked. It is locked while the marker is made, and during the stop.
    pub dirty_marker: Arc<Mutex<Option<DirtyMarker>>>,
}

#[derive(Clone, Default)]
pub struct Stopped {
    /// Whether the guest confirmed that it had written everything out.
    pub is_flushed: bool,
    /// How the VMM ended, and the last lines of its console.
    pub exit_report: String,
}

/// Asks one VM to stop, and waits for that.
#[derive(Clone)]
pub struct StopHandle {
    pub requested: CancellationToken,
    cause: Arc<OnceLock<StopCause>>,
    stopped: watch::Receiver<Option<Stopped>>,
}

impl StopHandle {
    pub fn new(vm: Arc<Running>) -> Self {
        let requested = CancellationToken::new();
        let (announce, stopped) = watch::channel(None);
        let request = requested.clone().cancelled_owned();
        tokio::spawn(async move {
            request.await;
            announce.send_replace(Some(vm.stop().await));
        });
        Self { requested, cause: Arc::default(), stopped }
    }

    /// Only the first request counts.
    pub fn request(&self, cause: StopCause) {
        if !self.requested.is_cancelled() {
            tracing::debug!(?cause, "stopping the VM");
            self.cause.get_or_init(|| cause);
            self.requested.cancel();
        }
    }

    /// `None` until a stop has been requested.
    pub fn cause(&self) -> Option<StopCause> {
        self.cause.get().cloned()
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.borrow().is_some()
    }

    pub async fn stopped(&self) -> Stopped {
        self.stopped.clone().wait_for(Option::is_some).await.ok().and_then(|done| done.clone()).unwrap_or_default()
    }
}

impl Running {
    async fn stop(&self) -> Stopped {
        let mut stopwatch = Stopwatch::start("stop");
        let mut marker_slot = self.dirty_marker.lock().await;
        let is_flushed = match marker_slot.take().map(Arc::new) {
            Some(marker) => {
                let announced = marker.clone();
                blocking(move || announced.announce_flush()).await;
                let is_flushed = self.flush(KEPT_FLUSH_LIMIT).await;
                // The marker goes first, while the VMM still holds the disk and no other VM can have set one of its own.
                blocking(move || marker.end_flush(is_flushed)).await;
                is_flushed
            }
            None => self.flush(FLUSH_LIMIT).await,
        };
        stopwatch.lap("end the guest's processes and flush");
        let (exit_report, ()) = tokio::join!(self.process.end(), self.egress.end());
        stopwatch.lap("end the VMM and the egress process");
        Stopped { is_flushed, exit_report }
    }

    /// Tells the guest to end its processes and write everything out, and returns whether it confirmed that in time.
    async fn flush(&self, limit: Duration) -> bool {
        let answer =
            tokio::time::timeout(limit, self.agent.shut_down()).await.ok_or_trace("wait for the guest to flush");
        answer.and_then(|answer| answer.ok_or_trace("flush the guest")).is_some()
    }
}
