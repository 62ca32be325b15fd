//! The beginning and the end of each call: a VM that is up to date, and the notes on what the call met.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::Aftermath;
use vmtool_share_fs::journal::Owner;
use vmtool_store::audit::Entry;
use vmtool_vmm::control;

use super::journalling::Turn;
use super::refusals::{self, Audience};
use super::{Session, SessionError};
use crate::network;
use crate::vm::Vm;

/// What a call can do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Reads,
    Writes,
    Runs,
}

/// A VM that is up to date, for one call.
pub struct Lease<'s> {
    pub vm: Arc<Vm>,
    notes: Vec<String>,
    refusals_before: u64,
    /// Only a command uses the network.
    network: Option<network::Use<'s>>,
    /// Only a call that can write has one.
    turn: Option<Turn<'s>>,
}

impl Session {
    /// `None` if the call is cancelled while it waits. `mentions` is the call's text, in which exposed paths are sought.
    pub(super) async fn lease(
        &self,
        entry: &Entry<'_>,
        reach: Reach,
        mentions: &str,
        cancel: &CancellationToken,
    ) -> Result<Option<Lease<'_>>, SessionError> {
        let lease = async {
            let mut state = self.state.lock().await;
            let vm = self.ready_in(&mut state).await?;
            Ok::<_, SessionError>(Lease {
                vm,
                notes: std::mem::take(&mut state.notes),
                refusals_before: self.refusals().mark(),
                network: None,
                turn: None,
            })
        };
        let Some(mut lease) = cancel.run_until_cancelled(lease).await.transpose()? else { return Ok(None) };
        lease.notes.extend(self.exposed.copy_mentioned(&self.settings, &lease.vm, mentions, cancel).await);
        lease.notes.extend(self.journalling.take_notes());
        if reach != Reach::Reads {
            let owner = Owner { call: format!("{}:{}", self.id, entry.call), label: entry.label.clone() };
            lease.turn = Some(self.begin_turn(&lease.vm, owner, reach == Reach::Runs).await?);
        }
        lease.network = (reach == Reach::Runs).then(|| self.network.begin_command());
        Ok(Some(lease))
    }

    /// Ends a call, and returns its notes.
    pub(super) async fn conclude(
        &self,
        lease: Lease<'_>,
        aftermath: Aftermath,
        audience: Audience,
        entry: &mut Entry<'_>,
    ) -> Vec<String> {
        let Lease { vm, mut notes, refusals_before, network, turn } = lease;
        if aftermath.processes {
            notes.push("[vmtool: out of processes: the command that had started most was killed, with its background jobs. The limit grows with --memory, or `memory` in vmtool's config.]".to_owned());
        }
        if aftermath.memory {
            notes.push(format!(
                "[vmtool: out of memory: a process of this command was killed, as the VM has only {}. The user can raise that with --memory, or `memory` in vmtool's config.]",
                self.settings.memory
            ));
        }
        // It has written nothing, and no refusal is its concern.
        if turn.is_none() && audience == Audience::Nobody {
            return notes;
        }
        // If this fails the VM has gone, and its files are closed anyway.
        let denials = vm.ask_vmm(control::EndCall).await.unwrap_or_default();
        let denials = self.refusals().collect(denials, refusals_before, audience);
        for denial in &denials {
            entry.add_denial(&vmtool_base::text::name_of(denial.rule), Some(&denial.path), denial.detail.as_deref());
        }
        if audience != Audience::Search {
            notes.extend(refusals::notes(&denials, &self.settings.workspace));
        }
        if let Some(turn) = turn {
            notes.extend(self.end_turn(&vm, turn, aftermath.has_jobs).await);
        }
        notes.extend(network::refusal::notes(&network.map(network::Use::end).unwrap_or_default()));
        notes
    }
}
