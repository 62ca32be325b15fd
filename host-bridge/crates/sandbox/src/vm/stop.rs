//! The one way in which a booted VM ends: the guest kills its commands and flushes its kept disk, and then the VMM exits.
//!
//! A task of its own does this, so it finishes whatever becomes of the call that asked for it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use vmtool_base::shutdown;
use vmtool_protocol::client::Client;
use vmtool_protocol::guest::AgentClient;
use vmtool_store::kept::DirtyMarker;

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

/// All VMs of one session: the current one, and any that are still finishing their calls or stopping.
#[derive(Default)]
pub struct VmGroup {
    pub ending: CancellationToken,
    stops: TaskTracker,
}

impl VmGroup {
    /// Stops every VM, and returns when they have gone.
    pub async fn stop_all(&self) {
        self.ending.cancel();
        self.stops.close();
        self.stops.wait().await;
    }
}

/// The parts of a VM that its stop has to reach.
pub struct Running {
    pub agent: Arc<Client>,
    pub process: VmmProcess,
    pub egress: Egress,
    /// Set if the VM has a kept disk.
    pub dirty_marker: Option<DirtyMarker>,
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
    pub fn new(vm: Arc<Running>, group: &VmGroup) -> Self {
        let (requested, (announce, stopped)) = (group.ending.child_token(), watch::channel(None));
        let request = requested.clone().cancelled_owned();
        group.stops.spawn(async move {
            request.await;
            announce.send_replace(Some(vm.stop().await));
        });
        Self { requested, cause: Arc::default(), stopped }
    }

    /// Only the first request counts.
    pub fn request(&self, cause: StopCause) {
        if !self.requested.is_cancelled() {
            self.cause.get_or_init(|| cause);
            self.requested.cancel();
        }
    }

    /// `None` until a stop has been requested.
    pub fn cause(&self) -> Option<StopCause> {
        self.requested.is_cancelled().then(|| self.cause.get().cloned().unwrap_or(StopCause::Released))
    }

    pub async fn stopped(&self) -> Stopped {
        self.stopped.clone().wait_for(Option::is_some).await.ok().and_then(|done| done.clone()).unwrap_or_default()
    }
}

impl Running {
    async fn stop(&self) -> Stopped {
        self.dirty_marker.iter().for_each(DirtyMarker::announce_flush);
        let limit = if self.dirty_marker.is_some() { KEPT_FLUSH_LIMIT } else { FLUSH_LIMIT };
        let is_flushed = matches!(tokio::time::timeout(limit, self.agent.shut_down()).await, Ok(Ok(())));
        // The marker goes first, while the VMM still holds the disk and no other VM can have set one of its own.
        self.dirty_marker.iter().for_each(|marker| marker.end_flush(is_flushed));
        let (exit_report, ()) = tokio::join!(self.process.end(), self.egress.end());
        Stopped { is_flushed, exit_report }
    }
}
