//! One running VM. Everything that it answers is hostile, and it may not answer at all.

mod boot;
mod coherence;
mod initrd;
pub mod machine;
mod process;
mod stop;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use jsonrpsee::core::ClientError;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_protocol::client::Client;
use vmtool_protocol::error::ErrorKind;
use vmtool_protocol::guest::{AgentClient, Call, Environment};
use vmtool_protocol::setup::{CONTROL_PORT, WORKSPACE};
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::config::DiskName;
use vmtool_share_fs::Degraded;
use vmtool_store::kept;
use vmtool_trace::OrTrace;
use vmtool_vmm::control::Request;

pub use boot::BootError;
pub use stop::{StopCause, Stopped};

use crate::network::ports::GuestDialer;
use crate::plan::Tracked;
use coherence::Coherence;
use stop::{Running, StopHandle};

/// How long the agent gets to end a call that is cancelled or out of time, before the whole VM is ended instead.
pub const GRACE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum VmError {
    #[error("the VM stopped during this call {0}\nThe next call starts a new VM.")]
    Stopped(String),
    #[error(
        "a toolchain changed on the host ({0}), so the VM was stopped during this call. Repeat it: the next call starts a new VM."
    )]
    ToolChanged(String),
    #[error(
        "the folder {0} was moved or replaced on the host, so the VM was stopped during this call. The next call starts a new VM on the folder that is there now."
    )]
    ShareReplaced(String),
    #[error("the session ended during this call")]
    SessionEnded,
    #[error("the VM did not end this call when told to, and was stopped. The next call starts a new VM.")]
    Unresponsive,
    #[error("the VM could not carry out the call: {0}")]
    Refused(String),
    #[error("cannot open a stream to the VM")]
    Stream(#[from] io::Error),
}

impl VmError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Stopped(_) | Self::ToolChanged(_) | Self::ShareReplaced(_) | Self::Unresponsive => {
                ErrorKind::VmStopped
            }
            Self::SessionEnded => ErrorKind::SessionEnded,
            Self::Refused(_) | Self::Stream(_) => ErrorKind::Other,
        }
    }
}

/// A VM that has booted. Dropping it stops the VM.
pub struct Vm {
    /// `kvm` or `qemu`.
    pub machine: &'static str,
    pub agent: Arc<Client>,
    pub shell: String,
    pub image_env: Option<Environment>,
    /// The kept disk that it has. It has none if another VM was using the one that the settings name.
    pub kept_disk: Option<DiskName>,
    pub visible_in_place: Vec<PathBuf>,
    pub tracked: Option<Arc<std::sync::Mutex<Tracked>>>,
    /// The host files of which the guest has a copy, with their size and time then.
    pub copied: Mutex<HashMap<PathBuf, (u64, SystemTime)>>,
    /// Set by each call, and cleared once nothing runs in the guest, which is then woken less often.
    pub is_busy: watch::Sender<bool>,
    /// Host folders, each with a guest path.
    places: Vec<(PathBuf, PathBuf)>,
    coherence: Coherence,
    offers: OwnedFd,
    running: Arc<Running>,
    pub(crate) stop_handle: StopHandle,
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.stop_handle.request(StopCause::Released);
    }
}

impl GuestDialer for Vm {
    fn dial(self: Arc<Self>, guest_port: u16) -> Pin<Box<dyn Future<Output = io::Result<UnixStream>> + Send>> {
        Box::pin(async move {
            let ((stream, server), agent) = (self.offer_stream().await?, self.agent.clone());
            drop(self);
            agent.forward(guest_port, stream).await.map_err(io::Error::other)?;
            Ok(server)
        })
    }
}

pub fn new_call() -> Call {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    Call { id: LAST_ID.fetch_add(1, Ordering::Relaxed), now: SystemTime::now() }
}

impl Vm {
    /// Why the VM has stopped or is stopping. It is `None` while the VM is alive.
    pub fn stop_cause(&self) -> Option<StopCause> {
        let Running { process, agent, egress, .. } = &*self.running;
        let has_failed = process.is_ending() || !agent.is_connected() || !egress.is_alive();
        self.stop_handle.cause().or(has_failed.then_some(StopCause::Failed))
    }

    /// Marks the kept disk, if the VM has one, as possibly holding unflushed writes. This must come before the first call.
    /// It does not come earlier, so that a boot which is cut short leaves no marker.
    pub async fn mark_kept_disk_dirty(&self, user: &User) -> Result<(), BootError> {
        let Some(name) = self.kept_disk.clone() else { return Ok(()) };
        // The lock moves to the other thread, so that a stop waits for the marker even if this call is cancelled.
        let mut marker = self.running.dirty_marker.clone().lock_owned().await;
        if marker.is_some() || self.stop_handle.cause().is_some() {
            return Ok(());
        }
        let store = kept::Store::of(user);
        blocking(move || {
            *marker = Some(store.mark_dirty(&name)?);
            Ok(())
        })
        .await
    }

    /// The guest paths at which a host file would be, if a share showed it or could be climbed out of.
    pub fn routes_to(&self, file: &Path) -> Vec<String> {
        let route = |(host, guest): &(PathBuf, PathBuf)| {
            let (climbs, rest) = host
                .ancestors()
                .enumerate()
                .find_map(|(climbs, above)| Some((climbs, file.strip_prefix(above).ok()?)))?;
            Some(guest.join("../".repeat(climbs)).join(rest).to_string_lossy().into_owned())
        };
        self.places.iter().filter_map(route).collect()
    }

    /// Whether a guest path lies in the workspace or a mount.
    pub fn has_share_at(&self, path: &Path) -> bool {
        let places = self.places.iter().map(|(_, guest)| &**guest).filter(|guest| guest.parent().is_some());
        places.chain([WORKSPACE.as_ref()]).any(|guest| path.starts_with(guest))
    }

    /// A stream that the agent can connect to, and its port.
    pub async fn offer_stream(&self) -> io::Result<(u32, UnixStream)> {
        static NEXT_PORT: AtomicU32 = AtomicU32::new(CONTROL_PORT + 1);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        loop {
            match vmtool_confine::passing::offer_stream(&self.offers, port) {
                // A burst of calls has filled the channel, which the VMM empties at once.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(Duration::from_millis(1)).await
                }
                offered => return Ok((port, into_tokio(offered?)?)),
            }
        }
    }

    /// Brings the guest up to date with the host's files, and returns why changes are found the slow way, if they are.
    pub async fn refresh(&self, poll: bool) -> Result<BTreeSet<Degraded>, VmError> {
        match self.coherence.refresh(poll).await {
            Some(reasons) => Ok(reasons),
            None => Err(self.explain_stop().await),
        }
    }

    /// Sends a request to the VMM, and returns its reply.
    pub async fn ask_vmm<R: Request>(&self, request: R) -> Result<R::Reply, VmError> {
        match self.coherence.ask(request).await {
            Some(reply) => Ok(reply),
            None => Err(self.explain_stop().await),
        }
    }

    /// Waits for the answer to `request`, passing a cancellation on. The guest enforces `timeout`, but is not
    /// trusted to.
    pub async fn supervise<T>(
        &self,
        call: Call,
        timeout: Option<f64>,
        cancel: &CancellationToken,
        request: impl Future<Output = Result<T, ClientError>>,
    ) -> Result<T, VmError> {
        self.is_busy.send_replace(true);
        tracing::debug!(id = call.id, "sending the call to the guest");
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::MAX);
        let overdue = async {
            let is_cancelled = tokio::time::timeout(limit, cancel.cancelled()).await.is_ok();
            let tell_agent = async {
                if is_cancelled {
                    self.agent.cancel(call.id).await.ok_or_trace("cancel the call in the guest");
                }
                std::future::pending::<()>().await;
            };
            tokio::time::timeout(GRACE, tell_agent).await.ok();
        };
        tokio::select! {
            biased;
            // The guest kills its commands as it stops, which must not pass for their own result.
            () = self.stop_handle.requested.cancelled() => Err(self.explain_stop().await),
            // The request must be on its way before its cancellation is.
            answer = request => match answer {
                Ok(answer) => {
                    tracing::debug!(id = call.id, "the guest has answered");
                    Ok(answer)
                }
                Err(ClientError::Call(refusal)) => Err(VmError::Refused(text::one_line(refusal.message()).chars().take(1000).collect())),
                Err(_) => Err(self.explain_stop().await),
            },
            () = overdue => Err(self.give_up().await),
        }
    }

    pub fn changed_tool(&self) -> Option<String> {
        self.coherence.changed_tool()
    }

    async fn explain_stop(&self) -> VmError {
        let Stopped { exit_report, .. } = self.stop(StopCause::Failed).await;
        match self.stop_handle.cause() {
            Some(StopCause::Released) => VmError::SessionEnded,
            Some(StopCause::ToolChanged(path)) => VmError::ToolChanged(path),
            Some(StopCause::ShareReplaced(path)) => VmError::ShareReplaced(path),
            Some(StopCause::Failed) | None => VmError::Stopped(exit_report),
        }
    }

    pub async fn give_up(&self) -> VmError {
        self.stop(StopCause::Failed).await;
        VmError::Unresponsive
    }

    /// Returns when the VM has gone. If it was stopping already, the earlier cause stands.
    pub async fn stop(&self, cause: StopCause) -> Stopped {
        self.stop_handle.request(cause);
        self.stop_handle.stopped().await
    }
}
