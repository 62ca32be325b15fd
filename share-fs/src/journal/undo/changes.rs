//! Lists the net changes between the two versions of a [`ShadowTree`].
//!
//! The changes are described forwards in time. So the wanted version is "before", and the present one is "after".

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::shadow_tree::{ContentSource, FileId, FileVersion, ROOT, ShadowEntry, ShadowTree, When};

/// How a path has changed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum FileChangeKind {
    Created,
    Changed,
    Deleted,
    /// The file was moved here from this path. It may have been changed too.
    Renamed(PathBuf),
}

/// A file as it was before a change, or after it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DiffSide(pub(super) FileVersion);

impl DiffSide {
    /// Returns the file's mode, including its type bits.
    pub fn mode(&self) -> u32 {
        self.0.state.mode
    }

    /// Returns the file's size in bytes.
    pub fn size(&self) -> u64 {
        self.0.state.size
    }
}

/// One path's net change.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct FileChange {
    /// The absolute path on the host.
    pub path: PathBuf,
    pub kind: FileChangeKind,
    pub before: Option<DiffSide>,
    pub after: Option<DiffSide>,
}

impl FileChange {
    /// Returns whether the change involves only a folder.
    pub fn is_folder(&self) -> bool {
        self.before.iter().chain(&self.after).all(|side| side.0.state.is_folder())
    }
}

/// Returns whether a file has changed between two of its versions.
fn differ(one: &FileVersion, other: &FileVersion) -> bool {
    let owners = [one, other].map(|version| (version.state.uid, version.state.gid));
    // A saved copy counts as different, since only a comparison of the bytes could show that it is not.
    !one.state.looks_like(&other.state)
        || owners[0] != owners[1]
        || (one.source != other.source && other.source != ContentSource::None)
}

/// Returns the changes, sorted by path. A renamed folder is one change, whatever it contains.
pub fn between(tree: &ShadowTree<'_>) -> Vec<FileChange> {
    let after = tree.list(When::Present);
    let before = tree.list(When::Wanted);
    let ids = |side: &[ShadowEntry]| side.iter().map(|entry| entry.id).chain([ROOT]).collect::<HashSet<_>>();
    let ids_after = ids(&after);
    let ids_before = ids(&before);
    // Whether an entry names the same file in both versions, in a folder that exists in both.
    let stays = |entry: &ShadowEntry| {
        tree.is_unchanged(&entry.location)
            && ids_after.contains(&entry.location.0)
            && ids_before.contains(&entry.location.0)
    };
    // The earlier names that have yet to be matched with later ones. Those that remain were deleted.
    let mut unmatched: BTreeMap<&Path, FileId> =
        before.iter().filter(|entry| !stays(entry)).map(|entry| (&*entry.path, entry.id)).collect();
    let mut origins: HashMap<FileId, &Path> = unmatched.iter().map(|(path, id)| (*id, *path)).collect();
    let old = |id: FileId| &tree.files[id].wanted;
    let new = |id: FileId| &tree.files[id].present;
    let change = |path: &Path, kind, before: Option<FileId>, after: Option<FileId>| FileChange {
        path: path.to_owned(),
        kind,
        before: before.map(|id| DiffSide(old(id).clone())),
        after: after.map(|id| DiffSide(new(id).clone())),
    };

    let mut changes = Vec::new();
    let mut arrived = Vec::new();
    for entry @ ShadowEntry { id, path, .. } in &after {
        if stays(entry) && differ(new(*id), old(*id)) {
            changes.push(change(path, FileChangeKind::Changed, Some(*id), Some(*id)));
        }
    }
    for ShadowEntry { id, path, .. } in after.iter().filter(|entry| !stays(entry)) {
        match origins.remove(id).filter(|origin| origin != path) {
            Some(origin) => {
                changes.push(change(
                    path,
                    FileChangeKind::Renamed(origin.to_owned()),
                    unmatched.remove(origin),
                    Some(*id),
                ));
            }
            None => arrived.push((path, *id)),
        }
    }
    // A file that takes the path of an earlier one counts as a change of that path.
    for (path, id) in arrived {
        let is_folder = |version: &FileVersion| version.state.is_folder();
        match unmatched.get(&**path).copied().filter(|gone| is_folder(old(*gone)) == is_folder(new(id))) {
            Some(gone) => {
                unmatched.remove(&**path);
                if !is_folder(new(id)) && (gone != id || differ(new(id), old(id))) {
                    changes.push(change(path, FileChangeKind::Changed, Some(gone), Some(id)));
                }
            }
            None => changes.push(change(path, FileChangeKind::Created, None, Some(id))),
        }
    }
    changes.extend(unmatched.into_iter().map(|(path, id)| change(path, FileChangeKind::Deleted, Some(id), None)));
    changes.sort_by(|one, other| (&one.path, one.after.is_some()).cmp(&(&other.path, other.after.is_some())));
    changes
}
