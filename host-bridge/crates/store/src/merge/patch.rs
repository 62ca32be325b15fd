//! Shows a plan's changes line by line, in git's format.

use std::io::{self, Write};

use rustix::fs::FileType;
use serde::Serialize;
use similar::udiff::UnifiedHunkHeader;
use similar::{ChangeTag, DiffOp};
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::Overlay;

use super::item::{Action, Item};
use super::lines;
use super::plan::Plan;
use super::records::Records;
use super::report::{Diff, FileEntry, Review, escaped};
use super::version::{Files, Version};

/// How much text a [`Diff`] holds before it gives only the heading of each further file.
const MAX_DIFF_BYTES: usize = 16 << 20;
/// The largest held file that is shown although it has a NUL. A shell runs such a file all the same.
const MAX_SHOWN_BINARY: usize = 64 << 10;
const CONTEXT_LINES: usize = 3;

/// The diff of one entry of a [`Review`].
#[derive(Serialize)]
pub struct FilePatch {
    #[serde(flatten)]
    pub entry: FileEntry,
    /// The numbers of added and removed lines, which are null if the content is not shown.
    pub added: Option<usize>,
    pub removed: Option<usize>,
    /// The lines before the hunks, which are safe to print.
    #[serde(skip)]
    pub heading: String,
    /// The hunks with the file's own bytes, which are not.
    #[serde(skip)]
    pub hunks: Vec<u8>,
}

impl FilePatch {
    /// Returns the whole diff, with all escaped that could hide something from its reader.
    pub fn printable(&self) -> String {
        let mut text = self.heading.clone();
        for line in lines::split(&self.hunks) {
            let cells = line.strip_suffix(b"\n").unwrap_or(line).split(|byte| *byte == b'\t');
            text += &cells.map(escaped).collect::<Vec<_>>().join("\t");
            text.push('\n');
        }
        text
    }

    fn add_hunks(&mut self, old: &[u8], new: &[u8]) -> io::Result<()> {
        let [old, new] = [old, new].map(lines::split);
        let operations = lines::diff(&old, &new);
        let changes = || operations.iter().filter(|operation| !matches!(operation, DiffOp::Equal { .. }));
        self.added = Some(changes().map(|change| change.new_range().len()).sum());
        self.removed = Some(changes().map(|change| change.old_range().len()).sum());
        for hunk in similar::group_diff_ops(operations, CONTEXT_LINES).into_iter().filter(|hunk| !hunk.is_empty()) {
            writeln!(self.hunks, "{}", UnifiedHunkHeader::new(&hunk))?;
            for line in hunk.iter().flat_map(|operation| operation.iter_changes(&old, &new)) {
                self.hunks.push(match line.tag() {
                    ChangeTag::Equal => b' ',
                    ChangeTag::Delete => b'-',
                    ChangeTag::Insert => b'+',
                });
                self.hunks.extend(line.value());
                if !line.value().ends_with(b"\n") {
                    self.hunks.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
        Ok(())
    }
}

/// One side of a diff.
struct Side {
    version: Version,
    content: Option<Vec<u8>>,
}

impl Side {
    fn describe(&self) -> String {
        let hash = self.version.sha256.as_ref().map(|hash| format!(", SHA-256 {}", escaped(hash.as_bytes())));
        format!("{} bytes{}", self.version.size, hash.unwrap_or_default())
    }
}

/// Makes the diffs of one plan.
pub struct Patcher<'p> {
    pub plan: &'p Plan,
    pub share: &'p mut LocalShare,
    pub overlay: &'p Overlay,
    /// A fork's changes are shown against their bases. Held changes have no records, and are shown as what would happen to
    /// the workspace's files.
    pub records: Option<&'p Records>,
}

impl Patcher<'_> {
    /// Returns the diff of one entry of the plan's review.
    pub fn patch(&mut self, entry: &FileEntry) -> FilePatch {
        let (old, new) = (entry.from.as_ref().unwrap_or(&entry.path), &entry.path);
        let heading = format!("diff --git a/{old} b/{new}\n");
        let mut patch = FilePatch { entry: entry.clone(), added: None, removed: None, heading, hunks: Vec::new() };
        match entry.item.and_then(|index| self.plan.items.get(index)) {
            None if entry.from.is_some() => patch.heading += &format!("rename from {old}\nrename to {new}\n"),
            None => patch.heading += "Not shown: git ignores it, and both sides have changed it\n",
            Some(item) if item.is_unreadable => patch.heading += "Not shown: it is secret or unreadable\n",
            Some(item) => {
                if let Err(error) = self.fill(&mut patch, item) {
                    patch.heading += &format!("Not shown: {error}\n");
                }
            }
        }
        patch
    }

    /// Returns the diffs of all entries of the plan's `review` as one text.
    pub fn collect(&mut self, review: Review) -> Diff {
        let mut text = String::new();
        for entry in &review.files {
            text += &if text.len() > MAX_DIFF_BYTES {
                format!(
                    "diff --git a/{0} b/{0}\nNot shown: the diff is too long; ask for this file alone\n",
                    entry.path
                )
            } else {
                self.patch(entry).printable()
            };
        }
        Diff { review, text }
    }

    fn sides(&mut self, item: &Item) -> io::Result<[Option<Side>; 2]> {
        let old = match (self.records, &item.base, &item.ours) {
            (Some(records), Some(base), _) => {
                Some(Side { version: base.clone(), content: item.base_content(self.overlay, records, self.share)? })
            }
            (None, _, Some(ours)) => {
                Some(Side { version: ours.clone(), content: self.share.content(item.place(), ours)? })
            }
            _ => None,
        };
        let Some(theirs) = &item.theirs else { return Ok([old, None]) };
        let with_permissions = |permissions| Version { mode: theirs.mode & !0o777 | permissions, ..theirs.clone() };
        let new = match (&item.action, self.records, &old) {
            (Action::Write { permissions, combined: Some(combined) }, None, _) => {
                Side { version: with_permissions(*permissions).with_content(combined), content: Some(combined.clone()) }
            }
            (Action::SetPermissions(permissions), None, Some(old)) => Side {
                version: Version { mode: with_permissions(*permissions).mode, ..old.version.clone() },
                content: old.content.clone(),
            },
            (action, ..) => Side {
                version: match action {
                    Action::Write { permissions, .. } if self.records.is_none() => with_permissions(*permissions),
                    _ => theirs.clone(),
                },
                content: self.overlay.content(&item.path, theirs)?,
            },
        };
        if new.content.is_none() && !new.version.is_large() && new.version.sha256.is_some() {
            return Err(io::Error::other("it is being changed; look again"));
        }
        Ok([old, Some(new)])
    }

    fn fill(&mut self, patch: &mut FilePatch, item: &Item) -> io::Result<()> {
        let [old, new] = self.sides(item)?;
        patch.heading += &match [&old, &new].map(|side| side.as_ref().map(|side| side.version.mode)) {
            [None, Some(mode)] => format!("new file mode {mode:06o}\n"),
            [Some(mode), None] => format!("deleted file mode {mode:06o}\n"),
            [Some(before), Some(after)] if before != after => format!("old mode {before:06o}\nnew mode {after:06o}\n"),
            _ => String::new(),
        };
        let is_held = self.records.is_none();
        match new.as_ref().map(|new| new.version.kind()) {
            Some(FileType::Symlink) if is_held => {
                patch.heading +=
                    "This is a symlink: your machine will obey whatever its target holds, which is not shown\n";
            }
            Some(FileType::Fifo | FileType::Socket) => patch.heading += "This is a FIFO or a socket\n",
            _ => {}
        }
        if old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.version.has_content_of(&new.version)) {
            (patch.added, patch.removed) = (Some(0), Some(0));
            return Ok(());
        }

        let path = &patch.entry.path;
        let old_name = if old.is_some() { format!("a/{path}") } else { "/dev/null".to_owned() };
        let new_name = if new.is_some() { format!("b/{path}") } else { "/dev/null".to_owned() };
        let [old_text, new_text] = [&old, &new].map(|side| match side {
            Some(side) if matches!(side.version.kind(), FileType::RegularFile | FileType::Symlink) => side
                .content
                .as_deref()
                .filter(|content| lines::is_text(content) || (is_held && content.len() <= MAX_SHOWN_BINARY)),
            _ => Some(&[][..]),
        });
        if !old_text.zip(new_text).is_some_and(|(old, new)| lines::is_text(old) && lines::is_text(new)) {
            let [before, after] = [&old, &new].map(|side| side.as_ref().map_or("nothing".to_owned(), Side::describe));
            patch.heading += &format!("Binary or large files {old_name} ({before}) and {new_name} ({after}) differ\n");
        }
        // What is to arrive is shown even if the old content cannot be.
        let Some((old_text, new_text)) = old_text.or(is_held.then_some(&[])).zip(new_text) else { return Ok(()) };
        patch.add_hunks(old_text, new_text)?;
        if !patch.hunks.is_empty() {
            patch.heading += &format!("--- {old_name}\n+++ {new_name}\n");
        }
        Ok(())
    }
}
