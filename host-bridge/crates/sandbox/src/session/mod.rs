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
mod lifetime;
mod pulse;
pub mod refusals;
mod terminal_link;
mod tools;

use std::sync::{Arc, MutexGuard, Weak};

use tokio::sync::Mutex;
use vmtool_base::prompts::{Notify, Prompts};
use vmtool_base::sync::lock;
use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_settings::Settings;
use vmtool_settings::env::Redactor;
use vmtool_settings::policy::Blocked;
use vmtool_store::audit::{AuditLog, Entry};
use vmtool_store::journal::Store;

pub use command::{Command, Outcome, Sink, Stdio};
pub use terminal_link::TerminalLink;

use crate::network::{Network, NetworkError};
use crate::plan::guest_dirs::GuestDirError;
use crate::probes::ProbeError;
use crate::vm::{BootError, Vm, VmError, VmGroup};
use chores::Chores;
use exposed::Exposed;
use journalling::Journalling;
use lifetime::State;
use refusals::{Audience, Refusals};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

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
    /// The VM in `state`, for those who must not wait for that lock.
    current_vm: std::sync::Mutex<Weak<Vm>>,
    vms: VmGroup,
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
            current_vm: Default::default(),
            vms: VmGroup::default(),
            mutation_turn: Mutex::default(),
            exposed: Exposed::default(),
        })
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
}
