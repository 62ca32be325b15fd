//! What every call has in common: it is logged, gets a VM that is up to date, and ends with notes on what it met.

use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;
use vmtool_base::text;
use vmtool_protocol::guest::{Environment, ProcessContext, ResourceReport};
use vmtool_settings::Settings;
use vmtool_settings::policy::Blocked;
use vmtool_settings::workdir::Caller;
use vmtool_share_fs::journal::Owner;
use vmtool_store::audit::{AuditLog, CallOutcome, CallRecord};
use vmtool_trace::OrTrace;
use vmtool_vmm::control;

use super::denials::{DenialLog, DenialScope};
use super::docker::DockerHint;
use super::environment;
use super::error::SessionError;
use super::exposed::ExposedPaths;
use super::journal_tracker::{JournalTracker, JournalledCall};
use super::launcher::Launcher;
use super::stored_paths::StoredPaths;
use super::unsigned::SigningWatch;
use crate::lifecycle::{Lease, Lifecycle};
use crate::network::{CommandScope, Network};
use crate::note::{self, Note};
use crate::vm::Vm;

/// The exit code of a command that the policy blocks. It is a shell's code for a command that cannot be executed.
pub const BLOCKED_EXIT_CODE: u8 = 126;
/// The longest wait that a JavaScript timer can hold, and so Pi's own limit.
const MAX_TIMEOUT_SECONDS: f64 = 2_147_483.647;

/// What a call can do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// It runs a command, which can write and use the network.
    Execute,
}

/// The parts of a session that its calls share.
pub struct CallContext {
    pub session_id: String,
    pub settings: Arc<Settings>,
    pub lifecycle: Lifecycle<Launcher>,
    pub network: Arc<Network>,
    pub audit: Arc<AuditLog>,
    pub journal: JournalTracker,
    pub exposed: ExposedPaths,
    pub stored_paths: StoredPaths,
    pub denials: Mutex<DenialLog>,
    /// The notes that go with the next call's result.
    pub pending_notes: Arc<Mutex<Vec<Note>>>,
    pub docker_hint: DockerHint,
}

/// A call that has its VM.
pub struct ActiveCall<'c> {
    context: &'c CallContext,
    pub vm: Lease<Vm>,
    workdir: &'c str,
    notes: Vec<Note>,
    first_denial: u64,
    /// Set if the call can use the network.
    network: Option<CommandScope<'c>>,
    /// Set if the call can write.
    journalled: Option<JournalledCall<'c>>,
    /// Set if the call may make a commit that cannot be signed.
    signing: Option<SigningWatch>,
    /// Whether the call runs Docker's client in a VM that has no daemon.
    lacks_docker: bool,
}

impl CallContext {
    /// Logs the start of a call. The session's secrets, and those in `envs`, are redacted.
    pub fn log_call(&self, tool: &str, arguments: Value, envs: &[&Environment]) -> CallRecord<'_> {
        let redactor = self.settings.env().redactor(&self.settings.user().env, envs);
        let record = self.audit.begin_call(tool, arguments, redactor.with_values(self.network.secrets.values()));
        tracing::Span::current().record("number", record.number);
        tracing::debug!("the call has arrived");
        record
    }

    /// Returns the name by which `vmtool undo` and `vmtool diff` know a call.
    pub fn call_name(&self, record: &CallRecord<'_>) -> String {
        format!("{}:{}", self.session_id, record.number)
    }

    /// Returns a command's time limit in seconds. The errors are worded as Pi's own bash tool words them.
    pub fn timeout(&self, given: Option<f64>) -> Result<Option<f64>, SessionError> {
        match given {
            Some(seconds) if seconds.is_nan() || seconds <= 0.0 => {
                Err(SessionError::BadTimeout("Invalid timeout: must be a finite number of seconds"))
            }
            Some(seconds) if seconds > MAX_TIMEOUT_SECONDS => {
                Err(SessionError::BadTimeout("Invalid timeout: maximum is 2147483.647 seconds"))
            }
            _ => Ok(given.or(self.settings.timeout())),
        }
    }

    /// Waits for a VM, and prepares it for a call. Returns `None` if the call is cancelled first.
    ///
    /// `text` is the call's command or path. The exposed host files that it mentions are copied into the guest.
    pub async fn begin(
        &self,
        record: &CallRecord<'_>,
        caller: Caller,
        access: Access,
        text: &str,
        cancel: &CancellationToken,
    ) -> Result<Option<ActiveCall<'_>>, SessionError> {
        let acquire = async {
            // The call must be in the log before it runs, in case this process is killed.
            tokio::join!(self.lifecycle.acquire(), self.audit.flush()).0
        };
        let Some(vm) = cancel.run_until_cancelled(acquire).await.transpose()? else { return Ok(None) };
        tracing::debug!("the VM is up to date");
        let first_denial = lock(&self.denials).next_number();
        let mut notes = std::mem::take(&mut *lock(&self.pending_notes));
        notes.extend(self.exposed.copy_mentioned(&self.settings, &vm, text, cancel).await);
        let is_command = access == Access::Execute;
        let mut journalled = None;
        if access != Access::Read {
            let owner = Owner { call: self.call_name(record), label: record.label.clone() };
            journalled = Some(self.journal.begin(&vm, owner, is_command).await?);
        }
        let workdir = self.settings.workdir(caller);
        let mut signing = None;
        if is_command {
            self.stored_paths.before_command(&vm, workdir, text).await;
            signing = SigningWatch::begin(&self.settings, &self.network.ssh, &vm, text).await;
        }
        let lacks_docker = is_command && !self.settings.has_docker() && super::docker::runs_client(text);
        let network = if is_command { Some(self.network.begin_command()) } else { None };
        Ok(Some(ActiveCall {
            context: self,
            vm,
            workdir,
            notes,
            first_denial,
            network,
            journalled,
            signing,
            lacks_docker,
        }))
    }
}

/// Logs that the policy has kept a call from running, and returns the note that says so.
pub fn record_blocked(blocked: Blocked, record: &mut CallRecord<'_>) -> String {
    record.outcome = CallOutcome::Blocked;
    record.add_denial(blocked.rule, None, Some(&blocked.detail));
    Note::Blocked(blocked).to_string()
}

impl ActiveCall<'_> {
    /// Returns the folder, the environment and the user for the call's command. See [`environment::for_command`].
    pub fn process_context(
        &self,
        given: Option<&Environment>,
        explicit: Environment,
        cwd: Option<String>,
        user: Option<String>,
    ) -> ProcessContext {
        let CallContext { settings, network, .. } = self.context;
        let workdir =
            cwd.map_or(self.workdir.to_owned(), |cwd| Path::new(self.workdir).join(cwd).to_string_lossy().into());
        // The agent knows these for another account.
        let of_account: Vec<_> = ["HOME", "USER", "LOGNAME"]
            .into_iter()
            .filter(|name| user.is_some() && !explicit.contains_key(*name))
            .collect();
        let mut env = environment::for_command(settings, network, &self.vm, &workdir, given, explicit);
        env.retain(|name, _| !of_account.contains(&name.as_str()));
        ProcessContext { workdir, env, user }
    }

    pub fn add_note(&mut self, note: Note) {
        self.notes.push(note);
    }

    /// Ends the call, adds its denials to `record`, and returns its notes.
    pub async fn end(self, resources: ResourceReport, scope: DenialScope, record: &mut CallRecord<'_>) -> Vec<String> {
        let Self { context, vm, mut notes, first_denial, network, journalled, signing, lacks_docker, .. } = self;
        let has_failed = record.outcome == CallOutcome::Error;
        if resources.out_of_processes {
            notes.push(Note::OutOfProcesses);
        }
        if resources.out_of_memory {
            notes.push(Note::OutOfMemory(context.settings.vm_size(vm.machine == "qemu").memory));
        }
        if scope == DenialScope::Command {
            notes.extend(context.stored_paths.after_command(&vm).await);
            // The host's services add theirs while the command runs.
            notes.append(&mut lock(&context.pending_notes));
        }
        if let Some(signing) = signing {
            notes.extend(signing.end(&context.settings, &vm, has_failed).await);
        }
        if lacks_docker && has_failed {
            notes.extend(context.docker_hint.take());
        }
        let mut held = None;
        // A read that succeeded needs no round trip to the VMM.
        if journalled.is_some() || scope != DenialScope::None {
            // If this fails, the VM has gone, and its files are closed anyway.
            let new_denials = vm.ask_vmm(control::EndCall).await.ok_or_trace("fetch the call's denials");
            let mut log = lock(&context.denials);
            log.add(new_denials.unwrap_or_default());
            let denials = log.report(first_denial, scope);
            for denial in &denials {
                tracing::debug!(rule = ?denial.rule, "the guard has denied a request");
                let rule = text::variant_name(denial.rule);
                if denial.held {
                    record.add_held_change(&rule, &denial.path);
                } else {
                    record.add_denial(&rule, Some(&denial.path), denial.detail.as_deref());
                }
            }
            held = note::held_paths(&denials, context.settings.workspace());
            if scope != DenialScope::Search {
                notes.extend(note::for_denials(&denials, context.settings.workspace()));
            }
        }
        if let Some(journalled) = journalled {
            notes.extend(journalled.end(&vm, resources.has_jobs, held).await);
        }
        if let Some(network) = network {
            notes.extend(note::for_refusals(network.end()));
            // A client that decodes a placeholder fails before it sends anything, so its failure is the only sign.
            if has_failed {
                notes.extend(context.network.take_unmentioned_tokens().into_iter().map(Note::UndecodableToken));
            }
        }
        notes.iter().map(Note::to_string).collect()
    }
}
