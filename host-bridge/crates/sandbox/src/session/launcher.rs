//! Boots, probes and refreshes real VMs for the state machine in [`crate::lifecycle`].

use std::sync::{Arc, Mutex};

use vmtool_base::prompts::Notify;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_protocol::guest::Environment;
use vmtool_settings::Settings;
use vmtool_settings::workdir::Caller;
use vmtool_store::audit::AuditLog;
use vmtool_store::audit::record::Event;
use vmtool_trace::{OrTrace, Stopwatch};
use vmtool_vmm::control::OpenSecret;

use super::error::SessionError;
use super::host_services::HostServices;
use super::{docker, environment, heartbeat};
use crate::lifecycle::{Boundary, VmDriver};
use crate::network::Network;
use crate::note::{self, Note, ReplaceReason, Replacement};
use crate::plan::guest_dirs;
use crate::probes::{self, Finding};
use crate::vm::{StopCause, Vm};

pub struct Launcher {
    pub settings: Arc<Settings>,
    pub network: Arc<Network>,
    pub audit: Arc<AuditLog>,
    pub notify: Notify,
    /// The notes that go with the next call's result.
    pub pending_notes: Arc<Mutex<Vec<Note>>>,
    /// The secrets that the user has opened, in order. Each new VM gets them too.
    pub opened_secrets: Mutex<Vec<OpenSecret>>,
    /// What the probes found in the latest VM.
    pub findings: Mutex<Vec<Finding>>,
    /// The replaced toolchain that the model has been told about.
    pub awaited_toolchain: Mutex<Option<String>>,
}

impl Launcher {
    /// This comes before every call, because the user may have removed a mount point since the last one.
    async fn make_mount_points(&self) -> Result<(), SessionError> {
        if !self.settings.guest_dirs().is_empty() {
            let settings = self.settings.clone();
            blocking(move || guest_dirs::make_mount_points(&settings)).await?;
        }
        Ok(())
    }

    /// Returns a toolchain for which the VM should be replaced now. While commands are running that has to wait, and the
    /// model is told so once.
    async fn replaced_toolchain(&self, vm: &Vm) -> Option<String> {
        let path = vm.replaced_toolchain()?;
        if !vm.has_running_commands().await {
            *lock(&self.awaited_toolchain) = None;
            return Some(path);
        }
        if lock(&self.awaited_toolchain).replace(path.clone()).is_none() {
            lock(&self.pending_notes).push(Note::ToolchainWaits(path));
        }
        None
    }

    async fn has_new_tracked_files(&self, vm: &Vm) -> bool {
        let Some(tracked) = vm.tracked.clone() else { return false };
        let settings = self.settings.clone();
        blocking(move || lock(&tracked).has_new_files(&settings)).await
    }
}

impl VmDriver for Launcher {
    type Vm = Vm;
    type Error = SessionError;

    async fn boot(&self) -> Result<Vm, SessionError> {
        self.make_mount_points().await?;
        Ok(Vm::boot(self.settings.clone(), self.network.clone(), self.notify.clone()).await?)
    }

    async fn verify(&self, vm: &Vm) -> Result<Boundary, SessionError> {
        let mut stopwatch = Stopwatch::start("verify");
        vm.mark_kept_disk_dirty(self.settings.user()).await?;
        let workdir = self.settings.workdir(Caller::Session);
        let filter = |env: &_| {
            environment::for_command(&self.settings, &self.network, vm, workdir, Some(env), Environment::new())
        };
        let findings = probes::run(&self.settings, vm, filter).await?;
        stopwatch.lap("probe the boundary");
        let leaks: Vec<_> = findings.iter().filter(|one| one.leaked).map(|one| one.attempt.to_owned()).collect();
        *lock(&self.findings) = findings;
        if !leaks.is_empty() {
            let attempts = leaks.join(", and ");
            self.audit.write(Event::Leak { probes: leaks });
            return Ok(Boundary::Leaks(attempts));
        }
        let opened_secrets = lock(&self.opened_secrets).clone();
        for secret in opened_secrets {
            vm.ask_vmm(secret).await?;
        }
        if self.settings.has_docker()
            && let Some(programs) = docker::enable(&self.settings, vm, filter(&self.settings.user().env)).await?
        {
            let has_image = self.settings.image().is_some();
            (self.notify)(&note::describe_missing_docker(&programs, has_image));
            lock(&self.pending_notes).push(Note::DockerMissing { programs, has_image });
        }
        // The guest has cached parts of the shares while it booted.
        vm.refresh().await?;
        stopwatch.lap("deliver the host's changes");
        Ok(Boundary::Holds)
    }

    fn activate(&self, vm: &Arc<Vm>, replacement: Option<&Replacement>) {
        self.network.ports.set_guest(Arc::<Vm>::downgrade(vm));
        tokio::spawn(heartbeat::run(Arc::downgrade(vm), self.network.clone()));
        let services = HostServices {
            settings: self.settings.clone(),
            network: self.network.clone(),
            notify: self.notify.clone(),
            pending_notes: self.pending_notes.clone(),
            mentioned: Mutex::default(),
        };
        services.start(vm);
        if let Some(replacement) = replacement {
            (self.notify)(&replacement.to_string());
            lock(&self.pending_notes).push(Note::VmReplaced(replacement.clone()));
        }
    }

    async fn refresh(&self, vm: &Vm) -> Result<Option<ReplaceReason>, SessionError> {
        self.make_mount_points().await?;
        // If this fails, the VM has stopped, and its stop cause says why.
        vm.refresh().await.ok_or_trace("bring the VM up to date");
        Ok(match vm.stop_cause() {
            Some(StopCause::ShareReplaced(path)) => Some(ReplaceReason::ShareReplaced(path)),
            Some(StopCause::FolderMadePrivate(path)) => Some(ReplaceReason::FolderMadePrivate(path)),
            Some(_) => Some(ReplaceReason::Stopped),
            None if self.has_new_tracked_files(vm).await => Some(ReplaceReason::NewTrackedFiles),
            None => self.replaced_toolchain(vm).await.map(ReplaceReason::ToolchainReplaced),
        })
    }
}
