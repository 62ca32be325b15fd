//! Starts a session's VM, replaces it when it has died or is out of date, and stops it when the session ends.

use std::error::Error;
use std::sync::Arc;

use vmtool_base::shutdown;
use vmtool_base::sync::lock;
use vmtool_protocol::guest::Environment;
use vmtool_store::audit::record::Event;

use super::{Session, SessionError, pulse};
use crate::plan::guest_dirs;
use crate::probes::{self, Finding};
use crate::vm::{StopCause, Vm, VmError};

const LOST_WITHOUT_KEPT_DISK: &str = "Background jobs and files outside the workspace are gone.";
const LOST_AFTER_FLUSH: &str = "Background jobs and /tmp are gone. The kept disk was flushed first.";
const LOST_WITHOUT_FLUSH: &str = "Background jobs and /tmp are gone. The kept disk could not be flushed, so the files that \
    were last written to it may be missing or incomplete.";

#[derive(Default)]
pub struct State {
    vm: Option<Arc<Vm>>,
    /// For the model, with the next result.
    pub notes: Vec<String>,
    /// What the probes found in the last VM.
    findings: Vec<Finding>,
    /// Why the VM is to be replaced once its calls have ended.
    outdated: Option<String>,
    /// What to tell the user and the model about the last VM, once its successor is up.
    replacement_notice: Option<String>,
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

impl Session {
    /// Returns when a VM is up and sees all that the host has changed so far.
    pub async fn ready(&self) -> Result<Arc<Vm>, SessionError> {
        self.ready_in(&mut *self.state.lock().await).await
    }

    pub(super) async fn ready_in(&self, state: &mut State) -> Result<Arc<Vm>, SessionError> {
        tokio::select! {
            // Once the session is ending, no boot may get any further.
            biased;
            () = self.vms.ending.cancelled() => Err(VmError::SessionEnded.into()),
            vm = self.keep_or_replace_vm(state) => vm,
        }
    }

    async fn keep_or_replace_vm(&self, state: &mut State) -> Result<Arc<Vm>, SessionError> {
        state.check_for_leaks()?;
        guest_dirs::make_mount_points(&self.settings)?;
        if let Some(vm) = state.vm.clone() {
            let Some(reason) = self.reason_to_replace(&vm, state.outdated.clone()).await else { return Ok(vm) };
            state.outdated = Some(reason.clone());
            let is_finishing_calls = Arc::strong_count(&vm) > 2 && vm.is_alive();
            let loss = match (vm.is_kept, is_finishing_calls) {
                // Only one VM can have the disk.
                (true, true) => return Ok(vm),
                // The calls in flight keep the old VM, which stops when the last of them ends.
                (false, true) => LOST_WITHOUT_KEPT_DISK,
                (is_kept, false) => match (is_kept, vm.stop(StopCause::Failed).await.is_flushed) {
                    (false, _) => LOST_WITHOUT_KEPT_DISK,
                    (true, true) => LOST_AFTER_FLUSH,
                    (true, false) => LOST_WITHOUT_FLUSH,
                },
            };
            let notice = format!("{reason}, so a new VM was started. {loss}");
            *state = State { replacement_notice: Some(notice), ..State::default() };
        }
        self.start_vm(state).await
    }

    async fn start_vm(&self, state: &mut State) -> Result<Arc<Vm>, SessionError> {
        let vm = Arc::new(Vm::boot(self.settings.clone(), self.network.clone(), self.notify.clone(), &self.vms).await?);
        state.findings =
            probes::run(&self.settings, &vm, |env| self.environment(&vm, Some(env), Environment::new())).await?;
        if let Err(leak) = state.check_for_leaks() {
            vm.give_up().await;
            self.audit.write(Event::Leak { probes: state.leaks() });
            return Err(leak);
        }
        // The guest has looked at the shares while it booted.
        vm.refresh(true).await?;
        self.network.ports.lead_to(Arc::<Vm>::downgrade(&vm));
        tokio::spawn(pulse::keep(Arc::downgrade(&vm), self.network.clone()));
        if let Some(notice) = state.replacement_notice.take() {
            (self.notify)(&notice);
            state.notes.push(format!("[vmtool: {notice}]"));
        }
        *lock(&self.current_vm) = Arc::downgrade(&vm);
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

    /// Brings the VM up to date with the host, if it can be. `known` is a reason that an earlier call has found.
    async fn reason_to_replace(&self, vm: &Vm, known: Option<String>) -> Option<String> {
        // If this fails, the VM has stopped and has a cause for that.
        vm.refresh(true).await.ok();
        match (vm.stop_cause(), vm.changed_tool()) {
            (Some(StopCause::ShareReplaced(path)), _) => {
                return Some(format!("The folder {path} was moved or replaced on the host"));
            }
            (_, Some(path)) => return Some(format!("A toolchain changed on the host ({path})")),
            _ if known.is_some() => return known,
            (Some(_), None) => return Some("The VM had stopped".to_owned()),
            (None, None) => {}
        }
        let mut tracked = vm.tracked.lock().await;
        let shown = tracked.as_mut().filter(|shown| shown.index_has_changed())?;
        let now = shown.list_again(&self.settings).ok()?;
        shown.catch_up(&now);
        (!shown.covers(&now)).then(|| "The repository around the workspace has new files".to_owned())
    }

    /// Runs `work` and then ends the session. A request to shut down ends it at once, and is returned as an error.
    pub async fn end_after<T, E: Into<Box<dyn Error>>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Box<dyn Error>> {
        let _deferral = shutdown::defer_signals()?;
        // It is dropped only after the VM has gone, or a command would take that for the end of its input and carry on.
        let mut work = std::pin::pin!(work);
        let result = shutdown::unless_requested(&mut work).await;
        self.end().await;
        result?.map_err(Into::into)
    }

    /// Stops the session's VMs, whatever its calls are doing. One that is still booting goes with this process.
    pub async fn end(&self) {
        let current = lock(&self.current_vm).upgrade();
        self.vms.stop_all().await;
        if let Some((vm, name)) = current.filter(|vm| vm.is_kept).zip(self.settings.keep.as_ref())
            && !vm.stop(StopCause::Released).await.is_flushed
        {
            (self.notify)(&format!(
                "the disk {name} could not be flushed, so the files that were last written to it may be missing or incomplete; check that the host's disk has room"
            ));
        }
        self.chores.finish().await;
    }
}
