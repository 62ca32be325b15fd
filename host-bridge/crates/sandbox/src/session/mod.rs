//! A session: one workspace, and a VM that is started when it is needed and replaced when it dies or is out of date.
//!
//! If no VM can be had, a call fails. Nothing is ever run on the host instead.

mod call;
mod command;
mod denials;
pub(crate) mod destination;
mod docker;
mod environment;
mod error;
pub mod exposed;
mod files;
mod heartbeat;
pub mod held_changes;
mod host_services;
mod journal_tracker;
mod journal_worker;
mod launcher;
mod signals;
mod stored_paths;
mod streams;
mod terminal;
mod tools;
mod unsigned;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tokio::io::AsyncRead;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, field};
use vmtool_base::prompts::{Notify, Prompts};
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::{shutdown, text};
use vmtool_protocol::guest::ToolRequest;
use vmtool_protocol::session::Info;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_protocol::tool::{ToolCall, ToolResult};
use vmtool_settings::workdir::Caller;
use vmtool_settings::{Settings, pi_on_host};
use vmtool_share_fs::{SecretAccess, SecretState, SecretStatus};
use vmtool_store::audit::AuditLog;
use vmtool_store::audit::record::Event;
use vmtool_store::journal::JournalStore;
use vmtool_trace::OrTrace;
use vmtool_vmm::control;

pub use command::{CommandOutcome, CommandRequest, CommandStdio, RunAs};
pub use error::SessionError;
pub use files::{FileCall, FileOutcome};
pub use signals::SignalChannel;
pub use streams::OutputSink;
pub use terminal::TerminalChannel;

use crate::lifecycle::{AcquireError, Lifecycle};
use crate::network::{Network, NetworkError};
use crate::note::{Loss, Note};
use crate::probes::Finding;
use crate::vm::{Vm, machine, new_call};
use call::CallContext;
use exposed::ExposedPaths;
use journal_tracker::JournalTracker;
use journal_worker::JournalWorker;
use launcher::Launcher;
use stored_paths::StoredPaths;
use tools::ToolRunner;

/// What the front ends use. It only puts the parts together, and passes each request on to one of them.
pub struct Session {
    context: CallContext,
    tools: ToolRunner,
    notify: Notify,
}

/// Returns a random id for a session.
pub fn new_id() -> String {
    let mut random = [0; 4];
    // It only has to differ from the user's other live sessions, for which the process id would do.
    if rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).is_err() {
        random = std::process::id().to_be_bytes();
    }
    format!("{:08x}", u32::from_be_bytes(random))
}

impl Session {
    /// Reads the session's secrets and publishes its ports. No VM is started until a call needs one.
    pub async fn new(settings: Settings, notify: Notify) -> Result<Self, NetworkError> {
        blocking(move || Self::assemble(Arc::new(settings), notify)).await
    }

    fn assemble(settings: Arc<Settings>, notify: Notify) -> Result<Self, NetworkError> {
        let session_id = new_id();
        tracing::info!(id = session_id, workspace = %settings.workspace().display(), "a session begins");
        let audit = Arc::new(AuditLog::new(
            settings.user(),
            &session_id,
            settings.workspace(),
            settings.fork(),
            notify.clone(),
        ));
        let prompts = Arc::<Prompts>::default();
        let network = Arc::new(Network::new(settings.clone(), audit.clone(), prompts.clone(), notify.clone())?);
        network.secrets.notices().for_each(|notice| notify(&notice));
        let store = vmtool_store::fork::journal_for(&settings);
        let worker = JournalWorker::start(store, settings.undo().limits(), prompts, notify.clone());
        let pending_notes = Arc::<Mutex<_>>::default();
        let state_folder = settings.user().state();
        let launcher = Launcher {
            settings: settings.clone(),
            network: network.clone(),
            audit: audit.clone(),
            notify: notify.clone(),
            pending_notes: pending_notes.clone(),
            opened_secrets: Mutex::default(),
            findings: Mutex::default(),
            awaited_toolchain: Mutex::default(),
        };
        let context = CallContext {
            session_id,
            stored_paths: StoredPaths::new(settings.clone()),
            settings,
            lifecycle: Lifecycle::new(launcher),
            network,
            audit,
            journal: JournalTracker::new(worker, state_folder),
            exposed: ExposedPaths::default(),
            denials: Mutex::default(),
            pending_notes,
            docker_hint: Default::default(),
        };
        Ok(Self { context, tools: ToolRunner::default(), notify })
    }

    pub fn id(&self) -> &str {
        &self.context.session_id
    }

    pub fn settings(&self) -> &Settings {
        &self.context.settings
    }

    pub fn network(&self) -> &Network {
        &self.context.network
    }

    pub fn exposed(&self) -> &ExposedPaths {
        &self.context.exposed
    }

    /// The undo journal of the session's fork, or else of the workspace.
    pub fn journal(&self) -> JournalStore {
        vmtool_store::fork::journal_for(self.settings())
    }

    /// Adds a note to the result of the next call.
    pub fn add_note(&self, note: Note) {
        lock(&self.context.pending_notes).push(note);
    }

    /// Waits until a VM is up and sees all that the host has changed so far.
    pub async fn ready(&self) -> Result<(), SessionError> {
        self.context.lifecycle.acquire().await?;
        Ok(())
    }

    /// Calls one of the seven tools. A tool that runs and fails is a result, not an error.
    pub async fn call_tool(
        &self,
        caller: Caller,
        tool: ToolCall,
        cancel: &CancellationToken,
    ) -> Result<ToolResult, SessionError> {
        self.logged(tool.name(), self.tools.call(&self.context, caller, tool, cancel)).await
    }

    /// Runs a command with its input and output on streams.
    pub async fn run(
        &self,
        caller: Caller,
        command: CommandRequest,
        stdio: CommandStdio<impl OutputSink>,
        cancel: &CancellationToken,
    ) -> Result<CommandOutcome, SessionError> {
        self.logged("exec", command::run(&self.context, caller, command, stdio, cancel)).await
    }

    /// Carries out an operation on a file or a folder, which may read `input` or write to `output`.
    pub async fn access_file(
        &self,
        call: FileCall,
        input: impl AsyncRead + Unpin,
        output: impl OutputSink,
        cancel: &CancellationToken,
    ) -> Result<FileOutcome, SessionError> {
        self.logged(call.operation.method(), files::run(&self.context, call, input, output, cancel)).await
    }

    /// Tells the user something.
    pub fn notify(&self, message: &str) {
        (self.notify)(message);
    }

    /// Runs a call in a trace span of its own, and returns when its result is in the audit log.
    async fn logged<T>(&self, tool: &str, call: impl Future<Output = T>) -> T {
        let result = call.instrument(tracing::debug_span!("call", tool, number = field::Empty)).await;
        self.flush_audit_log().await;
        result
    }

    /// Lets the guest change guarded paths. Each approval ends with the first call that changes its path.
    pub async fn approve(&self, paths: Vec<String>) -> Result<(), SessionError> {
        let workspace = self.settings().workspace();
        let paths: Vec<_> = paths.into_iter().map(|path| to_host_path(path, workspace)).collect::<Result<_, _>>()?;
        let vm = self.context.lifecycle.acquire().await?;
        for path in paths {
            vm.ask_vmm(control::Approve(path.clone())).await?;
            lock(&self.context.denials).mark_approved(&path);
            self.context.audit.write(Event::Approval { path: path.to_string_lossy().into_owned() });
        }
        self.flush_audit_log().await;
        Ok(())
    }

    /// Returns what the guest gets of the file that `path` leads to.
    pub async fn inspect_secret(&self, path: String) -> Result<SecretStatus, SessionError> {
        let path = to_host_path(path, self.settings().workspace())?;
        Ok(self.context.lifecycle.acquire().await?.ask_vmm(control::InspectSecret(path)).await?)
    }

    /// Opens a secret to the guest for the rest of the session, and returns what the guest then gets of it.
    ///
    /// `path` must be as [`Self::inspect_secret`] has returned it, so that no symlink leads to a file that the user did
    /// not mean.
    pub async fn open_secret(&self, path: String, access: SecretAccess) -> Result<SecretStatus, SessionError> {
        let vm = self.context.lifecycle.acquire().await?;
        let inspect = || vm.ask_vmm(control::InspectSecret(path.clone().into()));
        let before = inspect().await?;
        let can_open = match access {
            SecretAccess::Masked => before.can_mask || before.state == SecretState::Masked,
            SecretAccess::Real => {
                matches!(before.state, SecretState::Hidden | SecretState::Masked | SecretState::Committed)
            }
        };
        if !can_open || before.path != path {
            return Err(SessionError::CannotOpenSecret(path));
        }
        let secret = control::OpenSecret(path.clone().into(), access);
        vm.ask_vmm(secret.clone()).await?;
        lock(&self.context.lifecycle.driver().opened_secrets).push(secret);
        self.context.audit.write(Event::SecretOpened { path: path.clone(), access: text::variant_name(access) });
        self.flush_audit_log().await;
        vm.refresh().await?;
        Ok(inspect().await?)
    }

    /// Starts a VM if there is none, and returns what the probes found in it, including any leak.
    pub async fn findings(&self) -> Result<Vec<Finding>, SessionError> {
        match self.context.lifecycle.acquire().await {
            Ok(_) | Err(AcquireError::Leak(_)) => Ok(lock(&self.context.lifecycle.driver().findings).clone()),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns how many FUSE requests of each kind the workspace's server has had.
    pub async fn request_counts(&self) -> Result<BTreeMap<String, u64>, SessionError> {
        Ok(self.context.lifecycle.acquire().await?.ask_vmm(control::CountRequests).await?)
    }

    /// Makes an empty round trip to the guest, which is the least that a file tool can cost. It is not logged, and does not
    /// bring a running VM up to date.
    pub async fn ping(&self, cancel: &CancellationToken) -> Result<(), SessionError> {
        let ping = async |vm: &Vm| tools::ask_file_tools(vm, new_call(), ToolRequest::Ping, cancel).await;
        match self.context.lifecycle.current() {
            Some(vm) => ping(&vm).await?,
            None => ping(&*self.context.lifecycle.acquire().await?).await?,
        };
        Ok(())
    }

    /// Counts the exits of the VM's processors to the VMM, by their reason. The qemu machine has none.
    pub async fn exit_counts(&self) -> Result<BTreeMap<String, u64>, SessionError> {
        Ok(self.context.lifecycle.acquire().await?.ask_vmm(control::CountExits).await?)
    }

    /// Describes the session as it is, without waiting for a VM or starting one.
    pub async fn info(&self) -> Info {
        let vm = self.context.lifecycle.current();
        let mut degraded = Vec::new();
        if let Some(vm) = &vm
            && let Ok(reasons) = vm.refresh_without_polling().await
        {
            degraded.extend(reasons.iter().map(text::variant_name));
        }
        let settings = self.context.settings.clone();
        let running_machine = vm.as_ref().map(|vm| vm.machine);
        let (machine, warnings) = blocking(move || {
            let next_machine = || machine::choose(&settings, &|_| ()).as_ref().map_or("none", machine::name);
            let warnings = match settings.forwarded() {
                Some(forwarded) => forwarded.warnings.clone(),
                None => pi_on_host::warnings_for_client(settings.user(), Some(settings.workspace())),
            };
            (running_machine.unwrap_or_else(next_machine), warnings)
        })
        .await;
        let settings = self.context.settings.clone();
        let held = blocking(move || held_changes::count(&settings).ok_or_trace("count the held changes")).await;
        Info {
            id: self.id().to_owned(),
            pid: std::process::id(),
            machine: machine.to_owned(),
            host_workspace: self.settings().workspace().to_string_lossy().into_owned(),
            guest_workspace: self.settings().workdir(Caller::Session).to_owned(),
            shell: vm.map(|vm| vm.shell.clone()),
            degraded,
            allowed_hosts: self.network().allowed_hosts(),
            mapped_hosts: self.settings().network().map_hosts.iter().map(ToString::to_string).collect(),
            published: self.network().ports.published(),
            refused: lock(&self.context.denials).approvable(),
            warnings,
            fork: self.settings().fork().map(ToString::to_string),
            held: held.unwrap_or(0),
            pod: self.settings().user().pod_name().map(str::to_owned),
        }
    }

    /// Runs `work` and then ends the session. A request to shut down ends it at once, and is returned as an error.
    pub async fn end_after<T, E: Into<Box<dyn Error>>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Box<dyn Error>> {
        let _deferral = shutdown::defer_signals()?;
        let mut work = Box::pin(work);
        let result = shutdown::unless_requested(&mut work).await;
        self.end().await;
        // If it were dropped before the VM has gone, a command would take that for the end of its input, and carry on.
        drop(work);
        self.flush_audit_log().await;
        result?.map_err(Into::into)
    }

    /// Stops the session's VMs, whatever its calls are doing.
    pub async fn end(&self) {
        if self.context.lifecycle.end().await == Some(Loss::KeptDiskNotFlushed)
            && let Some(name) = self.settings().keep()
        {
            (self.notify)(&format!(
                "the disk {name} could not be flushed, so the files that were last written to it may be missing or incomplete; check that the host's disk has room"
            ));
        }
        self.context.journal.finish().await;
        self.flush_audit_log().await;
        tracing::info!(id = self.id(), "the session has ended");
    }

    /// Waits until the audit log holds all events so far. Dropping a running call adds one.
    pub async fn flush_audit_log(&self) {
        self.context.audit.flush().await;
    }
}

/// Returns the host path for a path that the user wants to approve. They may have pasted the guest's spelling of it.
fn to_host_path(given: String, workspace: &Path) -> Result<PathBuf, SessionError> {
    let path = Path::new(&given);
    if given.is_empty() || path.iter().any(|part| part == "..") {
        return Err(SessionError::BadApproval(given));
    }
    let relative = path.strip_prefix(workspace).or_else(|_| path.strip_prefix(WORKSPACE));
    Ok(workspace.join(relative.unwrap_or(path)).components().collect())
}
