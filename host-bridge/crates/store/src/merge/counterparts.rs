//! Pairs the overlay's changes with the workspace's files, one change for each file.
//!
//! The overlay describes its changes against the workspace as it first saw it. Earlier merges have rearranged that since, so
//! a path that the fork has deleted may now hold another file, and a file that a merge has made may have no entry.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::path::Path;

use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::{Change, Overlay};

use super::moves::Moves;
use super::records::Records;
use crate::journal::summary::is_in_git_folder;

const MAX_REPOSITORY_FILES: usize = 1_000_000;

/// Gives the entries in the folders of `lost` moves their places. The user has removed such a folder, or has made the
/// same move, so only the other `moves` are left to make.
pub fn skip_lost_moves(entries: &mut [Change], moves: &Moves, lost: &Moves) {
    for change in entries {
        if lost.group_around(&change.path).is_some() && lost.origin(&change.path) == change.host_path {
            change.host_path = moves.origin(&change.path);
        }
    }
}

/// Returns an entry for each file in the git folders that a killed or partial merge has begun. The overlay lists nothing in a
/// git folder that the workspace has.
pub fn unfinished_repositories(records: &Records, moves: &Moves, overlay: &Overlay) -> io::Result<Vec<Change>> {
    let mut entries = Vec::new();
    let mut paths: Vec<_> = records.unfinished_repositories.iter().map(|path| moves.destination(path)).collect();
    while let Some(path) = paths.pop() {
        let Some(info) = overlay.info(&path)? else { continue };
        if info.is_folder() {
            paths.extend(overlay.names_in(&path)?.into_iter().map(|name| path.join(name)));
        }
        if entries.len() + paths.len() > MAX_REPOSITORY_FILES {
            return Err(io::Error::other("a repository in it has too many files"));
        }
        entries.push(Change { host_path: moves.origin(&path), path, base: None, new: Some(info) });
    }
    Ok(entries)
}

/// Returns `entries` with at most one for each path of the workspace, sorted by path.
pub fn pair(
    entries: Vec<Change>,
    moves: &Moves,
    records: &Records,
    overlay: &Overlay,
    share: &mut LocalShare,
) -> Vec<Change> {
    let mut paired = Vec::new();
    let mut by_host_path = HashMap::new();
    for mut change in entries {
        let Some(host_path) = change.host_path.clone() else {
            paired.push(change);
            continue;
        };
        if records.get(&host_path).is_none() {
            change.base.take_if(|base| records.has_merged(base, &change.path));
        }
        match by_host_path.entry(host_path) {
            Entry::Vacant(place) => drop(place.insert(change)),
            Entry::Occupied(mut place) => {
                let inode = share.info(place.key()).ok().flatten().map(|info| info.inode);
                let first = place.get_mut();
                let bases = [first.base.take(), change.base.take()].into_iter().flatten();
                let base = bases.max_by_key(|base| (Some(base.info.inode) == inode, base.info.ctime));
                if change.new.is_some() {
                    *first = change;
                }
                first.base = base;
            }
        }
    }
    // Once the workspace has a repository that the fork has made, its files are no longer the overlay's entries.
    for host_path in records.present_paths().filter(|path| !is_in_git_folder(path)) {
        let deleted = || Change { path: host_path.into(), host_path: Some(host_path.into()), base: None, new: None };
        by_host_path.entry(host_path.to_owned()).or_insert_with(deleted);
    }

    let is_shown = |host_path: &Path, path: &Path| {
        moves.origin(path).is_some_and(|origin| origin == host_path) && !matches!(overlay.info(path), Ok(None))
    };
    for (host_path, mut change) in by_host_path {
        if change.new.is_none() {
            change.path = moves.destination(&host_path);
        }
        if change.new.is_some() || !is_shown(&host_path, &change.path) {
            paired.push(change);
        }
    }
    paired.sort_by(|one, other| {
        (&one.path, one.new.is_some(), &one.host_path).cmp(&(&other.path, other.new.is_some(), &other.host_path))
    });
    paired
}
