//! What the records of an overlay's log add up to. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use super::record::{Base, FileInfo, Record};
use crate::host::Timestamp;

/// A rename whose outcome has not been recorded.
#[derive(Clone)]
pub struct PendingRename {
    pub from: PathBuf,
    pub to: Option<PathBuf>,
    pub is_exchange: bool,
    pub inode: u64,
}

/// The overlay's state. See [`Record`] for the meaning of each part.
#[derive(Default)]
pub struct State {
    pub hidden: BTreeSet<PathBuf>,
    pub bases: BTreeMap<PathBuf, Base>,
    /// Origins, by their paths in the view.
    pub redirects: BTreeMap<PathBuf, PathBuf>,
    pub pending_rename: Option<PendingRename>,
    /// Each path to which a merge has moved a folder, with its inode number then, by its origin. The latest is first.
    pub placed: BTreeMap<PathBuf, Vec<(PathBuf, u64)>>,
    /// The number and the time of each snapshot, by its origin.
    pub snapshots: BTreeMap<PathBuf, (u64, Timestamp)>,
    pub refreshed_indexes: BTreeMap<PathBuf, FileInfo>,
}

/// Joins two relative paths, either of which may be empty.
pub fn join(start: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { start.to_owned() } else { start.join(rest) }
}

/// Returns the value of the longest key that `path` is at or below, with that key and the rest of `path`.
pub fn nearest<'m, 'p, V>(map: &'m BTreeMap<PathBuf, V>, path: &'p Path) -> Option<(&'m V, &'p Path, &'p Path)> {
    if map.is_empty() {
        return None;
    }
    path.ancestors().find_map(|start| Some((map.get(start)?, start, path.strip_prefix(start).ok()?)))
}

fn starting_at(path: &Path) -> (Bound<&Path>, Bound<&Path>) {
    (Bound::Included(path), Bound::Unbounded)
}

/// Removes the entries at and below `folder`, and returns them with paths relative to it.
fn take_below<V>(map: &mut BTreeMap<PathBuf, V>, folder: &Path) -> Vec<(PathBuf, V)> {
    let keys = map.range::<Path, _>(starting_at(folder)).map(|(key, _)| key).take_while(|key| key.starts_with(folder));
    let keys: Vec<_> = keys.cloned().collect();
    keys.iter().filter_map(|key| Some((key.strip_prefix(folder).ok()?.to_owned(), map.remove(key)?))).collect()
}

fn rename_keys<V>(map: &mut BTreeMap<PathBuf, V>, PendingRename { from, to, is_exchange, .. }: &PendingRename) {
    let moved = take_below(map, from);
    let Some(to) = to else { return };
    let replaced = take_below(map, to);
    map.extend(moved.into_iter().map(|(rest, value)| (join(to, &rest), value)));
    if *is_exchange {
        map.extend(replaced.into_iter().map(|(rest, value)| (join(from, &rest), value)));
    }
}

impl State {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Base { origin, base } => drop(self.bases.insert(origin.0, base)),
            Record::Hide(origin) => drop(self.hidden.insert(origin.0)),
            Record::Reveal(origin) => drop(self.hidden.remove(&origin.0)),
            Record::Forget(origin) => {
                take_below(&mut self.bases, &origin.0);
                for hidden in self.hidden_below(&origin.0).cloned().collect::<Vec<_>>() {
                    self.hidden.remove(&hidden);
                }
            }
            Record::Redirect { path, origin } => drop(self.redirects.insert(path.0, origin.0)),
            Record::Rename { from, to, exchange, inode } => {
                self.pending_rename =
                    Some(PendingRename { from: from.0, to: to.map(|to| to.0), is_exchange: exchange, inode });
            }
            Record::Renamed(was_made) => {
                if let Some(rename) = self.pending_rename.take().filter(|_| was_made) {
                    rename_keys(&mut self.redirects, &rename);
                    rename_keys(&mut self.refreshed_indexes, &rename);
                }
            }
            Record::Placed { origin, at, inode } => {
                let places = self.placed.entry(origin.0).or_default();
                places.retain(|(earlier, _)| *earlier != at.0);
                places.insert(0, (at.0, inode));
            }
            Record::Snapshot { origin, number, time } => drop(self.snapshots.insert(origin.0, (number, time))),
            Record::Refreshed { path, lower: Some(lower) } => drop(self.refreshed_indexes.insert(path.0, lower)),
            Record::Refreshed { path, lower: None } => drop(self.refreshed_indexes.remove(&path.0)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.hidden.is_empty() && self.bases.is_empty() && self.redirects.is_empty() && self.snapshots.is_empty()
    }

    /// Returns the hidden origins at and below `origin`.
    pub fn hidden_below<'s>(&'s self, origin: &'s Path) -> impl Iterator<Item = &'s PathBuf> {
        self.hidden.range::<Path, _>(starting_at(origin)).take_while(move |hidden| hidden.starts_with(origin))
    }

    /// Returns whether renaming the folder at `path` moves any of the state with it.
    pub fn has_paths_below(&self, path: &Path) -> bool {
        let first_redirect = self.redirects.range::<Path, _>(starting_at(path)).map(|(key, _)| key).next();
        first_redirect.into_iter().chain(self.refreshed_indexes.keys()).any(|key| key.starts_with(path))
    }

    /// Returns the origin of the lower file that `path` in the view shows, if such a file exists and no upper one is there.
    pub fn origin(&self, path: &Path) -> Option<PathBuf> {
        let (start, rest) = match nearest(&self.redirects, path) {
            Some((origin, _, rest)) => (&**origin, rest),
            None => (Path::new(""), path),
        };
        let origin = join(start, rest);
        let is_hidden = !self.hidden.is_empty()
            && origin.ancestors().take(rest.iter().count()).any(|origin| self.hidden.contains(origin));
        (!is_hidden).then_some(origin)
    }

    /// Returns the origin that belongs at `path`, whether or not it is hidden or a redirect takes its place.
    pub fn natural_origin(&self, path: &Path) -> Option<PathBuf> {
        Some(self.origin(path.parent()?)?.join(path.file_name()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(state: &mut State, from: &str, to: &str) {
        let text = |path: &str| Path::new(path).into();
        let origin = state.origin(from.as_ref()).unwrap();
        let natural = state.natural_origin(from.as_ref()).unwrap();
        state.apply(Record::Redirect { path: text(from), origin: (&*origin).into() });
        state.apply(Record::Hide((&*natural).into()));
        state.apply(Record::Rename { from: text(from), to: Some(text(to)), exchange: false, inode: 0 });
        assert_eq!(state.origin(from.as_ref()), Some(origin), "the view changed before the rename");
        state.apply(Record::Renamed(true));
    }

    #[test]
    fn a_moved_folder_takes_along_the_folders_that_were_moved_into_it() {
        let state = &mut State::default();
        moved(state, "a", "b/inner");
        moved(state, "b", "c");
        let origin = |path: &str| state.origin(path.as_ref());
        assert_eq!(origin("c/inner/f"), Some("a/f".into()));
        assert_eq!(origin("c/g"), Some("b/g".into()));
        assert_eq!([origin("a/f"), origin("b"), origin("b/inner/f")], [None, None, None]);
        assert_eq!(origin("ab"), Some("ab".into()));
    }
}
