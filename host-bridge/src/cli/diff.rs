//! `vmtool diff`.

use std::io::{self, IsTerminal};

use super::workspace::Workspace;
use super::{Exit, print, tell};
use crate::journal::diff::{Diff, FileDiff};
use crate::text;
use crate::user::User;

#[derive(clap::Args)]
#[command(after_help = "It is coloured on a terminal, unless NO_COLOR is set, and anywhere if CLICOLOR_FORCE is.")]
pub struct Arguments {
    /// As `vmtool log` names it [default: the latest that changed something and is not undone]
    #[arg(value_name = "CALL")]
    call: Option<String>,
    /// Only count each file's lines
    #[arg(long)]
    stat: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workspace: Workspace,
}

pub fn run(Arguments { call, stat, json, workspace }: Arguments, user: User) -> Exit {
    let mut diff = Diff::of(&workspace.store(&user)?, call.as_deref())?;
    if json {
        diff.files.iter_mut().filter(|_| stat).for_each(|file| file.diff.clear());
        print(&text::escape_in_json(&serde_json::to_string(&diff)?))?;
        return Ok(0);
    }
    let is_set = |name| user.env.get(name).is_some_and(|value| !value.is_empty() && value != "0");
    let is_terminal = io::stdout().is_terminal();
    let has_colour = !is_set("NO_COLOR") && (is_terminal || is_set("CLICOLOR_FORCE"));
    let (files, remarks) = diff.for_people();
    for file in &files {
        // A program gets the exact text.
        let shown = if stat {
            counted(file)
        } else if is_terminal || has_colour {
            for_terminal(&file.diff, has_colour)
        } else {
            file.diff.clone()
        };
        print(shown.strip_suffix('\n').unwrap_or(&shown))?;
    }
    if stat && !files.is_empty() {
        let (added, removed): (Vec<_>, Vec<_>) = files.iter().filter_map(|file| file.added.zip(file.removed)).unzip();
        let [added, removed] = [added, removed].map(|counts| counts.iter().sum::<usize>());
        print(&format!("{}, +{added} -{removed}", text::count(files.len(), "file")))?;
    }
    remarks.iter().for_each(|remark| tell(remark));
    Ok(0)
}

fn counted(FileDiff { entry, added, removed, .. }: &FileDiff) -> String {
    let size = match added.zip(*removed) {
        _ if entry.folder => "folder".to_owned(),
        Some((added, removed)) => format!("+{added} -{removed}"),
        None => "binary".to_owned(),
    };
    let from = entry.from.as_ref().map(|from| format!("{from} -> ")).unwrap_or_default();
    text::one_line(&format!("{} {from}{} | {size}", entry.change, entry.path))
}

/// What could hide a line from its reader is spelled out.
fn for_terminal(diff: &str, has_colour: bool) -> String {
    let mut is_in_hunk = false;
    let line = |line: &str| {
        is_in_hunk |= line.starts_with("@@");
        let safe = line.split('\t').map(text::one_line).collect::<Vec<_>>().join("\t");
        let colour = match line.bytes().next() {
            _ if !has_colour => None,
            _ if !is_in_hunk => Some(1),
            Some(b'-') => Some(31),
            Some(b'+') => Some(32),
            Some(b'@') => Some(36),
            _ => None,
        };
        colour.map_or(format!("{safe}\n"), |code| format!("\x1b[{code}m{safe}\x1b[0m\n"))
    };
    diff.split_terminator('\n').map(line).collect()
}
