//! Lists what an undo does to the files. A long list is summed up by folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use vmtool_base::text;
use vmtool_share_fs::journal::{FileChange, FileChangeKind};

use super::{JournalStore, summary};

/// Folders are summed up, the largest first, until the list has at most this many lines.
const MAX_LINES: usize = 100;

/// The changes that one line stands for.
struct Group<'c> {
    /// The folder that they are in, or the path of a single change.
    path: PathBuf,
    changes: Vec<&'c FileChange>,
    /// Whether they are only the entries of `path` itself, because its subfolders have their own groups.
    is_flat: bool,
}

impl<'c> Group<'c> {
    /// Splits it into its subfolders and the rest, or a flat group into single changes.
    fn split(&self) -> Vec<Self> {
        if self.is_flat {
            let single =
                |change: &&'c FileChange| Self { path: change.path.clone(), changes: vec![change], is_flat: true };
            return self.changes.iter().map(single).collect();
        }
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for change in &self.changes {
            let subfolder = change.path.ancestors().skip(1).find(|folder| folder.parent() == Some(&self.path));
            parts.entry(subfolder).or_default().push(*change);
        }
        let group = |(subfolder, changes): (Option<&Path>, _)| Self {
            path: subfolder.unwrap_or(&self.path).to_owned(),
            changes,
            is_flat: subfolder.is_none(),
        };
        parts.into_iter().map(group).collect()
    }

    /// Describes it as in `remove 12 files, restore 1 file in src`.
    fn describe(&self, store: &JournalStore) -> String {
        if let [change] = self.changes[..] {
            return describe_change(store, change);
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for change in &self.changes {
            *counts.entry(verb_for(change)).or_default() += 1;
        }
        let parts: Vec<_> =
            counts.iter().map(|(verb, count)| format!("{verb} {}", text::count(*count, "file"))).collect();
        format!("{} in {}", parts.join(", "), store.display_path(&self.path))
    }
}

fn verb_for(change: &FileChange) -> &'static str {
    match change.kind {
        FileChangeKind::Created => "remove",
        FileChangeKind::Changed => "revert",
        FileChangeKind::Deleted => "restore",
        FileChangeKind::Renamed(_) => "move back",
    }
}

fn describe_change(store: &JournalStore, change: &FileChange) -> String {
    let path = store.display_path(&change.path);
    match &change.kind {
        FileChangeKind::Renamed(from) => format!("move {path} back to {}", store.display_path(from)),
        _ => format!("{} {path}", verb_for(change)),
    }
}

/// Returns the lines that say how an undo reverses `changes`, in the order of their paths.
pub fn describe(store: &JournalStore, changes: &[FileChange]) -> Vec<String> {
    let changes = summary::without_implied_folders(changes);
    if changes.len() <= MAX_LINES {
        return changes.into_iter().map(|change| describe_change(store, change)).collect();
    }
    let mut pending = vec![Group { path: "/".into(), changes, is_flat: false }];
    let mut lines = Vec::new();
    // The smallest group is split first, so that the few files which matter are named.
    while let Some(group) = pending.pop() {
        let is_whole = group.changes.len() == 1 || (!group.is_flat && summary::is_filled_by_tools(store, &group.path));
        let parts = if is_whole { Vec::new() } else { group.split() };
        let holds_workspace = !group.is_flat && store.workspace.starts_with(&group.path);
        let fits = parts.len() == 1 || lines.len() + pending.len() + parts.len() <= MAX_LINES || holds_workspace;
        if is_whole || !fits {
            lines.push((group.changes.first().map(|first| &first.path), group.describe(store)));
        } else {
            pending.extend(parts);
            pending.sort_by_key(|group| std::cmp::Reverse(group.changes.len()));
        }
    }
    lines.sort();
    lines.into_iter().map(|(_, line)| line).collect()
}
