//! Decides what a transfer changes, from the two ends' listings and the record of what both had before.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vmtool_share_fs::git_index;

use super::listing::{FileState, Listing, RelativePath};

/// What became of one change at the receiving end.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ChangeOutcome {
    Done,
    /// The receiver has changed it too.
    Conflict,
    Refused(String),
}

/// One change to the receiver's workspace. In both states, `None` means that nothing is at the path.
#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    #[serde(rename = "place")]
    pub path: RelativePath,
    /// The change is made only if the receiver still has this.
    pub expected: Option<FileState>,
    pub wanted: Option<FileState>,
}

/// Sets the state of `path` in `listing`, or removes the path if there is none.
pub fn set_state(listing: &mut Listing, path: &RelativePath, state: Option<&FileState>) {
    match state {
        Some(state) => listing.insert(path.clone(), state.clone()),
        None => listing.remove(path),
    };
}

/// Returns the changes, in the order in which to make them, and the paths that have to be skipped. `base` holds what both
/// ends had before, and is updated with the paths at which they are equal already.
pub fn plan(
    sender: &Listing,
    receiver: &Listing,
    base: &mut Listing,
    is_forced: bool,
) -> (Vec<Change>, Vec<(RelativePath, ChangeOutcome)>) {
    let mut changes = Vec::new();
    let mut skipped = Vec::new();
    for path in sender.keys().chain(base.keys()).cloned().collect::<BTreeSet<_>>() {
        let wanted = sender.get(&path);
        let present = receiver.get(&path);
        let before = base.get(&path);
        // Two split indexes that stage the same can need different shared indexes. So each end gets all of the other's,
        // and only its own git expires them.
        let is_shared_index = git_index::is_shared(&path)
            && RelativePath::new(path.with_file_name("index")).is_some_and(|index| sender.contains_key(&index));
        match present {
            _ if wanted.is_some_and(|state| !state.is_transferable()) => {}
            _ if wanted == present => set_state(base, &path, wanted),
            _ if is_shared_index && wanted.is_none() => {}
            // Only the receiver has changed it.
            _ if wanted == before && !is_forced && !is_shared_index => {}
            Some(FileState::Ignored) if matches!(wanted, None | Some(FileState::Folder)) => {}
            Some(FileState::Ignored) => skipped
                .push((path, ChangeOutcome::Refused("the ignore files at the destination exclude it".to_owned()))),
            Some(FileState::Withheld(why)) => skipped.push((path, ChangeOutcome::Refused(why.clone()))),
            // Restoring what the receiver has deleted loses nothing, so deleting a file is the way to resolve its
            // conflict.
            _ if present == before || present.is_none() || is_forced => {
                changes.push(Change { path, expected: present.cloned(), wanted: wanted.cloned() })
            }
            _ => skipped.push((path, ChangeOutcome::Conflict)),
        }
    }
    // One conflict in a git directory holds all of it back, because a mix of two histories would be corrupt.
    let is_conflict = |(_, outcome): &&(RelativePath, ChangeOutcome)| *outcome == ChangeOutcome::Conflict;
    let diverged: BTreeSet<_> = skipped.iter().filter(is_conflict).filter_map(|(path, _)| path.git_folder()).collect();
    let is_unaffected = |path: &RelativePath| path.git_folder().is_none_or(|folder| !diverged.contains(&folder));
    changes.retain(|change| is_unaffected(&change.path));
    skipped.retain(|(path, _)| is_unaffected(path));
    skipped.extend(diverged.into_iter().map(|folder| (folder, ChangeOutcome::Conflict)));
    (in_order(changes), skipped)
}

/// Sorts the changes so that a transfer which is cut short has removed nothing early, and has left no git ref without
/// its objects.
///
/// First come the removals that make room for an addition, then new folders, git's objects and other files, and last
/// the remaining removals, children before parents.
fn in_order(changes: Vec<Change>) -> Vec<Change> {
    let (mut additions, mut removals): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| change.wanted.is_some());
    additions.sort_by_key(|change| (change.wanted != Some(FileState::Folder), !change.path.is_git_object()));
    removals.reverse();
    let replaced_folders: BTreeSet<_> = additions
        .iter()
        .filter(|change| change.expected == Some(FileState::Folder))
        .map(|change| change.path.to_path_buf())
        .collect();
    let (in_the_way, rest): (Vec<_>, Vec<_>) = removals
        .into_iter()
        .partition(|change| change.path.ancestors().any(|folder| replaced_folders.contains(folder)));
    in_the_way.into_iter().chain(additions).chain(rest).collect()
}
