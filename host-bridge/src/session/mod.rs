//! A session: one workspace, and a VM that is started when needed and replaced when it dies or is out of date.
//!
//! When no VM can be had, a call fails. Nothing is ever run on the host instead.

mod command;
mod exposed;
mod tools;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::Environment;
use vmtool_protocol::session::Info;
use vmtool_vmm::control::Command as FileServer;

pub use command::{Command, Outcome, Sink, Stdio};

use crate::paths::GUEST_WORKSPACE;
use crate::settings::Settings;
use crate::vm::{BootError, Notify, Vm, VmError, machine};
use exposed::Exposed;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const WHAT_A_RESTART_LOSES: &str = "Background jobs and files outside the workspace are gone; the workspace is intact.";

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Boot(#[from] BootError),
    #[error(transparent)]
    Vm(#[from] VmError),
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
}

#[derive(Default)]
struct State {
    vm: Option<Arc<Vm>>,
    /// For the model, with the next result.
    notes: Vec<String>,
}

/// A VM that is up to date, for one call.
struct Lease {
    vm: Arc<Vm>,
    notes: Vec<String>,
}

impl Session {
    pub fn new(settings: Settings, notify: Notify) -> Self {
        let mut random = [0; 4];
        // Only has to differ from the user's other live sessions, for which the process id would do.
        if rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).is_err() {
            random = std::process::id().to_be_bytes();
        }
        Self {
            id: format!("{:08x}", u32::from_be_bytes(random)),
            settings: Arc::new(settings),
            notify,
            state: Mutex::default(),
            mutation_turn: Mutex::default(),
            exposed: Exposed::default(),
        }
    }

    /// Returns when a VM is up and sees all that the host has changed so far.
    pub async fn ready(&self) -> Result<Arc<Vm>, SessionError> {
        self.ready_in(&mut *self.state.lock().await).await
    }

    async fn ready_in(&self, state: &mut State) -> Result<Arc<Vm>, SessionError> {
        if let Some(vm) = state.vm.clone() {
            let Some(reason) = self.reason_to_replace(&vm).await else { return Ok(vm) };
            let message = format!("{reason}, so a new VM was started. {WHAT_A_RESTART_LOSES}");
            (self.notify)(&message);
            // Calls in flight keep the old VM until they end.
            *state = State { vm: None, notes: vec![format!("[vmtool: {message}]")] };
        }
        let vm = Arc::new(Vm::boot(self.settings.clone(), self.notify.clone()).await?);
        // The guest has looked at the shares while it booted.
        vm.ask_file_server(FileServer::TakeChanges { poll: true }).await?;
        Ok(state.vm.insert(vm).clone())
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

    /// `None` if the call is cancelled while it waits. `mentions` is the call's text, in which exposed paths are sought.
    async fn lease(&self, mentions: &str, cancel: &CancellationToken) -> Result<Option<Lease>, SessionError> {
        let lease = async {
            let mut state = self.state.lock().await;
            let vm = self.ready_in(&mut state).await?;
            Ok::<_, SessionError>(Lease { vm, notes: std::mem::take(&mut state.notes) })
        };
        let Some(mut lease) = cancel.run_until_cancelled(lease).await.transpose()? else { return Ok(None) };
        lease.notes.extend(self.exposed.copy_mentioned(&self.settings, &lease.vm, mentions, cancel).await);
        Ok(Some(lease))
    }

    /// Ends a call that may have written, and returns its notes.
    async fn conclude(&self, Lease { vm, mut notes }: Lease, ran_out_of_memory: bool) -> Vec<String> {
        if ran_out_of_memory {
            notes.push(format!(
                "[vmtool: out of memory: a process of this command was killed, as the VM has only {}. The user can raise that with --memory, or `memory` in vmtool's config.]",
                self.settings.memory
            ));
        }
        // If this fails the VM has gone, and its files are closed anyway.
        vm.ask_file_server(FileServer::CloseWriters).await.ok();
        notes
    }

    /// A command's environment: `given`, or else our own, filtered and made to fit the guest.
    fn environment(&self, given: Option<&Environment>) -> Environment {
        let Settings { user, env, as_root, .. } = &*self.settings;
        let mut kept = env.apply(given.unwrap_or(&user.env)).kept;
        let name = if *as_root { "root".to_owned() } else { user.name() };
        kept.extend(
            [("HOME", &*user.home.to_string_lossy()), ("USER", &name), ("LOGNAME", &name), ("PWD", GUEST_WORKSPACE)]
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        kept.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
        // The agent knows which shell the guest has.
        kept.remove("SHELL");
        kept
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

    /// Describes the session as it is, without waiting for a VM or starting one.
    pub async fn info(&self) -> Info {
        let vm = self.state.try_lock().ok().and_then(|state| state.vm.clone()).filter(|vm| vm.is_alive());
        self.info_of(vm.as_deref()).await
    }

    pub async fn info_of(&self, vm: Option<&Vm>) -> Info {
        let mut degraded = Vec::new();
        if let Some(vm) = vm
            && let Ok(report) = vm.ask_file_server(FileServer::TakeChanges { poll: false }).await
        {
            degraded.extend(
                report
                    .degraded
                    .iter()
                    .filter_map(|reason| Some(serde_json::to_value(reason).ok()?.as_str()?.to_owned())),
            );
        }
        Info {
            id: self.id.clone(),
            pid: std::process::id(),
            machine: machine::choose(&self.settings).as_ref().map_or("none", machine::name).to_owned(),
            host_workspace: self.settings.workspace.to_string_lossy().into_owned(),
            guest_workspace: GUEST_WORKSPACE.to_owned(),
            shell: vm.map(|vm| vm.shell.clone()),
            degraded,
        }
    }

    /// The FUSE requests that the workspace's server has had, by kind.
    pub async fn request_counts(&self) -> Result<BTreeMap<String, u64>, SessionError> {
        Ok(self.ready().await?.ask_file_server(FileServer::CountRequests).await?.request_counts)
    }

    /// Shuts the VM down. One that is still booting goes with this process.
    pub async fn end(&self) {
        if let Some(vm) = self.state.try_lock().ok().and_then(|mut state| state.vm.take()) {
            vm.shut_down().await;
        }
    }
}
