//! `vmtool undo`.

use std::error::Error;
use std::path::Path;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_sandbox::note::Note;
use vmtool_store::journal::Moment;
use vmtool_store::journal::undo::{Consent, Undoing, undo};
use vmtool_trace::OrTrace;

use super::workspace::Workspace;
use super::{Exit, agrees, block_on, print, tell};
use crate::serve::attached::Attached;
use crate::serve::registry::Registry;

/// Of each list, when all of it has not been asked for.
const MAX_LINES: usize = 20;
const NOT_DONE: u8 = 1;

#[derive(clap::Args)]
#[command(after_help = "The exit code is 1 if there is a conflict, or if you decline. Nothing has then been changed.")]
pub struct Arguments {
    /// Go back to before this call, as `vmtool log` names it [default: the latest that is not yet undone]
    #[arg(long, value_name = "CALL")]
    to: Option<String>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    /// Only list what would be done
    #[arg(long)]
    dry_run: bool,
    /// Overwrite what has been changed since, and restore what can be of a call that is not wholly kept
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    workspace: Workspace,
}

pub fn run(Arguments { to, yes, dry_run, force, workspace }: Arguments, user: User) -> Exit {
    let (store, moment) = (workspace.store(&user)?, to.map_or(Moment::Latest, Moment::Call));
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
            return Ok(refuse(&planned, limit));
        }
        print(&format!("In spite of this:{}", listed(&planned.obstacles, limit)))?;
    }
    if dry_run {
        return Ok(0);
    }
    if !yes && !agrees("Undo it?", "look at --dry-run")? {
        return Ok(NOT_DONE);
    }
    let undone = undo(&store, &moment, Some(Consent { calls: &planned.calls, is_forced: force }))?;
    let Some(call) = &undone.done else { return Ok(refuse(&undone, limit)) };
    print(&format!("Done. To take this back: vmtool undo --to {call}"))?;
    tell_live_sessions(&user, &store.workspace, &Note::Undone { summary: undone.summary })
        .ok_or_trace("tell the live sessions");
    Ok(0)
}

fn refuse(undoing: &Undoing, limit: usize) -> u8 {
    let conflicts = text::count(undoing.obstacles.len(), "conflict");
    tell(&format!(
        "nothing was changed, because of {conflicts}; --force goes ahead anyway:{}",
        listed(&undoing.obstacles, limit)
    ));
    NOT_DONE
}

fn listed(lines: &[String], limit: usize) -> String {
    let more = (lines.len() > limit).then(|| format!("and {} more, which --dry-run lists", lines.len() - limit));
    let none = lines.is_empty().then(|| "change no file".to_owned());
    lines.iter().take(limit).chain(&more).chain(&none).map(|line| format!("\n  {line}")).collect()
}

/// Has each live session of `workspace` give its model the note.
fn tell_live_sessions(user: &User, workspace: &Path, note: &Note) -> Result<(), Box<dyn Error>> {
    let sockets = Registry::open(user)?.live_sessions();
    block_on(async {
        for (session, _) in sockets.into_iter().flat_map(Attached::new) {
            session.tell_model(workspace, &note.to_string()).await;
        }
        Ok(())
    })
}
