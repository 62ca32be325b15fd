//! `vmtool undo`.

use std::error::Error;
use std::io::IsTerminal;
use std::path::Path;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_sandbox::note::Note;
use vmtool_store::journal::Moment;
use vmtool_store::journal::undo::{Consent, UndoReport, undo};
use vmtool_trace::OrTrace;

use super::workspace::HistoryArguments;
use super::{Exit, block_on, confirm_if, print, print_notice};
use crate::remote::task::{self, Task};
use crate::serve::control_client::ControlClient;
use crate::serve::registry::Registry;

/// The most lines of each list that are shown without `--dry-run`.
const MAX_LINES: usize = 20;
/// The exit code for a conflict, or if the user declines.
const NOT_DONE: u8 = 1;

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 if there is a conflict, or if you decline. Nothing is changed in either case."
)]
pub struct UndoArguments {
    /// Undo this call and all later ones. `vmtool log` shows the calls' names [default: the latest call that has not
    /// been undone]
    #[arg(long, value_name = "CALL")]
    to: Option<String>,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Only list what would be done
    #[arg(long)]
    dry_run: bool,
    /// Overwrite files that have been changed since, and restore as much as possible of a call that the journal holds
    /// only in part
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    history: HistoryArguments,
}

pub fn run(UndoArguments { to, yes, dry_run, force, history }: UndoArguments, user: User) -> Exit {
    let request =
        task::Undo { to, yes, dry_run, force, can_ask: std::io::stdin().is_terminal(), flags: history.typed()? };
    if !history.remote.are_given() {
        return run_here(request, history, user);
    }
    let target = history.target(user)?;
    // Input that is not the answer to the question is left for the next command.
    if request.can_ask && !yes && !dry_run {
        target.print(Task::Undo(request), tokio::io::stdin())
    } else {
        target.print(Task::Undo(request), tokio::io::empty())
    }
}

/// Undoes calls of this machine's journal.
pub fn run_here(request: task::Undo, history: HistoryArguments, user: User) -> Exit {
    let task::Undo { to, yes, dry_run, force, can_ask, flags } = request;
    let (store, fork) = history.store(&user)?;
    let moment = to.map_or(Moment::Latest, Moment::Call);
    // Without consent, this only makes the plan.
    let planned = undo(&store, &moment, None)?;
    if planned.calls.is_empty() {
        print("There is nothing to undo.")?;
        return Ok(0);
    }
    let limit = if dry_run { usize::MAX } else { MAX_LINES };
    if std::env::current_dir().is_ok_and(|here| here != store.workspace) {
        print(&format!("In {}", text::one_line(&store.workspace.to_string_lossy())))?;
    }
    print(&format!("Undoing:{}\nThat will:{}", listed(&planned.calls, limit), listed(&planned.actions, limit)))?;
    if !planned.obstacles.is_empty() {
        if !force {
            return Ok(report_conflicts(&planned, limit));
        }
        print(&format!("Despite these conflicts:{}", listed(&planned.obstacles, limit)))?;
    }
    if dry_run {
        return Ok(0);
    }
    if !yes && !confirm_if(can_ask, "Undo it?", "check the plan with --dry-run")? {
        return Ok(NOT_DONE);
    }
    let undone = undo(&store, &moment, Some(Consent { calls: &planned.calls, is_forced: force }))?;
    let Some(call) = &undone.redo_call else { return Ok(report_conflicts(&undone, limit)) };
    print(&format!("Done. To take this back: vmtool undo{flags} --to {call}"))?;
    let place = fork.as_ref().map_or(&store.workspace, |fork| &fork.folder);
    notify_live_sessions(&user, place, &Note::Undone { summary: undone.summary })
        .ok_or_trace("notify the live sessions");
    Ok(0)
}

/// Prints the conflicts that have kept the undo from running, and returns the exit code.
fn report_conflicts(undoing: &UndoReport, limit: usize) -> u8 {
    let conflicts = text::count(undoing.obstacles.len(), "conflict");
    print_notice(&format!(
        "nothing was changed, because of {conflicts}; --force goes ahead anyway:{}",
        listed(&undoing.obstacles, limit)
    ));
    NOT_DONE
}

/// Formats up to `limit` lines as an indented list. An empty list reads as the end of the sentence "That will:".
fn listed(lines: &[String], limit: usize) -> String {
    let mut shown: Vec<_> = lines.iter().take(limit).cloned().collect();
    if lines.is_empty() {
        shown.push("change no file".to_owned());
    } else if lines.len() > limit {
        shown.push(format!("and {} more, which --dry-run lists", lines.len() - limit));
    }
    shown.iter().map(|line| format!("\n  {line}")).collect()
}

/// Has each live session that works in `place`, a workspace or a fork's folder, give its model the note.
fn notify_live_sessions(user: &User, place: &Path, note: &Note) -> Result<(), Box<dyn Error>> {
    let sockets = Registry::open(user)?.live_sessions();
    block_on(async {
        for (session, _) in sockets.into_iter().flat_map(ControlClient::new) {
            session.add_note(place, &note.to_string()).await;
        }
        Ok(())
    })
}
