//! What a merge would do or has done. Every text is safe to print. Programs read the JSON, so fields may only be added.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use serde::Serialize;
use vmtool_base::text;

use crate::branches::Branch;

/// The most lines in one list of [`MergeReport::describe`].
const MAX_LISTED: usize = 20;

/// What becomes of one change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It arrives as it is.
    Applied,
    /// It arrives together with the user's change to the same file.
    Combined,
    /// It is a guarded file, and becomes a held change.
    Held,
    /// It would revert the user's work, so the user's file stays.
    Kept,
    /// Both sides have changed a path that git ignores, so all of that path is left out.
    Ignored,
    /// A rule or an error keeps it out. It stays unmerged.
    Refused,
    /// It contradicts the user's change, so nothing at all is merged.
    Conflict,
}

/// One changed file or folder.
#[derive(Debug, Clone, Serialize)]
pub struct FileEntry {
    /// The path in the workspace. It selects this entry even if characters in it have been escaped.
    pub path: String,
    /// `created`, `changed`, `deleted` or `renamed`.
    pub change: &'static str,
    /// The old path of a renamed folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    pub folder: bool,
    pub outcome: Outcome,
    /// Why it does not simply arrive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The index of the plan's item that it describes, if it describes one.
    #[serde(skip)]
    pub(super) item: Option<usize>,
}

/// The changes of a fork that have not been merged, or a workspace's held changes.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Review {
    /// The changes, sorted by path.
    pub files: Vec<FileEntry>,
    pub branches: Vec<Branch>,
    /// What stays in the fork's repositories, such as stashes.
    pub left_behind: Vec<String>,
    /// Whether commits are among that, because they could not be brought.
    pub has_lost_commits: bool,
    /// Identifies all that would arrive, so that nothing else does after the user has agreed.
    pub digest: String,
}

/// A [`Review`] with the changes line by line.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Diff {
    #[serde(flatten)]
    pub review: Review,
    /// The diff in git's format, with the characters escaped that could hide something from its reader.
    pub text: String,
}

/// The result of a merge, or of accepting held changes.
#[derive(Debug, Clone, Default, Serialize)]
pub struct MergeReport {
    #[serde(flatten)]
    pub review: Review,
    /// False if nothing was changed, because of a conflict or because it was a dry run.
    pub done: bool,
    /// The call to pass to `undo --to`, if it has changed something and kept a journal.
    pub call: Option<String>,
    /// The journal's summary of that call.
    pub receipt: Option<String>,
}

impl Outcome {
    /// Whether the change reaches the workspace.
    pub fn arrives(self) -> bool {
        matches!(self, Self::Applied | Self::Combined)
    }
}

impl FileEntry {
    /// The path, with the old one of a renamed folder, and a slash after a folder.
    pub fn name(&self) -> String {
        let slash = if self.folder { "/" } else { "" };
        let from = self.from.as_ref().map(|from| format!("{from}{slash} -> ")).unwrap_or_default();
        format!("{from}{}{slash}", self.path)
    }
}

impl Review {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.branches.is_empty()
    }

    pub fn has_conflicts(&self) -> bool {
        self.has(Outcome::Conflict)
    }

    pub fn has(&self, outcome: Outcome) -> bool {
        self.files.iter().any(|file| file.outcome == outcome)
    }

    /// Returns a line for each change that arrives, and for each branch. If there are more than `limit`, the fullest
    /// folders get one line each.
    pub fn arrivals(&self, limit: usize) -> Vec<String> {
        let files: Vec<_> = self.files.iter().filter(|file| file.outcome.arrives()).collect();
        let folded = folders_to_fold(files.iter().map(|file| &*file.path), limit);
        let mut lines = Vec::new();
        let mut last_folder = None;
        for file in files {
            match folded.get_key_value(top_folder(&file.path)) {
                Some((folder, _)) if last_folder == Some(folder) => {}
                Some((folder, count)) => {
                    last_folder = Some(folder);
                    lines.push(format!("{} in {folder}/", text::count(*count, "change")));
                }
                None if file.outcome == Outcome::Combined => {
                    lines.push(format!("{} {} (combined with your changes)", file.change, file.name()));
                }
                None => lines.push(format!("{} {}", file.change, file.name())),
            }
        }
        lines.extend(self.branches.iter().map(|branch| format!("branch {branch}")));
        lines
    }

    /// Returns a paragraph for each kind of change that does not arrive, with at most `limit` paths in each.
    pub fn exceptions(&self, limit: usize) -> Vec<String> {
        let headings = [
            (Outcome::Held, "held for your review, which 'vmtool held diff' shows"),
            (Outcome::Kept, "kept as you have them"),
            (Outcome::Ignored, "kept as you have them, since git ignores them and both sides have changed them"),
            (Outcome::Refused, "left out"),
            (Outcome::Conflict, "in conflict"),
        ];
        let paragraph = |(outcome, heading): (Outcome, &str)| {
            let files: Vec<_> = self.files.iter().filter(|file| file.outcome == outcome).collect();
            let mut paragraph = format!("{heading}:");
            for file in files.iter().take(limit) {
                let reason = file.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                write!(paragraph, "\n  {}{reason}", file.name()).ok()?;
            }
            if files.len() > limit {
                write!(paragraph, "\n  and {} more", files.len() - limit).ok()?;
            }
            (!files.is_empty()).then_some(paragraph)
        };
        let left_behind = (!self.left_behind.is_empty())
            .then(|| format!("of the fork's repository:\n  {}", self.left_behind.join("\n  ")));
        headings.into_iter().filter_map(paragraph).chain(left_behind).collect()
    }
}

impl MergeReport {
    /// Says in one line what has happened.
    pub fn summary(&self) -> String {
        if self.review.has_conflicts() {
            return "Nothing was changed. To go on, name the other paths, or make the two sides agree.".to_owned();
        }
        let count = self.review.files.iter().filter(|file| file.outcome.arrives()).count();
        let changes = text::count(count + self.review.branches.len(), "change");
        match (&self.receipt, self.done) {
            _ if self.review.is_empty() => "There is nothing to merge.".to_owned(),
            (Some(receipt), _) => format!("Applied {changes}: {receipt}."),
            (None, true) => format!("Applied {changes}."),
            (None, false) => format!("Would apply {changes}."),
        }
    }

    /// Says in a few lines what has happened, and what has not arrived.
    pub fn describe(&self) -> String {
        let branches = self.review.branches.iter().filter(|_| self.done).map(|branch| format!("branch {branch}"));
        let lines = [self.summary()].into_iter().chain(branches).chain(self.review.exceptions(MAX_LISTED));
        lines.collect::<Vec<_>>().join("\n")
    }
}

/// Formats a path for people.
pub fn shown(path: &Path) -> String {
    escaped(path.as_os_str().as_encoded_bytes())
}

/// Escapes the bytes that are not UTF-8, and the characters that control a terminal or that a reader cannot see.
pub fn escaped(bytes: &[u8]) -> String {
    let is_invisible = |character: char| {
        matches!(character, '\u{ad}' | '\u{61c}' | '\u{180e}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
            | '\u{e0000}'..='\u{e01ef}')
    };
    let mut shown = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in text::one_line(chunk.valid()).chars() {
            if is_invisible(character) {
                shown.extend(character.escape_unicode());
            } else {
                shown.push(character);
            }
        }
        shown += &chunk.invalid().escape_ascii().to_string();
    }
    shown
}

/// Returns the folder at the top of the workspace that holds `path`, or `""` if it is at the top itself.
pub fn top_folder(path: &str) -> &str {
    path.split_once('/').map_or("", |(folder, _)| folder)
}

/// Chooses the top folders to show as one line each, so that a list of `paths` has about `limit` lines. Returns them
/// with their numbers of paths.
pub fn folders_to_fold<'p>(paths: impl Iterator<Item = &'p str>, limit: usize) -> BTreeMap<&'p str, usize> {
    let mut counts = BTreeMap::<_, usize>::new();
    for path in paths {
        *counts.entry(top_folder(path)).or_default() += 1;
    }
    // No folding can shorten the list of the files at the top.
    counts.remove("");
    let mut lines: usize = counts.values().sum();
    let mut fullest: Vec<_> = counts.into_iter().collect();
    fullest.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let is_needed = |(_, count): &(&str, usize)| {
        let is_needed = lines > limit && *count > 1;
        lines -= count - 1;
        is_needed
    };
    fullest.into_iter().take_while(is_needed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_invisible_is_shown_as_it_is() {
        assert_eq!(escaped("é\x1b\u{202e}\u{200b}\u{e0041}".as_bytes()), r"é\u{1b}\u{202e}\u{200b}\u{e0041}");
        assert_eq!(escaped(b"a\xffb"), r"a\xffb");
    }

    #[test]
    fn only_the_fullest_folders_are_folded() {
        let paths = ["a", "big/1", "big/2", "big/x/3", "src/1", "src/2"];
        assert_eq!(folders_to_fold(paths.into_iter(), 3), [("big", 3)].into());
        assert!(folders_to_fold(paths.into_iter(), 5).is_empty());
    }
}
