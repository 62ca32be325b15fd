//! One running VM. Nothing that it answers is trusted, and it may not answer at all.

mod boot;
mod boot_error;
mod initrd;
pub mod machine;
mod prepare;
mod process;
mod refresh;
pub mod snapshot;
mod stop;
mod tool_streams;
mod view;
mod vmm_control;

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
use vmtool_protocol::error::{ErrorKind, kind_from_guest, kind_of};
use vmtool_protocol::guest::{AgentClient, Call, Environment};
use vmtool_protocol::host_service::SERVICE_PORTS;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::config::DiskName;
use vmtool_share_fs::Degraded;
use vmtool_store::fork::Fork;
use vmtool_store::kept;
use vmtool_trace::OrTrace;
use vmtool_vmm::control::VmmRequest;

pub use boot_error::BootError;
pub use stop::{StopCause, StopReport};
pub use view::ShareView;

use crate::network::ports::GuestDialer;
use crate::plan::{GitSigning, TrackedFiles};
use stop::{StopHandle, VmParts};
use tool_streams::ToolStreams;
use vmm_control::VmmControl;

/// How long the agent gets to end a call that is cancelled or out of time, before the whole VM is ended instead.
pub const GRACE_PERIOD: Duration = Duration::from_secs(20);
/// How much of an error message from the agent is passed on.
const MAX_REFUSAL_CHARS: usize = 1000;

/// Why a call into a running VM has no result.
#[derive(Debug, thiserror::Error)]
pub enum VmError {
    #[error("the VM stopped during this call {0}\nThe next call starts a new VM.")]
    Stopped(String),
    #[error(
        "the folder {0} was made private on the host, so the VM was stopped during this call. Repeat it: the next call starts a new VM."
    )]
    FolderMadePrivate(String),
    #[error(
        "the folder {0} was moved or replaced on the host, so the VM was stopped during this call. The next call starts a new VM on the folder that is there now."
    )]
    ShareReplaced(String),
    #[error("the session ended during this call")]
    SessionEnded,
    #[error("the VM did not end this call when told to, and was stopped. The next call starts a new VM.")]
    Unresponsive,
    #[error("the VM could not carry out the call: {1}")]
    Refused(ErrorKind, String),
    #[error("cannot open a stream to the VM")]
    Stream(#[from] io::Error),
}

impl VmError {
    /// Returns the kind that clients get with the JSON-RPC error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Stopped(_) | Self::FolderMadePrivate(_) | Self::ShareReplaced(_) | Self::Unresponsive => {
                ErrorKind::VmStopped
            }
            Self::SessionEnded => ErrorKind::SessionEnded,
            Self::Refused(kind, _) => *kind,
            Self::Stream(_) => ErrorKind::Other,
        }
    }
}

/// A file's size and modification time, which show whether it has changed since it was copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileStamp {
    pub size: u64,
    pub modified: SystemTime,
}

/// A VM that has booted. Dropping it stops the VM.
pub struct Vm {
    /// `kvm` or `qemu`.
    pub machine: &'static str,
    /// The JSON-RPC connection to its agent.
    pub agent: Arc<Client>,
    /// The streams on which its agent serves the file tools.
    pub tool_streams: ToolStreams,
    /// The path of the guest's shell.
    pub shell: String,
    /// The environment that its image defines, if it runs one.
    pub image_env: Option<Environment>,
    /// The kept disk that it has. It has none if another VM was using the one that the settings name.
    pub kept_disk: Option<DiskName>,
    /// The fork that it works in, which cannot be removed meanwhile.
    pub fork: Option<Fork>,
    /// The host paths that the guest sees in full, and at the same path.
    pub visible_in_place: Vec<PathBuf>,
    /// The variables that its commands get unless they are set already.
    pub default_env: Environment,
    /// What the user's git would sign in the workspace.
    pub git_signing: GitSigning,
    /// Whether `/workspace` is a symlink to the workspace's host path.
    pub is_workspace_a_symlink: bool,
    /// If the workspace is a subfolder of a checkout, the files of that checkout that this VM can see.
    pub tracked: Option<Arc<std::sync::Mutex<TrackedFiles>>>,
    /// The exposed files of which the guest has a copy, each with its stamp at the time.
    pub copied: Mutex<HashMap<PathBuf, FileStamp>>,
    /// Set by each call, and cleared once nothing runs in the guest, which is then woken less often.
    pub is_busy: watch::Sender<bool>,
    /// Pairs of a host folder and a guest path at which all or part of it is visible.
    path_mappings: Vec<(PathBuf, PathBuf)>,
    control: VmmControl,
    /// The socket on which the bridge offers the VMM a stream for each vsock port.
    stream_offers: OwnedFd,
    parts: Arc<VmParts>,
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
            let (stream, server) = self.offer_stream().await?;
            let agent = self.agent.clone();
            drop(self);
            agent.forward(guest_port, stream).await.map_err(io::Error::other)?;
            Ok(server)
        })
    }
}

/// Returns a fresh call id, with the current time.
pub fn new_call() -> Call {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    Call { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), now: SystemTime::now() }
}

impl Vm {
    /// Why the VM has stopped or is stopping. It is `None` while the VM is alive.
    pub fn stop_cause(&self) -> Option<StopCause> {
        let VmParts { process, agent, egress, .. } = &*self.parts;
        let has_failed = process.is_ending() || !agent.is_connected() || !egress.is_alive();
        self.stop_handle.cause().or(has_failed.then_some(StopCause::Failed))
    }

    /// Marks the kept disk, if the VM has one, as possibly holding unflushed writes. This must come before the first call.
    /// It does not come earlier, so that a boot which is cut short leaves no marker.
    pub async fn mark_kept_disk_dirty(&self, user: &User) -> Result<(), BootError> {
        let Some(name) = self.kept_disk.clone() else { return Ok(()) };
        // The lock moves to the other thread, so that a stop waits for the marker even if this call is cancelled.
        let mut marker = self.parts.dirty_marker.clone().lock_owned().await;
        if marker.is_some() || self.stop_handle.cause().is_some() {
            return Ok(());
        }
        let store = kept::KeptDiskStore::of(user);
        blocking(move || {
            *marker = Some(store.mark_dirty(&name)?);
            Ok(())
        })
        .await
    }

    /// Returns the guest paths at which a host file would be, if a share showed it or if `..` could climb out of a
    /// share.
    pub fn guest_paths_to(&self, file: &Path) -> Vec<String> {
        let route = |(host, guest): &(PathBuf, PathBuf)| {
            let (climbs, rest) = host
                .ancestors()
                .enumerate()
                .find_map(|(climbs, above)| Some((climbs, file.strip_prefix(above).ok()?)))?;
            Some(guest.join("../".repeat(climbs)).join(rest).to_string_lossy().into_owned())
        };
        self.path_mappings.iter().filter_map(route).collect()
    }

    /// Whether a guest path lies in the workspace or a mount.
    pub fn has_share_at(&self, path: &Path) -> bool {
        let mount_points =
            self.path_mappings.iter().map(|(_, guest)| &**guest).filter(|guest| guest.parent().is_some());
        mount_points.chain([WORKSPACE.as_ref()]).any(|guest| path.starts_with(guest))
    }

    /// Offers the agent a new stream. Returns the vsock port that it can connect to, once, and our end of the stream.
    pub async fn offer_stream(&self) -> io::Result<(u32, UnixStream)> {
        static NEXT_PORT: AtomicU32 = AtomicU32::new(SERVICE_PORTS.end);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        Ok((port, self.offer_stream_at(port).await?))
    }

    /// Lets the guest connect to the vsock port `port`, once, and returns our end of the stream.
    pub async fn offer_stream_at(&self, port: u32) -> io::Result<UnixStream> {
        loop {
            match vmtool_confine::stream_offers::offer_stream(&self.stream_offers, port) {
                // A burst of calls has filled the channel, which the VMM empties at once.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(Duration::from_millis(1)).await
                }
                offered => return into_tokio(offered?),
            }
        }
    }

    /// Brings the guest up to date with all of the host's changes, polling the files that inotify cannot watch.
    pub async fn refresh(&self) -> Result<(), VmError> {
        match self.control.refresh(true).await {
            Some(_) => Ok(()),
            None => Err(self.explain_stop().await),
        }
    }

    /// Delivers only the changes that are known already, and returns why others are found by polling, if they are.
    pub async fn refresh_without_polling(&self) -> Result<BTreeSet<Degraded>, VmError> {
        match self.control.refresh(false).await {
            Some(reasons) => Ok(reasons),
            None => Err(self.explain_stop().await),
        }
    }

    /// Sends a request to the VMM, and returns its reply.
    pub async fn ask_vmm<R: VmmRequest>(&self, request: R) -> Result<R::Reply, VmError> {
        match self.control.ask(request).await {
            Some(reply) => Ok(reply),
            None => Err(self.explain_stop().await),
        }
    }

    /// Waits for the answer to `request`, and passes a cancellation on to the agent.
    ///
    /// The guest enforces `timeout`, but is not trusted to. If it has not answered [`GRACE_PERIOD`] after the timeout or the
    /// cancellation, the VM is stopped.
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
            let cancel_in_guest = async {
                if is_cancelled {
                    self.agent.cancel(call.id).await.ok_or_trace("cancel the call in the guest");
                }
                std::future::pending::<()>().await;
            };
            // This always times out. An answer in time ends the `select!` below instead.
            tokio::time::timeout(GRACE_PERIOD, cancel_in_guest).await.ok();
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
                Err(ClientError::Call(refusal)) => {
                    let message = text::one_line(refusal.message()).chars().take(MAX_REFUSAL_CHARS).collect();
                    Err(VmError::Refused(kind_from_guest(kind_of(&serde_json::json!(refusal))), message))
                }
                Err(_) => Err(self.explain_stop().await),
            },
            () = overdue => Err(self.stop_as_unresponsive().await),
        }
    }

    /// Returns a toolchain's folder or file that the host has replaced as a whole, which only a new VM can show.
    pub fn replaced_toolchain(&self) -> Option<String> {
        self.control.replaced_root_part()
    }

    /// Whether the guest says that a call or a background job is running.
    pub async fn has_running_commands(&self) -> bool {
        let answer = tokio::time::timeout(GRACE_PERIOD, self.agent.heartbeat(SystemTime::now(), false)).await;
        matches!(answer, Ok(Ok(heartbeat)) if !heartbeat.is_idle)
    }

    /// Stops the VM if it is not stopping already, and returns the error for a call that this has interrupted.
    async fn explain_stop(&self) -> VmError {
        let StopReport { exit_report, .. } = self.stop(StopCause::Failed).await;
        match self.stop_handle.cause() {
            Some(StopCause::Released) => VmError::SessionEnded,
            Some(StopCause::FolderMadePrivate(path)) => VmError::FolderMadePrivate(path),
            Some(StopCause::ShareReplaced(path)) => VmError::ShareReplaced(path),
            Some(StopCause::Failed) | None => VmError::Stopped(exit_report),
        }
    }

    /// Stops a VM that has failed to end a call, and returns the error for that call.
    pub async fn stop_as_unresponsive(&self) -> VmError {
        self.stop(StopCause::Failed).await;
        VmError::Unresponsive
    }

    /// Stops the VM, and returns when it has gone. If it was stopping already, the earlier cause stands.
    pub async fn stop(&self, cause: StopCause) -> StopReport {
        self.stop_handle.request(cause);
        self.stop_handle.stopped().await
    }
}
