//! Undo, for both the command line and Pi. An undo is first described to the user, and carried out once they agree.

use serde::Serialize;
use vmtool_base::text;
use vmtool_share_fs::journal::{Conflict, Obstacle, Owner, QUIET_PERIOD, UndoPlan};
use vmtool_trace::OrTrace;

use super::{HistoryError, JournalStore, Moment, actions, session_of, summary};

/// What an undo would do or has done, in lines that are safe to print.
#[derive(Default, Serialize)]
pub struct UndoReport {
    /// The calls that are undone, each with its label. It is empty if there is nothing to undo.
    pub calls: Vec<String>,
    /// The names of those calls alone.
    #[serde(skip)]
    pub call_names: Vec<String>,
    /// The session of each of those calls, except for those that are undos themselves.
    #[serde(skip)]
    pub sessions: Vec<String>,
    /// A one-line summary of what those calls have changed together.
    pub summary: String,
    /// What the undo does to each file, or to each folder if there are many files.
    #[serde(skip)]
    pub actions: Vec<String>,
    /// The conflicts, which prevent the undo unless it is forced.
    pub obstacles: Vec<String>,
    /// Set once the undo has been carried out. It is the call id to pass to `undo --to` in order to reverse it.
    #[serde(rename = "done")]
    pub redo_call: Option<String>,
}

/// What the user has agreed to.
pub struct Consent<'c> {
    /// The [`UndoReport::calls`] that the user was shown.
    pub calls: &'c [String],
    /// Whether to go ahead in spite of obstacles.
    pub is_forced: bool,
}

/// Describes the undo of every call since `moment`, and carries it out if there is `consent`.
///
/// Nothing is changed if there are obstacles, unless the consent forces it.
pub fn undo(store: &JournalStore, moment: &Moment, consent: Option<Consent<'_>>) -> Result<UndoReport, HistoryError> {
    let is_forced = consent.as_ref().is_some_and(|consent| consent.is_forced);
    let mut may_wait = !is_forced;
    loop {
        let journal = if consent.is_some() { store.open_locked()? } else { store.open()? };
        let Some(first) = store.first_step_after(&journal, moment)? else { return Ok(UndoReport::default()) };
        let plan = journal.plan(first)?;
        let is_busy = plan.obstacles.iter().any(|obstacle| matches!(obstacle, Obstacle::File(_, Conflict::Busy)));
        if is_busy && may_wait {
            // The only way to tell whether background jobs still write those files is to wait, without the lock, and
            // look once more.
            tracing::debug!("waiting for files that a command in the VM may still be writing");
            drop(plan);
            drop(journal);
            std::thread::sleep(QUIET_PERIOD);
            may_wait = false;
            continue;
        }

        let mut report = describe(store, &plan);
        let Some(consent) = consent else { return Ok(report) };
        if consent.calls != report.calls {
            return Err(HistoryError::ConcurrentCall);
        }
        if report.calls.is_empty() || (!report.obstacles.is_empty() && !is_forced) {
            return Ok(report);
        }
        let call = format!("undo:{}", journal.next_number());
        let label = format!("undo to before {}", text::excerpt(&first.owner().call));
        tracing::debug!(call, calls = report.calls.len(), files = report.actions.len(), is_forced, "undoing");
        plan.apply(Owner { call: call.clone(), label }).map_err(HistoryError::Unfinished)?;
        store.update_undone_calls().ok_or_trace("remember the undone calls");
        // If this undo has finished an interrupted one, a redo has to go back to before that one.
        report.redo_call = Some(journal.unfinished_undo().map_or(call, |step| text::excerpt(&step.owner().call)));
        return Ok(report);
    }
}

fn describe(store: &JournalStore, plan: &UndoPlan<'_>) -> UndoReport {
    let ordinary_calls = plan.calls.iter().filter(|step| !step.is_undo());
    UndoReport {
        calls: plan.calls.iter().map(|step| describe_call(step.owner())).collect(),
        call_names: plan.calls.iter().map(|step| step.owner().call.clone()).collect(),
        sessions: ordinary_calls.map(|step| session_of(&step.owner().call).to_owned()).collect(),
        summary: summary::line(store, &plan.changes, &[]),
        actions: actions::describe(store, &plan.changes),
        obstacles: plan.obstacles.iter().map(|obstacle| describe_obstacle(store, obstacle)).collect(),
        redo_call: None,
    }
}

fn describe_call(Owner { call, label }: &Owner) -> String {
    format!("{} {}", text::excerpt(call), text::excerpt(label))
}

fn describe_obstacle(store: &JournalStore, obstacle: &Obstacle) -> String {
    match obstacle {
        Obstacle::File(path, problem) => {
            let problem = match problem {
                Conflict::Changed => "has been changed since",
                Conflict::Created => "has been created since",
                Conflict::Removed => "has been removed since",
                Conflict::Busy => "is still being written by a command in the VM",
                Conflict::NotKept => "cannot be put back, as its content was not kept",
                Conflict::Pruned => "cannot be put back, as git has since pruned what it pointed to",
            };
            format!("{} {problem}", store.display_path(path))
        }
        Obstacle::Call(owner) => format!("the journal does not hold all of call {}", describe_call(owner)),
    }
}
