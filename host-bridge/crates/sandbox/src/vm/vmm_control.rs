//! Owns the VMM's control socket. It carries the bridge's requests to the VMM, and the host's changes from the file
//! server to the agent: before each call, and at short intervals in between.
//!
//! One task does all of this, so that changes which have been taken from the file server are always delivered, and in
//! order.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use vmtool_base::sync::lock;
use vmtool_base::text;
use vmtool_protocol::client::Client;
use vmtool_protocol::frame;
use vmtool_protocol::guest::AgentClient;
use vmtool_share_fs::{Degraded, HostChange, ListAhead};
use vmtool_trace::OrTrace;
use vmtool_vmm::control::{HostChanges, VmmCommand, VmmRequest};

use super::refresh::{in_share, refresh_for, stale_batches};
use super::stop::{StopCause, StopHandle};

/// How often changes are delivered while something runs in the guest.
const INTERVAL: Duration = Duration::from_millis(100);
/// How often they are delivered while nothing runs, which only keeps them from piling up.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// The shortest time between two polls outside calls. A poll compares the files that inotify cannot watch, which is
/// slow.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// The time between polls is also at least this multiple of a poll's duration, so that they take at most a tenth of a
/// core.
const POLL_REST_FACTOR: u32 = 10;
/// The number of changes from which the agent first tries to do without a replay. For fewer, its check for watchers costs
/// more than that can save.
const MIN_CHANGES_TO_INVALIDATE: usize = 24;
/// The most changes in one replay. The agent serves nothing else while it works through a batch.
const BATCH_SIZE: usize = 256;
/// A guest that takes this long over one batch has hung.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(120);

/// Work for the [`ControlTask`].
enum ControlJob {
    /// Deliver the host's changes now. `poll` also looks for those that raise no inotify event.
    Refresh { poll: bool, reply: oneshot::Sender<BTreeSet<Degraded>> },
    /// Send a request to the VMM, and reply with the line that it answers.
    Ask { command: VmmCommand, reply: oneshot::Sender<Vec<u8>> },
}

/// The handle of the task that owns the control socket.
pub struct VmmControl {
    requests: mpsc::UnboundedSender<ControlJob>,
    replaced_root_part: Arc<Mutex<Option<String>>>,
}

impl VmmControl {
    /// Starts the task. If it fails, it stops the VM.
    pub fn start(control: UnixStream, agent: Arc<Client>, is_busy: watch::Receiver<bool>, stop: StopHandle) -> Self {
        let (requests, waiting) = mpsc::unbounded_channel();
        let replaced_root_part = Arc::<Mutex<_>>::default();
        let mut task = ControlTask {
            control: BufReader::new(control),
            agent,
            is_busy,
            replaced_root_part: replaced_root_part.clone(),
            stop: stop.clone(),
        };
        tokio::spawn(async move {
            if let Some(result) = stop.requested.run_until_cancelled(task.run(waiting)).await {
                // A parse error could quote a line of the VMM's, so only its kind is traced.
                result.map_err(|error| error.kind()).ok_or_trace("keep the guest up to date");
            }
            // A guest that can no longer be kept up to date must not go on.
            stop.request(StopCause::Failed);
        });
        Self { requests, replaced_root_part }
    }

    /// Returns a part of the guest's root that the host has replaced as a whole.
    pub fn replaced_root_part(&self) -> Option<String> {
        lock(&self.replaced_root_part).clone()
    }

    /// Brings the guest up to date, and returns why changes are found by polling, if they are. Returns `None` if the VM
    /// has stopped.
    pub async fn refresh(&self, poll: bool) -> Option<BTreeSet<Degraded>> {
        let (reply, degraded) = oneshot::channel();
        self.requests.send(ControlJob::Refresh { poll, reply }).ok()?;
        degraded.await.ok()
    }

    /// Sends a request to the VMM. `None` if the VM has stopped, or has not answered as it should.
    pub async fn ask<R: VmmRequest>(&self, request: R) -> Option<R::Reply> {
        let (reply, line) = oneshot::channel();
        self.requests.send(ControlJob::Ask { command: request.into(), reply }).ok()?;
        serde_json::from_slice(&line.await.ok()?).ok()
    }
}

/// The task that owns the VMM's control socket.
struct ControlTask {
    control: BufReader<UnixStream>,
    is_busy: watch::Receiver<bool>,
    agent: Arc<Client>,
    replaced_root_part: Arc<Mutex<Option<String>>>,
    stop: StopHandle,
}

impl ControlTask {
    async fn run(&mut self, mut requests: mpsc::UnboundedReceiver<ControlJob>) -> io::Result<()> {
        let mut next_tick = Instant::now();
        let mut next_poll = next_tick;
        loop {
            let is_idle = !*self.is_busy.borrow_and_update();
            let request = tokio::select! {
                biased;
                request = tokio::time::timeout_at(next_tick, requests.recv()) => request,
                Ok(()) = self.is_busy.changed(), if is_idle => {
                    next_tick = next_tick.min(Instant::now() + INTERVAL);
                    continue;
                }
            };
            match request {
                Ok(None) => return Ok(()),
                // A caller that has gone needs no reply.
                Ok(Some(ControlJob::Refresh { poll, reply })) => {
                    let report = self.take_changes(poll).await?;
                    reply.send(self.deliver(report).await?.degraded).ok();
                }
                Ok(Some(ControlJob::Ask { command, reply })) => {
                    self.send(&command).await?;
                    reply.send(self.receive().await?).ok();
                }
                // No request has come before the next tick.
                Err(_) => {
                    let start = Instant::now();
                    let poll = start >= next_poll;
                    let report = self.take_changes(poll).await?;
                    if poll {
                        next_poll = start + POLL_INTERVAL.max(start.elapsed() * POLL_REST_FACTOR);
                    }
                    self.deliver(report).await?;
                    next_tick = Instant::now() + if *self.is_busy.borrow() { INTERVAL } else { IDLE_INTERVAL };
                }
            }
        }
    }

    async fn send(&mut self, command: &VmmCommand) -> io::Result<()> {
        frame::write(&mut self.control, serde_json::to_string(command)?).await
    }

    async fn receive(&mut self) -> io::Result<Vec<u8>> {
        frame::read(&mut self.control).await.map_err(io::Error::other)
    }

    /// Takes all pending changes from the file server, whose reply may span several lines.
    async fn take_changes(&mut self, poll: bool) -> io::Result<HostChanges> {
        self.send(&VmmCommand::TakeChanges { poll }).await?;
        let mut changes = Vec::new();
        let mut root_changes = Vec::new();
        loop {
            let mut part: HostChanges = serde_json::from_slice(&self.receive().await?)?;
            changes.append(&mut part.changes);
            root_changes.append(&mut part.root_changes);
            if !part.is_partial {
                return Ok(HostChanges { changes, root_changes, ..part });
            }
        }
    }

    /// Has the agent replay the changes in `report`, and returns the rest of it. It stops the VM instead if a share has
    /// been replaced, or a folder of the guest's root has been made private.
    async fn deliver(&mut self, mut report: HostChanges) -> io::Result<HostChanges> {
        if let Some(folder) = &report.replaced_share {
            return Err(self.stop_vm(StopCause::ShareReplaced(text::one_line(folder))));
        }
        if let Some(folder) = &report.private_folder {
            return Err(self.stop_vm(StopCause::FolderMadePrivate(text::one_line(folder))));
        }
        *lock(&self.replaced_root_part) = report.replaced_root_part.as_deref().map(text::one_line);
        for batch in stale_batches(&std::mem::take(&mut report.root_changes)) {
            tokio::time::timeout(REFRESH_TIMEOUT, self.agent.refresh_root(batch)).await?.map_err(io::Error::other)?;
        }
        let changes = std::mem::take(&mut report.changes);
        if !changes.is_empty() {
            tracing::trace!(count = changes.len(), "delivering the host's changes");
        }
        if changes.len() < MIN_CHANGES_TO_INVALIDATE || !self.invalidate(&changes).await? {
            for batch in changes.chunks(BATCH_SIZE) {
                let refreshed = self.agent.refresh(batch.iter().map(refresh_for).collect());
                tokio::time::timeout(REFRESH_TIMEOUT, refreshed).await?.map_err(io::Error::other)?;
            }
        }
        if let Some(ListAhead { share, path, entries }) = report.list_ahead.take() {
            let started = self.agent.list_ahead(in_share(share, &path), entries);
            tokio::time::timeout(REFRESH_TIMEOUT, started).await?.map_err(io::Error::other)?;
        }
        Ok(report)
    }

    /// Has the agent update its caches without a replay. Returns `false` if a process in the guest needs the events.
    async fn invalidate(&self, changes: &[HostChange]) -> io::Result<bool> {
        for batch in stale_batches(changes) {
            if !tokio::time::timeout(REFRESH_TIMEOUT, self.agent.invalidate(batch)).await?.map_err(io::Error::other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Asks the VM to stop, and returns the error with which this task ends.
    fn stop_vm(&self, cause: StopCause) -> io::Error {
        self.stop.request(cause);
        io::ErrorKind::StaleNetworkFileHandle.into()
    }
}
