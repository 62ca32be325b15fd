//! An undo, for the command line and for Pi alike: first described, then carried out.

use serde::Serialize;
use vmtool_base::text;
use vmtool_share_fs::journal::{Fate, FileChange, Obstacle, Owner, Plan, Problem, QUIET_PERIOD};

use super::{HistoryError, Moment, Store, session_of, summary};

/// What an undo does, in lines that are safe to print.
#[derive(Default, Serialize)]
pub struct Undoing {
    /// The calls that it takes back. Empty if there is nothing to do.
    pub calls: Vec<String>,
    /// The session of each of those calls, but for undos.
    #[serde(skip)]
    pub sessions: Vec<String>,
    /// What they have changed, in all.
    pub summary: String,
    /// What it does to each file.
    #[serde(skip)]
    pub actions: Vec<String>,
    pub obstacles: Vec<String>,
    /// Once it has been carried out: the call to go back to in order to take it back.
    pub done: Option<String>,
}

/// What the user has agreed to.
pub struct Consent<'c> {
    /// As they were described.
    pub calls: &'c [String],
    pub is_forced: bool,
}

/// Without consent it changes nothing, and neither does it if there are obstacles that the consent does not cover.
pub fn undo(store: &Store, moment: &Moment, consent: Option<Consent<'_>>) -> Result<Undoing, HistoryError> {
    try_undo(store, moment, consent, true)
}

fn try_undo(
    store: &Store,
    moment: &Moment,
    consent: Option<Consent<'_>>,
    may_wait: bool,
) -> Result<Undoing, HistoryError> {
    let journal = store.open(consent.is_some())?;
    let Some(first) = store.first_step_after(&journal, moment)? else { return Ok(Undoing::default()) };
    let plan = journal.plan(first)?;
    let is_busy = plan.obstacles.iter().any(|obstacle| matches!(obstacle, Obstacle::File(_, Problem::Busy)));
    if is_busy && may_wait && !consent.as_ref().is_some_and(|consent| consent.is_forced) {
        // Only time tells whether the call's background jobs still write those files.
        drop(plan);
        drop(journal);
        std::thread::sleep(QUIET_PERIOD);
        return try_undo(store, moment, consent, false);
    }
    let mut undoing = describe(store, &plan);
    match consent {
        Some(consent) if consent.calls != undoing.calls => return Err(HistoryError::Overtaken),
        Some(consent) if !undoing.calls.is_empty() && (consent.is_forced || undoing.obstacles.is_empty()) => {
            let call = format!("undo:{}", journal.next_number());
            let label = format!("undo to before {}", text::excerpt(&first.owner().call));
            plan.carry_out(Owner { call: call.clone(), label }).map_err(HistoryError::Unfinished)?;
            undoing.done = Some(journal.unfinished_undo().map_or(call, |first| text::excerpt(&first.owner().call)));
        }
        _ => {}
    }
    Ok(undoing)
}

fn describe(store: &Store, plan: &Plan<'_>) -> Undoing {
    let name = |Owner { call, label }: &Owner| format!("{} {}", text::excerpt(call), text::excerpt(label));
    let action = |change: &FileChange| match &change.fate {
        Fate::Created => format!("remove {}", store.show(&change.path)),
        Fate::Changed => format!("revert {}", store.show(&change.path)),
        Fate::Deleted => format!("restore {}", store.show(&change.path)),
        Fate::Renamed(from) => format!("move {} back to {}", store.show(&change.path), store.show(from)),
    };
    let obstacle = |obstacle: &Obstacle| match obstacle {
        Obstacle::File(path, Problem::Changed) => format!("{} has been changed since", store.show(path)),
        Obstacle::File(path, Problem::Created) => format!("{} has been created since", store.show(path)),
        Obstacle::File(path, Problem::Removed) => format!("{} has been removed since", store.show(path)),
        Obstacle::File(path, Problem::Busy) => {
            format!("{} is still being written by a command in the VM", store.show(path))
        }
        Obstacle::File(path, Problem::NotKept) => {
            format!("{} cannot be put back, as its content was not kept", store.show(path))
        }
        Obstacle::File(path, Problem::Pruned) => {
            format!("{} cannot be put back, as git has since pruned what it pointed to", store.show(path))
        }
        Obstacle::Call(owner) => format!("the journal does not hold all of call {}", name(owner)),
    };
    let summary = summary::line(store, &plan.changes);
    Undoing {
        calls: plan.calls.iter().map(|step| name(step.owner())).collect(),
        sessions: plan
            .calls
            .iter()
            .filter(|step| !step.is_undo())
            .map(|step| session_of(&step.owner().call).to_owned())
            .collect(),
        actions: summary::without_mere_folders(&plan.changes).into_iter().map(action).collect(),
        obstacles: plan.obstacles.iter().map(obstacle).collect(),
        summary,
        done: None,
    }
}
