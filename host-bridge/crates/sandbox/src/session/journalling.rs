//! Tells the file server which call the guest's changes belong to.
//!
//! Nothing tells which process a change comes from. So it goes to the latest call that is running and can write, and
//! with none running, to the one that ended last.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use vmtool_base::sync::lock;
use vmtool_base::text;
use vmtool_share_fs::journal::{Owner, Trouble};
use vmtool_store::journal::Store;
use vmtool_vmm::control;

use super::Session;
use super::chores::Chore;
use crate::vm::{Vm, VmError};

#[derive(Default)]
pub struct Journalling {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Vec<Owner>,
    /// The calls whose changes nobody has been told of yet, each with whether some are not kept.
    untold: BTreeMap<String, bool>,
    refusal: Option<String>,
    /// For the model, with the next result.
    notes: Vec<String>,
    /// What the journal has grown by since the chores last heard.
    bytes: u64,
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
        lock(&self.state)
    }

    pub fn tell_model(&self, note: String) {
        self.state().notes.push(note);
    }

    pub fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.state().notes)
    }

    async fn hand_over(&self, vm: &Vm, owner: Owner) -> Result<(), VmError> {
        let command = control::HandOver { owner, running: self.state().running.clone() };
        let Trouble { recorded_for, bytes, is_incomplete, refusal } = vm.ask_vmm(command).await?;
        let mut state = self.state();
        state.bytes = state.bytes.saturating_add(bytes);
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
    pub(super) async fn end_turn(&self, vm: &Vm, turn: Turn<'_>, has_jobs: bool) -> Vec<String> {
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
        if ended.contains_key(&owner.call) {
            if has_jobs {
                vm.ask_vmm(control::ExpectChanges(owner.clone())).await.ok();
            }
            self.chores.add(Chore::Receipt { call: owner.call.clone(), is_command });
        }
        if !ended.is_empty() {
            self.chores.add(Chore::Grown(std::mem::take(&mut self.journalling.state().bytes)));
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
}
