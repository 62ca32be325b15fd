//! Tells the file server which call the guest's changes belong to, and the user what a call has changed.
//!
//! Nothing tells which process a change comes from. So it goes to the latest call that is running and can write, and
//! with none running, to the one that ended last.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio_util::task::TaskTracker;
use vmtool_protocol::session::Prompt;
use vmtool_share_fs::journal::{Owner, Trouble};
use vmtool_vmm::control::Command as FileServer;

use super::Session;
use crate::journal::{HistoryError, Store, summary};
use crate::text;
use crate::vm::{Vm, VmError};

#[derive(Default)]
pub struct Journalling {
    state: Mutex<State>,
    /// Receipts and trimming, which no result waits for.
    pub chores: TaskTracker,
}

#[derive(Default)]
struct State {
    running: Vec<Owner>,
    /// The calls whose changes nobody has been told of yet, each with whether some are not kept.
    untold: BTreeMap<String, bool>,
    refusal: Option<String>,
    /// For the model, with the next result.
    notes: Vec<String>,
    has_trimmed_others: bool,
}

/// A call that can write, under way.
pub struct Turn<'s> {
    journalling: &'s Journalling,
    owner: Owner,
    is_command: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.journalling.state().running.retain(|owner| *owner != self.owner);
    }
}

impl Journalling {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tell_model(&self, note: String) {
        self.state().notes.push(note);
    }

    pub fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.state().notes)
    }

    async fn hand_over(&self, vm: &Vm, owner: Owner) -> Result<(), VmError> {
        let Trouble { recorded_for, is_incomplete, refusal } =
            vm.ask_file_server(FileServer::HandOver(owner)).await?.journal;
        let mut state = self.state();
        if let Some(call) = recorded_for {
            *state.untold.entry(call).or_default() |= is_incomplete;
        }
        state.refusal = refusal.or(state.refusal.take());
        Ok(())
    }
}

impl Session {
    pub fn store(&self) -> Store {
        Store::of(&self.settings.user, &self.settings.workspace)
    }

    pub(super) async fn begin_turn(&self, vm: &Vm, owner: Owner, is_command: bool) -> Result<Turn<'_>, VmError> {
        self.journalling.state().running.push(owner.clone());
        let turn = Turn { journalling: &self.journalling, owner: owner.clone(), is_command };
        self.journalling.hand_over(vm, owner).await.map(|()| turn)
    }

    /// Returns the notes for the model.
    pub(super) async fn end_turn(&self, vm: &Vm, turn: Turn<'_>) -> Vec<String> {
        let (owner, is_command) = (turn.owner.clone(), turn.is_command);
        drop(turn);
        let next = self.journalling.state().running.last().unwrap_or(&owner).clone();
        // If this fails the VM has gone, and its step has ended with it.
        self.journalling.hand_over(vm, next).await.ok();
        let (ended, refusal) = {
            let State { untold, running, refusal, .. } = &mut *self.journalling.state();
            let ended = untold.extract_if(.., |call, _| running.iter().all(|other| other.call != *call));
            (ended.collect::<BTreeMap<_, _>>(), refusal.take())
        };
        if !ended.is_empty() {
            self.do_chores(ended.contains_key(&owner.call).then(|| owner.call.clone()), is_command);
        }
        let incomplete = ended.into_iter().filter(|(_, is_incomplete)| *is_incomplete).map(|(call, _)| {
            let which = if call == owner.call { "this call".to_owned() } else { format!("call {}, with its background jobs,", text::excerpt(&call)) };
            format!("[vmtool: {which} cannot be undone in full: it replaced more than the journal can keep, or files that cannot be read. The user can raise `max-size` under [undo] in vmtool's config.]")
        });
        let refused = refusal.map(|why| {
            format!("[vmtool: a change was refused, as the undo journal could not save what it replaces: {}. The user can make room with `vmtool gc --all`, or start a new session, if need be with --no-undo.]", text::excerpt(&why))
        });
        incomplete.chain(refused).collect()
    }

    /// `call` is the one to give a receipt for.
    fn do_chores(&self, call: Option<String>, is_command: bool) {
        let (store, limits, prompts, notify) =
            (self.store(), self.settings.undo.limits(), Arc::clone(&self.prompts), self.notify.clone());
        let is_first = !std::mem::replace(&mut self.journalling.state().has_trimmed_others, true);
        let chores = move || {
            if let Some(call) = call.filter(|_| prompts.has_user()) {
                let (changes, is_incomplete) = store.open(false)?.changes_of(&call)?;
                // Pi shows what write and edit do.
                if let Some((message, is_warning)) =
                    summary::receipt(&store, &changes, is_incomplete).filter(|(_, warns)| is_command || *warns)
                {
                    prompts.send(Prompt::Receipt { call, message, warning: is_warning });
                }
            }
            is_first.then(|| store.trim_others());
            store.trim(limits).map(drop)
        };
        self.journalling
            .chores
            .spawn_blocking(move || chores().inspect_err(|error: &HistoryError| notify(&text::describe(error))));
    }
}
