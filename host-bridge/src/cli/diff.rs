//! `vmtool diff`.

use std::error::Error;
use std::io::{self, IsTerminal, Write};

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use vmtool_base::output::Stream;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::journal::diff::{Diff, FileDiff};

use super::workspace::HistoryArguments;
use super::{Exit, block_on, print, print_notice};
use crate::remote::Link;
use crate::remote::task::{self, Task};

const MAX_REMOTE_LINE: u64 = 16 << 20;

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
    let query = task::Diff { call, stat, json };
    let is_set = |name| user.env.get(name).is_some_and(|value| !value.is_empty() && value != "0");
    let is_terminal = io::stdout().is_terminal();
    let style = match !is_set("NO_COLOR") && (is_terminal || is_set("CLICOLOR_FORCE")) {
        true => Style::Coloured,
        false if is_terminal => Style::Safe,
        false => Style::Exact,
    };
    if !history.remote.are_given() {
        return run_here(query, style, history, user);
    }
    let target = history.target(user)?;
    if stat || json || style == Style::Exact {
        return target.print(Task::Diff(query), tokio::io::empty());
    }
    block_on(async { print_styled(target.open(Task::Diff(query)).await?.0, style).await })
}

/// How a diff is printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// As it is, for a program.
    Exact,
    /// With its control characters escaped.
    Safe,
    /// Safe, and in colour.
    Coloured,
}

/// Prints the exact diff that the remote machine sends, which is not trusted to style it.
async fn print_styled(link: Link, style: Style) -> Exit {
    let (output, diff) = tokio::io::duplex(64 << 10);
    let print_lines = async move {
        let (mut diff, mut line) = (BufReader::new(diff), Vec::new());
        let mut styler = LineStyler::new(style == Style::Coloured);
        // A longer line is printed as several.
        while (&mut diff).take(MAX_REMOTE_LINE).read_until(b'\n', &mut line).await? > 0 {
            print(&styler.style(&String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line))))?;
            line.clear();
        }
        io::Result::Ok(())
    };
    let (code, printed) = tokio::join!(link.relay(tokio::io::empty(), output), print_lines);
    printed?;
    Ok(code?)
}

/// Shows a call of this machine's journal.
pub fn run_here(
    task::Diff { call, stat, json }: task::Diff,
    style: Style,
    history: HistoryArguments,
    user: User,
) -> Exit {
    let (store, _fork) = history.store(&user)?;
    let journal = store.open()?;
    let diff = Diff::of(&store, &journal, call.as_deref())?;
    if json {
        print_json(&diff, stat)?;
        return Ok(0);
    }
    let mut files = 0;
    let mut added = 0;
    let mut removed = 0;
    let remarks = diff.show_files(|file| {
        files += 1;
        added += file.added.unwrap_or(0);
        removed += file.removed.unwrap_or(0);
        let shown = if stat {
            stat_line(&file)
        } else if style == Style::Exact {
            file.diff
        } else {
            for_terminal(&file.diff, style == Style::Coloured)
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
    let mut styler = LineStyler::new(has_colour);
    diff.split_terminator('\n').map(|line| styler.style(line) + "\n").collect()
}

/// Does that for the lines of any number of files, one line at a time.
struct LineStyler {
    has_colour: bool,
    is_in_hunk: bool,
}

impl LineStyler {
    fn new(has_colour: bool) -> Self {
        Self { has_colour, is_in_hunk: false }
    }

    fn style(&mut self, line: &str) -> String {
        const BOLD: u8 = 1;
        const RED: u8 = 31;
        const GREEN: u8 = 32;
        const CYAN: u8 = 36;
        self.is_in_hunk = line.starts_with("@@") || (self.is_in_hunk && !line.starts_with("diff --git "));
        let safe = line.split('\t').map(text::one_line).collect::<Vec<_>>().join("\t");
        let code = match line.bytes().next() {
            _ if !self.has_colour => return safe,
            _ if !self.is_in_hunk => BOLD,
            Some(b'-') => RED,
            Some(b'+') => GREEN,
            Some(b'@') => CYAN,
            _ => return safe,
        };
        format!("\x1b[{code}m{safe}\x1b[0m")
    }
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
