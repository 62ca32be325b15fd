//! A session: one workspace, and a VM that is started when needed and replaced when it dies or is out of date.
//!
//! When no VM can be had, a call fails. Nothing is ever run on the host instead.

mod approval;
mod chores;
mod command;
pub mod exposed;
mod info;
mod journalling;
mod lease;
mod pulse;
pub mod refusals;
mod terminal_link;
mod tools;

use std::sync::{Arc, MutexGuard};

use tokio::sync::Mutex;
use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_vmm::control::Command as FileServer;

pub use command::{Command, Outcome, Sink, Stdio};
pub use terminal_link::TerminalLink;

use crate::audit::record::Event;
use crate::audit::{AuditLog, Entry};
use crate::env::Redactor;
use crate::journal::Store;
use crate::network::{Network, NetworkError};
use crate::plan::guest_dirs::{self, GuestDirError};
use crate::policy::Blocked;
use crate::probes::{self, Finding, ProbeError};
use crate::prompts::{Notify, Prompts};
use crate::settings::Settings;
use crate::sync::lock;
use crate::vm::{BootError, Vm, VmError};
use chores::Chores;
use exposed::Exposed;
use journalling::Journalling;
use refusals::{Audience, Refusals};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const WHAT_A_RESTART_LOSES: &str = "Background jobs and files outside the workspace are gone; the workspace is intact.";
const WHAT_A_KEPT_RESTART_LOSES: &str =
    "Background jobs and /tmp are gone; the workspace and the kept disk are intact.";

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Boot(#[from] BootError),
    #[error(transparent)]
    Vm(#[from] VmError),
    #[error(transparent)]
    Probe(#[from] ProbeError),
    #[error(transparent)]
    Network(#[from] NetworkError),
    #[error(transparent)]
    GuestDir(#[from] GuestDirError),
    #[error(
        "the sandbox leaks: the VM could {0}. It was destroyed, and this session runs nothing more. See 'vmtool status --check', and report this as a bug"
    )]
    Leak(String),
    #[error("cannot approve {0:?}; name a file or folder in a share, without `..`")]
    BadApproval(String),
    #[error("{0}")]
    BadTimeout(&'static str),
}

pub struct Session {
    pub id: String,
    pub settings: Arc<Settings>,
    notify: Notify,
    state: Mutex<State>,
    /// Held by write and edit. It is fair, so they take effect in the order in which they were called.
    mutation_turn: Mutex<()>,
    pub exposed: Exposed,
    pub network: Arc<Network>,
    pub prompts: Arc<Prompts>,
    pub journalling: Journalling,
    chores: Chores,
    audit: Arc<AuditLog>,
    refusals: std::sync::Mutex<Refusals>,
}

#[derive(Default)]
struct State {
    vm: Option<Arc<Vm>>,
    /// For the model, with the next result.
    notes: Vec<String>,
    /// What the probes found in the last VM.
    findings: Vec<Finding>,
    /// Why the VM is to be replaced once its calls have ended.
    outdated: Option<String>,
}

impl State {
    fn leaks(&self) -> Vec<String> {
        self.findings.iter().filter(|finding| finding.leaked).map(|finding| finding.attempt.to_owned()).collect()
    }

    fn check_for_leaks(&self) -> Result<(), SessionError> {
        Some(self.leaks())
            .filter(|leaks| !leaks.is_empty())
            .map_or(Ok(()), |leaks| Err(SessionError::Leak(leaks.join(", and "))))
    }
}

pub fn new_id() -> String {
    let mut random = [0; 4];
    // Only has to differ from the user's other live sessions, for which the process id would do.
    if rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).is_err() {
        random = std::process::id().to_be_bytes();
    }
    format!("{:08x}", u32::from_be_bytes(random))
}

impl Session {
    pub fn new(settings: Settings, notify: Notify) -> Result<Self, NetworkError> {
        let id = new_id();
        let settings = Arc::new(settings);
        let audit = Arc::new(AuditLog::new(
            &settings.user,
            &id,
            settings.workspace.to_string_lossy().into_owned(),
            notify.clone(),
        ));
        let prompts = Arc::<Prompts>::default();
        let store = Store::of(&settings.user, &settings.workspace);
        Ok(Self {
            chores: Chores::start(store, settings.undo.limits(), prompts.clone(), notify.clone()),
            network: Arc::new(Network::new(settings.clone(), audit.clone(), prompts.clone(), notify.clone())?),
            prompts,
            journalling: Journalling::default(),
            audit,
            refusals: Default::default(),
            id,
            settings,
            notify,
            state: Mutex::default(),
            mutation_turn: Mutex::default(),
            exposed: Exposed::default(),
        })
    }

    /// Returns when a VM is up and sees all that the host has changed so far.
    pub async fn ready(&self) -> Result<Arc<Vm>, SessionError> {
        self.ready_in(&mut *self.state.lock().await).await
    }

    async fn ready_in(&self, state: &mut State) -> Result<Arc<Vm>, SessionError> {
        state.check_for_leaks()?;
        guest_dirs::make_mount_points(&self.settings)?;
        if let Some(vm) = state.vm.clone() {
            let Some(reason) = self.reason_to_replace(&vm).await.or(state.outdated.take()) else { return Ok(vm) };
            // Only one VM can have the disk.
            if vm.is_kept {
                let has_calls = Arc::strong_count(&vm) > 2;
                if has_calls && vm.is_alive() && vm.ask_file_server(FileServer::CountRequests).await.is_ok() {
                    state.outdated = Some(reason);
                    return Ok(vm);
                }
                vm.shut_down().await;
            }
            let loss = if vm.is_kept { WHAT_A_KEPT_RESTART_LOSES } else { WHAT_A_RESTART_LOSES };
            let message = format!("{reason}, so a new VM was started. {loss}");
            (self.notify)(&message);
            // Calls in flight keep the old VM until they end.
            *state = State { notes: vec![format!("[vmtool: {message}]")], ..State::default() };
        }
        let vm = Arc::new(Vm::boot(self.settings.clone(), self.network.clone(), self.notify.clone()).await?);
        state.findings =
            probes::run(&self.settings, &vm, |env| self.environment(&vm, Some(env), Environment::new())).await?;
        if let Err(leak) = state.check_for_leaks() {
            vm.give_up().await;
            self.audit.write(Event::Leak { probes: state.leaks() });
            return Err(leak);
        }
        // The guest has looked at the shares while it booted.
        vm.ask_file_server(FileServer::TakeChanges { poll: true }).await?;
        self.network.ports.lead_to(&vm);
        tokio::spawn(pulse::keep(Arc::downgrade(&vm), self.network.clone()));
        Ok(state.vm.insert(vm).clone())
    }

    /// Starts a VM if there is none, and returns what the probes found in it, leaks too.
    pub async fn findings(&self) -> Result<Vec<Finding>, SessionError> {
        let mut state = self.state.lock().await;
        match self.ready_in(&mut state).await {
            Ok(_) | Err(SessionError::Leak(_)) => Ok(state.findings.clone()),
            Err(error) => Err(error),
        }
    }

    async fn reason_to_replace(&self, vm: &Vm) -> Option<String> {
        let refreshed = vm.ask_file_server(FileServer::TakeChanges { poll: true }).await;
        if let Some(path) = vm.changed_tool() {
            return Some(format!("A toolchain changed on the host ({path})"));
        }
        if refreshed.is_err() || !vm.is_alive() {
            return Some("The VM had stopped".to_owned());
        }
        let mut tracked = vm.tracked.lock().await;
        let shown = tracked.as_mut().filter(|shown| shown.index_has_changed())?;
        let now = shown.list_again(&self.settings).ok()?;
        shown.catch_up(&now);
        (!shown.covers(&now)).then(|| "The repository around the workspace has new files".to_owned())
    }

    /// Logs a call that the policy keeps from running, and returns its note.
    fn block(blocked: &Blocked, entry: &mut Entry<'_>) -> String {
        entry.outcome = "blocked";
        entry.add_denial(blocked.rule, None, Some(&blocked.detail));
        blocked.note()
    }

    fn refusals(&self) -> MutexGuard<'_, Refusals> {
        lock(&self.refusals)
    }

    /// A command's environment: `given`, or else our own, filtered and made to fit the guest. `explicit` is not filtered.
    fn environment(&self, vm: &Vm, given: Option<&Environment>, explicit: Environment) -> Environment {
        let Settings { user, env, near, as_root, .. } = &*self.settings;
        let mut kept = match near {
            // The near side's has no `PATH`, nor anything else that describes a machine.
            Some(near) => {
                env.apply(&user.env.clone().into_iter().chain(given.unwrap_or(&near.inherited_env).clone()).collect())
                    .kept
            }
            None => env.apply(given.unwrap_or(&user.env)).kept,
        };
        if let Some(of_image) = &vm.image_env {
            env.fit_to_image(&mut kept, of_image);
        }
        let name = if *as_root { "root".to_owned() } else { user.name() };
        kept.extend(
            [("HOME", &*user.home.to_string_lossy()), ("USER", &name), ("LOGNAME", &name), ("PWD", WORKSPACE)]
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        kept.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
        // In a new home npm would look for its own update, and so have the user asked about a host for a mere `npm test`.
        kept.entry("NPM_CONFIG_UPDATE_NOTIFIER".to_owned()).or_insert_with(|| "false".to_owned());
        // The agent knows which shell the guest has.
        kept.remove("SHELL");
        kept.extend(explicit);
        self.network.prepare(&mut kept);
        kept
    }

    /// Knows the secrets in `envs`, besides the session's.
    fn redactor(&self, envs: &[&Environment]) -> Redactor {
        self.settings.env.redactor(&self.settings.user.env, envs).also(self.network.secrets.values())
    }

    /// The limit for a command, with Pi's words for one that is not valid.
    fn timeout(&self, given: Option<f64>) -> Result<Option<f64>, SessionError> {
        match given {
            Some(seconds) if seconds.is_nan() || seconds <= 0.0 => {
                Err(SessionError::BadTimeout("Invalid timeout: must be a finite number of seconds"))
            }
            Some(seconds) if seconds > 2_147_483.647 => {
                Err(SessionError::BadTimeout("Invalid timeout: maximum is 2147483.647 seconds"))
            }
            _ => Ok(given.or(self.settings.timeout)),
        }
    }

    /// Shuts the VM down. One that is still booting goes with this process.
    pub async fn end(&self) {
        if let Some(vm) = self.state.try_lock().ok().and_then(|mut state| state.vm.take()) {
            vm.shut_down().await;
        }
        self.chores.finish().await;
    }
}
