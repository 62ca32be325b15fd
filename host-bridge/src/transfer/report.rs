//! What a transfer has done, and how that is told to the user.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vmtool_base::text;

use super::listing::{FileState, RelativePath};
use super::plan::{Change, ChangeOutcome};

/// The most paths that are listed under one heading.
const MAX_LISTED: usize = 20;

/// What a transfer has done, or would do in a dry run.
#[derive(Default)]
pub struct TransferReport {
    /// The remote workspace. The remote end chose this text, so it is not safe to print.
    pub remote_folder: PathBuf,
    pub done: Vec<Change>,
    /// The paths that were left as they are, although the sender has changed them.
    pub skipped: Vec<(RelativePath, ChangeOutcome)>,
    /// The paths that the sender may not or cannot read, each with the reason.
    pub withheld: Vec<(RelativePath, String)>,
    /// The guarded paths whose changes wait for the user.
    pub held: BTreeSet<PathBuf>,
    /// The journal's summary of what a download has changed.
    pub receipt: Option<String>,
}

impl TransferReport {
    /// Adds what an earlier transfer has done, except at the paths that this one has changed again.
    pub fn add_earlier(&mut self, earlier: Self) {
        let changed_again: BTreeSet<_> = self.done.iter().map(|change| change.path.clone()).collect();
        self.done.extend(earlier.done.into_iter().filter(|change| !changed_again.contains(&change.path)));
        self.held.extend(earlier.held);
    }

    /// Returns the paths of the files that were copied, and of those that were removed, safe to print. Folders are left out.
    pub fn copied_and_removed(&self) -> (Vec<String>, Vec<String>) {
        let is_file =
            |change: &&Change| change.wanted.as_ref().or(change.expected.as_ref()) != Some(&FileState::Folder);
        let (copied, removed): (Vec<_>, Vec<_>) =
            self.done.iter().filter(is_file).partition(|change| change.wanted.is_some());
        let paths = |changes: Vec<&Change>| changes.iter().map(|change| printable(&change.path)).collect();
        (paths(copied), paths(removed))
    }

    /// Returns a paragraph for each kind of path that has not arrived. `cure` is what to do about a conflict.
    pub fn exceptions(&self, cure: &str) -> Vec<String> {
        let with_reason = |path: &RelativePath, why: &str| format!("{}: {}", printable(path), text::excerpt(why));
        let withheld = self.withheld.iter().map(|(path, why)| with_reason(path, why)).collect();
        let mut conflicts = Vec::new();
        let mut refusals = Vec::new();
        for (path, outcome) in &self.skipped {
            match outcome {
                ChangeOutcome::Refused(why) => refusals.push(with_reason(path, why)),
                _ => conflicts.push(printable(path)),
            }
        }
        let held = self.held.iter().map(|path| printable(path)).collect();
        let paragraphs = [
            paragraph("not sent, because they are secret or unreadable", withheld),
            paragraph("held until you accept them; 'vmtool held diff' shows them", held),
            paragraph("refused", refusals),
            paragraph(&format!("changed on both machines, and left as they are; {cure}"), conflicts),
        ];
        paragraphs.into_iter().flatten().collect()
    }
}

fn printable(path: &Path) -> String {
    text::one_line(&path.to_string_lossy())
}

/// Returns the first few `lines` under `heading`, or `None` if there are none.
fn paragraph(heading: &str, mut lines: Vec<String>) -> Option<String> {
    if lines.len() > MAX_LISTED {
        let more = lines.len() - MAX_LISTED;
        lines.truncate(MAX_LISTED);
        lines.push(format!("and {more} more"));
    }
    (!lines.is_empty()).then(|| format!("{heading}:\n  {}", lines.join("\n  ")))
}
