//! Carries the host's changes from the file server to the agent: before each call, and meanwhile at short intervals.
//!
//! One task does it all, so that changes once taken are always delivered, and in order.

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
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::client::Client;
use vmtool_protocol::frame;
use vmtool_protocol::guest::{Action, AgentClient, Refresh};
use vmtool_share_fs::{Change, ChangeKind, Degraded, FileKind, ListAhead};
use vmtool_trace::OrTrace;
use vmtool_vmm::control::{Command, HostChanges, Request};

use super::stop::{StopCause, StopHandle};

const INTERVAL: Duration = Duration::from_millis(100);
/// While nothing runs in the guest, changes are taken only so that none pile up.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// Comparing files costs time, so between calls it happens less often, and takes at most a tenth of a core.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const POLL_REST_FACTOR: u32 = 10;
/// The agent serves nothing else while it works through a batch.
const BATCH: usize = 256;
/// A guest that takes this long over one batch has hung.
const PATIENCE: Duration = Duration::from_secs(120);

enum Job {
    Refresh { poll: bool, reply: oneshot::Sender<BTreeSet<Degraded>> },
    Ask { command: Command, reply: oneshot::Sender<Vec<u8>> },
}

pub struct Coherence {
    requests: mpsc::UnboundedSender<Job>,
    changed_tool: Arc<Mutex<Option<String>>>,
}

impl Coherence {
    pub fn start(control: UnixStream, agent: Arc<Client>, is_busy: watch::Receiver<bool>, stop: StopHandle) -> Self {
        let (requests, waiting) = mpsc::unbounded_channel();
        let changed_tool = Arc::<Mutex<_>>::default();
        let mut task = ControlTask {
            control: BufReader::new(control),
            agent,
            is_busy,
            changed_tool: changed_tool.clone(),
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
        Self { requests, changed_tool }
    }

    /// A path under the guest's root that has changed on the host, if any has.
    pub fn changed_tool(&self) -> Option<String> {
        self.changed_tool.lock().ok()?.clone()
    }

    /// Brings the guest up to date, and returns why changes are found the slow way. `None` if the VM has stopped.
    pub async fn refresh(&self, poll: bool) -> Option<BTreeSet<Degraded>> {
        let (reply, degraded) = oneshot::channel();
        self.requests.send(Job::Refresh { poll, reply }).ok()?;
        degraded.await.ok()
    }

    /// Sends a request to the VMM. `None` if the VM has stopped, or has not answered as it should.
    pub async fn ask<R: Request>(&self, request: R) -> Option<R::Reply> {
        let (reply, line) = oneshot::channel();
        self.requests.send(Job::Ask { command: request.into(), reply }).ok()?;
        serde_json::from_slice(&line.await.ok()?).ok()
    }
}

/// The task that owns the VMM's control socket.
struct ControlTask {
    control: BufReader<UnixStream>,
    is_busy: watch::Receiver<bool>,
    agent: Arc<Client>,
    changed_tool: Arc<Mutex<Option<String>>>,
    stop: StopHandle,
}

impl ControlTask {
    async fn run(&mut self, mut requests: mpsc::UnboundedReceiver<Job>) -> io::Result<()> {
        let (mut next_tick, mut next_poll) = (Instant::now(), Instant::now());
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
                Ok(Some(Job::Refresh { poll, reply })) => {
                    let report = self.take_changes(poll).await?;
                    reply.send(self.deliver(report).await?.degraded).ok();
                }
                Ok(Some(Job::Ask { command, reply })) => {
                    self.send(&command).await?;
                    reply.send(self.receive().await?).ok();
                }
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

    async fn send(&mut self, command: &Command) -> io::Result<()> {
        frame::write(&mut self.control, serde_json::to_string(command)?).await
    }

    async fn receive(&mut self) -> io::Result<Vec<u8>> {
        frame::read(&mut self.control).await.map_err(io::Error::other)
    }

    async fn take_changes(&mut self, poll: bool) -> io::Result<HostChanges> {
        self.send(&Command::TakeChanges { poll }).await?;
        let mut changes = Vec::new();
        loop {
            let mut part: HostChanges = serde_json::from_slice(&self.receive().await?)?;
            changes.append(&mut part.changes);
            if !part.is_partial {
                return Ok(HostChanges { changes, ..part });
            }
        }
    }

    async fn deliver(&mut self, mut report: HostChanges) -> io::Result<HostChanges> {
        if let Some(folder) = &report.replaced_share {
            return Err(self.stop_vm(StopCause::ShareReplaced(text::one_line(folder))));
        }
        if let Some(outdated) = &report.outdated_root {
            *lock(&self.changed_tool) = Some(text::one_line(&outdated.path));
            // A running command would go on with some old files and some new. A mere addition can wait for the next call.
            if !outdated.is_addition {
                return Err(self.stop_vm(StopCause::ToolChanged(text::one_line(&outdated.path))));
            }
        }
        if !report.changes.is_empty() {
            tracing::trace!(count = report.changes.len(), "delivering the host's changes");
        }
        for batch in std::mem::take(&mut report.changes).chunks(BATCH) {
            let refreshed = self.agent.refresh(batch.iter().map(refresh_for).collect());
            tokio::time::timeout(PATIENCE, refreshed).await?.map_err(io::Error::other)?;
        }
        if let Some(ListAhead { share, path, entries }) = report.list_ahead.take() {
            let started = self.agent.list_ahead(in_share(share, &path), entries);
            tokio::time::timeout(PATIENCE, started).await?.map_err(io::Error::other)?;
        }
        Ok(report)
    }

    /// Returns the error with which this task ends.
    fn stop_vm(&self, cause: StopCause) -> io::Error {
        self.stop.request(cause);
        io::ErrorKind::StaleNetworkFileHandle.into()
    }
}

fn in_share(share: usize, path: &[u8]) -> Bytes {
    Bytes([format!("{share}/").as_bytes(), path].concat())
}

fn refresh_for(change: &Change) -> Refresh {
    let action = match change.kind {
        ChangeKind::Removed(FileKind::Folder) => Action::RemoveFolder,
        ChangeKind::Removed(_) => Action::RemoveFile,
        ChangeKind::Created(FileKind::File) => Action::CreateFile,
        ChangeKind::Created(FileKind::Folder) => Action::CreateFolder,
        ChangeKind::Created(FileKind::Symlink) => Action::CreateSymlink,
        ChangeKind::Created(FileKind::Other) => Action::CreateOther,
        ChangeKind::Stale => Action::DropCaches,
        ChangeKind::Written => Action::AnnounceWrite,
        ChangeKind::Attributes => Action::AnnounceAttributes,
    };
    Refresh { path: in_share(change.share, &change.path), action }
}
