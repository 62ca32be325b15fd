//! The net difference between a picture's two versions, told forwards: what it has become came first.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::picture::{Id, Listed, Picture, Source, TOP, Version, When};

/// What became of a path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Fate {
    Created,
    Changed,
    Deleted,
    /// From this path. It may have been changed too.
    Renamed(PathBuf),
}

/// A file before or after a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Side(pub(super) Version);

impl Side {
    /// With its type.
    pub fn mode(&self) -> u32 {
        self.0.state.mode
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.0.state.size
    }
}

/// One path's net change.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct FileChange {
    /// On the host.
    pub path: PathBuf,
    pub fate: Fate,
    pub before: Option<Side>,
    pub after: Option<Side>,
}

impl FileChange {
    /// Whether it is about a folder alone.
    pub fn is_folder(&self) -> bool {
        self.before.iter().chain(&self.after).all(|side| side.0.state.is_folder())
    }
}

fn differ(one: &Version, other: &Version) -> bool {
    let owners = [one, other].map(|version| (version.state.uid, version.state.gid));
    // Whether a saved copy is like the file only their bytes could tell.
    !one.state.looks_like(&other.state)
        || owners[0] != owners[1]
        || (one.source != other.source && other.source != Source::None)
}

/// By path. A folder that was renamed is one change, whatever it holds.
pub fn between(picture: &Picture<'_>) -> Vec<FileChange> {
    let (after, before) = (picture.list(When::Present), picture.list(When::Wanted));
    let ids = |side: &[Listed]| side.iter().map(|listed| listed.id).chain([TOP]).collect::<HashSet<_>>();
    let (ids_after, ids_before) = (ids(&after), ids(&before));
    let stays = |listed: &Listed| {
        picture.is_steady(&listed.place) && ids_after.contains(&listed.place.0) && ids_before.contains(&listed.place.0)
    };
    let mut left: BTreeMap<&Path, Id> =
        before.iter().filter(|listed| !stays(listed)).map(|listed| (&*listed.path, listed.id)).collect();
    let mut origins: HashMap<Id, &Path> = left.iter().map(|(path, id)| (*id, *path)).collect();
    let (old, new) = (|id: Id| &picture.objects[id].now, |id: Id| &picture.objects[id].base);
    let change = |path: &Path, fate, before: Option<Id>, after: Option<Id>| FileChange {
        path: path.to_owned(),
        fate,
        before: before.map(|id| Side(old(id).clone())),
        after: after.map(|id| Side(new(id).clone())),
    };

    let (mut changes, mut arrived) = (Vec::new(), Vec::new());
    for Listed { id, path, .. } in after.iter().filter(|listed| stays(listed) && differ(new(listed.id), old(listed.id)))
    {
        changes.push(change(path, Fate::Changed, Some(*id), Some(*id)));
    }
    for Listed { id, path, .. } in after.iter().filter(|listed| !stays(listed)) {
        match origins.remove(id).filter(|origin| origin != path) {
            Some(origin) => {
                changes.push(change(path, Fate::Renamed(origin.to_owned()), left.remove(origin), Some(*id)))
            }
            None => arrived.push((path, *id)),
        }
    }
    for (path, id) in arrived {
        let is_folder = |version: &Version| version.state.is_folder();
        match left.get(&**path).copied().filter(|gone| is_folder(old(*gone)) == is_folder(new(id))) {
            Some(gone) => {
                left.remove(&**path);
                let is_news = if is_folder(new(id)) { false } else { gone != id || differ(new(id), old(id)) };
                changes.extend(is_news.then(|| change(path, Fate::Changed, Some(gone), Some(id))));
            }
            None => changes.push(change(path, Fate::Created, None, Some(id))),
        }
    }
    changes.extend(left.into_iter().map(|(path, id)| change(path, Fate::Deleted, Some(id), None)));
    changes.sort_by(|one, other| (&one.path, one.after.is_some()).cmp(&(&other.path, other.after.is_some())));
    changes
}
