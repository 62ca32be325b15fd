//! Tells the file server which call the guest's changes belong to.
//!
//! The file server cannot tell which process a change comes from. So a change goes to the latest running call that can
//! write. If none is running, it goes to the call that ended last, whose background job it most likely is.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use vmtool_base::sync::lock;
use vmtool_share_fs::journal::Owner;
use vmtool_trace::OrTrace;
use vmtool_vmm::control;

use super::journal_worker::{EndedCall, JournalJob, JournalWorker};
use crate::note::Note;
use crate::vm::{Vm, VmError};

pub struct JournalTracker {
    state: Mutex<TrackerState>,
    worker: JournalWorker,
    /// vmtool's state folder, which holds the overlays.
    state_folder: PathBuf,
}

#[derive(Default)]
struct TrackerState {
    /// The running calls that can write, oldest first.
    running: Vec<Owner>,
    /// The calls whose changes have not been reported yet, each with whether the journal lacks some of them.
    unreported: BTreeMap<String, bool>,
    /// Why the journal last refused a change, until the model has been told.
    failure: Option<String>,
    /// Whether an overlay has run out of space, until the model has been told.
    is_overlay_full: bool,
    /// How much the journal has grown since the worker was last told.
    new_bytes: u64,
}

/// A running call that can write. While it is the latest one, it owns the guest's changes.
pub struct JournalledCall<'t> {
    tracker: &'t JournalTracker,
    owner: Owner,
    is_command: bool,
}

impl JournalTracker {
    pub fn new(worker: JournalWorker, state_folder: PathBuf) -> Self {
        Self { state: Mutex::default(), worker, state_folder }
    }

    /// Makes a call the owner of the guest's changes from now on.
    pub async fn begin(&self, vm: &Vm, owner: Owner, is_command: bool) -> Result<JournalledCall<'_>, VmError> {
        lock(&self.state).running.push(owner.clone());
        let call = JournalledCall { tracker: self, owner: owner.clone(), is_command };
        self.hand_over(vm, owner).await?;
        Ok(call)
    }

    /// Waits for the receipts and the trimming that earlier calls have left.
    pub async fn finish(&self) {
        self.worker.finish().await;
    }

    /// Ends the journal's current step, and gives the next one to `owner`.
    async fn hand_over(&self, vm: &Vm, owner: Owner) -> Result<(), VmError> {
        let running = lock(&self.state).running.clone();
        let report = vm.ask_vmm(control::SetJournalOwner { owner, running }).await?;
        let mut state = lock(&self.state);
        state.new_bytes = state.new_bytes.saturating_add(report.bytes);
        if let Some(call) = report.recorded_for {
            *state.unreported.entry(call).or_default() |= report.is_incomplete;
        }
        state.failure = report.refusal.or(state.failure.take());
        state.is_overlay_full |= report.is_overlay_full;
        Ok(())
    }
}

impl JournalledCall<'_> {
    /// Ends the call, and returns the notes about the journal. `has_jobs` says whether some of its processes still run.
    /// `held` names the paths of its held changes, for its receipt.
    pub async fn end(self, vm: &Vm, has_jobs: bool, held: Option<String>) -> Vec<Note> {
        let Self { tracker, is_command, .. } = self;
        let owner = self.owner.clone();
        drop(self);
        let next = lock(&tracker.state).running.last().unwrap_or(&owner).clone();
        // If this fails, the VM has gone, and its step has ended with it.
        tracker.hand_over(vm, next).await.ok_or_trace("end the journal's step");
        let (ended, failure) = {
            let TrackerState { unreported, running, failure, .. } = &mut *lock(&tracker.state);
            let ended = unreported.extract_if(.., |call, _| running.iter().all(|other| other.call != *call));
            (ended.collect::<BTreeMap<_, _>>(), failure.take())
        };
        let is_journalled = ended.contains_key(&owner.call);
        if is_journalled && has_jobs {
            vm.ask_vmm(control::ExpectChanges(owner.clone())).await.ok_or_trace("record that jobs still run");
        }
        if is_journalled || held.is_some() {
            let call = owner.call.clone();
            tracker.worker.add(JournalJob::Receipt(EndedCall { call, is_command, is_journalled, held }));
        }
        if !ended.is_empty() {
            tracker.worker.add(JournalJob::Grown(std::mem::take(&mut lock(&tracker.state).new_bytes)));
        }
        let incomplete = ended.into_iter().filter(|(_, is_incomplete)| *is_incomplete);
        let notes = incomplete.map(|(call, _)| Note::NotUndoable { other_call: (call != owner.call).then_some(call) });
        let is_overlay_full = std::mem::take(&mut lock(&tracker.state).is_overlay_full);
        let disk_full = is_overlay_full.then(|| Note::StateDiskFull(tracker.state_folder.clone()));
        notes.chain(failure.map(|cause| Note::JournalFailed { cause })).chain(disk_full).collect()
    }
}

impl Drop for JournalledCall<'_> {
    fn drop(&mut self) {
        lock(&self.tracker.state).running.retain(|owner| *owner != self.owner);
    }
}
