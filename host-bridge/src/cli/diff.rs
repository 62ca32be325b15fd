//! `vmtool diff`.

use std::error::Error;
use std::io::{self, IsTerminal, Write};

use serde_json::json;
use vmtool_base::output::Stream;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::journal::diff::{Diff, FileDiff};

use super::workspace::HistoryArguments;
use super::{Exit, print, print_notice};

#[derive(clap::Args)]
#[command(
    after_help = "The output is coloured on a terminal. Set NO_COLOR to turn that off, or CLICOLOR_FORCE to colour it in a pipe too."
)]
pub struct DiffArguments {
    /// The call, as `vmtool log` names it [default: the latest call that changed something and has not been undone]
    #[arg(value_name = "CALL")]
    call: Option<String>,
    /// Show only how many lines were added and removed in each file
    #[arg(long)]
    stat: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    history: HistoryArguments,
}

pub fn run(DiffArguments { call, stat, json, history }: DiffArguments, user: User) -> Exit {
    let (store, _fork) = history.store(&user)?;
    let journal = store.open()?;
    let diff = Diff::of(&store, &journal, call.as_deref())?;
    if json {
        print_json(&diff, stat)?;
        return Ok(0);
    }
    let is_set = |name| user.env.get(name).is_some_and(|value| !value.is_empty() && value != "0");
    let is_terminal = io::stdout().is_terminal();
    let has_colour = !is_set("NO_COLOR") && (is_terminal || is_set("CLICOLOR_FORCE"));
    let mut files = 0;
    let mut added = 0;
    let mut removed = 0;
    let remarks = diff.show_files(|file| {
        files += 1;
        added += file.added.unwrap_or(0);
        removed += file.removed.unwrap_or(0);
        let shown = if stat {
            stat_line(&file)
        } else if is_terminal || has_colour {
            for_terminal(&file.diff, has_colour)
        } else {
            // A program gets the exact text.
            file.diff
        };
        Ok::<_, Box<dyn Error>>(print(shown.strip_suffix('\n').unwrap_or(&shown))?)
    })?;
    if stat && files > 0 {
        print(&format!("{}, +{added} -{removed}", text::count(files, "file")))?;
    }
    for remark in &remarks {
        print_notice(remark);
    }
    Ok(0)
}

/// Prints the diff as one object on one line, a file at a time to save memory. Programs read it, so fields may only be
/// added.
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
    write(&format!(r#"],"blurred":{}}}"#, json!(diff.changed_since)))?;
    Ok(print("")?)
}

/// Formats one file's line of `--stat`.
fn stat_line(FileDiff { entry, added, removed, .. }: &FileDiff) -> String {
    let size = match added.zip(*removed) {
        _ if entry.folder => "folder".to_owned(),
        Some((added, removed)) => format!("+{added} -{removed}"),
        None => "binary".to_owned(),
    };
    let from = entry.from.as_ref().map(|from| format!("{from} -> ")).unwrap_or_default();
    text::one_line(&format!("{} {from}{} | {size}", entry.change, entry.path))
}

/// Colours one file's diff, and escapes the control characters that could hide a line from its reader.
pub fn for_terminal(diff: &str, has_colour: bool) -> String {
    const BOLD: u8 = 1;
    const RED: u8 = 31;
    const GREEN: u8 = 32;
    const CYAN: u8 = 36;
    let mut shown = String::new();
    let mut is_in_hunk = false;
    for line in diff.split_terminator('\n') {
        is_in_hunk |= line.starts_with("@@");
        let safe = line.split('\t').map(text::one_line).collect::<Vec<_>>().join("\t");
        let style = match line.bytes().next() {
            _ if !has_colour => None,
            _ if !is_in_hunk => Some(BOLD),
            Some(b'-') => Some(RED),
            Some(b'+') => Some(GREEN),
            Some(b'@') => Some(CYAN),
            _ => None,
        };
        shown += &match style {
            Some(code) => format!("\x1b[{code}m{safe}\x1b[0m\n"),
            None => format!("{safe}\n"),
        };
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heading_is_not_coloured_like_a_removed_line() {
        let shown = for_terminal("--- a/f\n@@ -1 +0,0 @@\n-old\n", true);
        assert_eq!(shown, "\x1b[1m--- a/f\x1b[0m\n\x1b[36m@@ -1 +0,0 @@\x1b[0m\n\x1b[31m-old\x1b[0m\n");
    }
}
