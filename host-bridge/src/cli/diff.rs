//! `vmtool diff`.

use std::error::Error;
use std::io::{self, IsTerminal, Write};

use serde_json::json;
use vmtool_base::output::Stream;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::journal::diff::{Diff, FileDiff};

use super::workspace::Workspace;
use super::{Exit, print, tell};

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
    let store = workspace.store(&user)?;
    let journal = store.open(false)?;
    let diff = Diff::of(&store, &journal, call.as_deref())?;
    if json {
        return print_json(&diff, stat).map(|()| 0);
    }
    let is_set = |name| user.env.get(name).is_some_and(|value| !value.is_empty() && value != "0");
    let is_terminal = io::stdout().is_terminal();
    let has_colour = !is_set("NO_COLOR") && (is_terminal || is_set("CLICOLOR_FORCE"));
    let (mut files, mut added, mut removed) = (0, 0, 0);
    let remarks = diff.for_people(|file| {
        (files, added, removed) = (files + 1, added + file.added.unwrap_or(0), removed + file.removed.unwrap_or(0));
        // A program gets the exact text.
        let shown = if stat {
            counted(&file)
        } else if is_terminal || has_colour {
            for_terminal(&file.diff, has_colour)
        } else {
            file.diff
        };
        Ok::<_, Box<dyn Error>>(print(shown.strip_suffix('\n').unwrap_or(&shown))?)
    })?;
    if stat && files > 0 {
        print(&format!("{}, +{added} -{removed}", text::count(files, "file")))?;
    }
    remarks.iter().for_each(|remark| tell(remark));
    Ok(0)
}

/// One object on one line, written a file at a time. Programs read it, so fields may only be added.
fn print_json(diff: &Diff<'_>, is_stat: bool) -> Result<(), Box<dyn Error>> {
    let write = |json: &str| Stream::Stdout.check(io::stdout().write_all(text::escape_in_json(json).as_bytes()));
    write(&format!(r#"{{"call":{},"label":{},"files":["#, json!(diff.call), json!(diff.label)))?;
    for (index, file) in diff.files().enumerate() {
        let mut file = file?;
        if is_stat {
            file.diff.clear();
        }
        write(if index == 0 { "" } else { "," })?;
        write(&serde_json::to_string(&file)?)?;
    }
    write(&format!(r#"],"blurred":{}}}"#, json!(diff.blurred)))?;
    Ok(print("")?)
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
        is_in_hunk |= line.starts_with("");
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
