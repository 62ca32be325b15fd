//! What the commands for forks and for held changes share: their paths, and how they print changes.

use std::error::Error;
use std::io::{self, IsTerminal};
use std::path::{Component, Path, PathBuf};

use serde::Serialize;
use vmtool_base::text;
use vmtool_base::user::{User, canonical_so_far};
use vmtool_settings::{Options, Purpose, Settings};
use vmtool_store::merge::{MergeReport, Outcome, Review};

use super::{Exit, print, print_notice};

/// The most lines of each list, unless all are asked for.
pub const MAX_LINES: usize = 40;
/// The exit code if something has not arrived that should have, or if the user declines.
pub const NOT_DONE: u8 = 1;

/// Returns the settings with which `workspace` is changed.
pub fn settings_of(workspace: &Path, user: User) -> Result<Settings, Box<dyn Error>> {
    Ok(Settings::resolve(&Options::without_vm(Some(workspace.to_owned()), None), user, Purpose::Transfer)?)
}

/// Makes `paths` relative to `workspace`. A relative one starts at the current folder if that is in the workspace, and
/// otherwise at the workspace.
pub fn workspace_paths(workspace: &Path, paths: &[PathBuf]) -> Result<Vec<PathBuf>, String> {
    let here = std::env::current_dir().ok().filter(|here| here.starts_with(workspace));
    let relative = |given: &PathBuf| {
        let mut path = here.clone().unwrap_or_else(|| workspace.to_owned());
        for component in given.components() {
            if component == Component::ParentDir {
                path.pop();
            } else {
                path.push(component);
            }
        }
        // Symlinks are resolved only to find the workspace, since a change can be about one.
        let mut tops = path.ancestors().filter(|folder| canonical_so_far(folder) == workspace);
        let inside = tops.by_ref().last().and_then(|top| path.strip_prefix(top).ok());
        inside.map(Path::to_owned).ok_or_else(|| {
            format!("{} is outside the workspace {}", text::one_line(&given.to_string_lossy()), workspace.display())
        })
    };
    paths.iter().map(relative).collect()
}

pub fn print_json(value: &impl Serialize) -> Result<(), Box<dyn Error>> {
    Ok(print(&text::escape_in_json(&serde_json::to_string(value)?))?)
}

/// Whether a diff on standard output is coloured.
pub fn has_colour(user: &User) -> bool {
    let is_set = |name| user.env.get(name).is_some_and(|value| !value.is_empty() && value != "0");
    !is_set("NO_COLOR") && (io::stdout().is_terminal() || is_set("CLICOLOR_FORCE"))
}

/// Prints the diffs of some files, which must be safe to print.
pub fn print_diff(diff: &str, has_colour: bool) -> io::Result<()> {
    let mut starts: Vec<_> = diff.match_indices("\ndiff --git ").map(|(index, _)| index + 1).collect();
    starts.push(diff.len());
    let mut start = 0;
    for end in starts.into_iter().filter(|end| *end > 0) {
        print(super::diff::for_terminal(&diff[start..end], has_colour).trim_end_matches('\n'))?;
        start = end;
    }
    Ok(())
}

/// Lists, on standard error, the changes that do not arrive.
pub fn print_exceptions(review: &Review, limit: usize) {
    for paragraph in review.exceptions(limit) {
        print_notice(&paragraph);
    }
}

/// Prints the outcome of a merge or of an accept, and returns the exit code. `cure` is what to do about a conflict.
pub fn print_report(report: &MergeReport, is_json: bool, limit: usize, cure: &str) -> Exit {
    let review = &report.review;
    if is_json {
        print_json(report)?;
    } else if review.has_conflicts() {
        print_exceptions(review, limit);
        print_notice(&format!("nothing was changed; {cure}"));
    } else {
        print(&report.summary())?;
        if let Some(call) = &report.call {
            print(&format!("To take this back: vmtool undo --to {call}"))?;
        }
        print_exceptions(review, limit);
    }
    let is_incomplete = review.has_conflicts() || review.has(Outcome::Refused) || review.has_lost_commits;
    Ok(if is_incomplete { NOT_DONE } else { 0 })
}
