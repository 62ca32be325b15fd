//! Which of an overlay's changes the user has named, and which others those need.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use vmtool_share_fs::overlay::Changes;

use super::moves::Moves;
use super::report::shown;

/// The named paths, each with all below it.
pub struct Selection {
    /// It is `None` if everything is selected.
    named: Option<HashSet<PathBuf>>,
    /// The groups of moves that have to be made.
    groups: HashSet<usize>,
    /// The paths in the workspace at which those moves need room.
    displaced: HashSet<PathBuf>,
    /// The folders that lead to a named path, or to the end of one of those moves.
    parents: HashSet<PathBuf>,
}

fn is_below_any(path: &Path, folders: &HashSet<PathBuf>) -> bool {
    path.ancestors().any(|folder| folders.contains(folder))
}

impl Selection {
    /// Selects `paths`, or everything if there are none. A path may be given as it is shown, with its escapes.
    /// The error is a path at which the overlay has touched nothing.
    pub fn new(paths: &[PathBuf], changes: &Changes, moves: &Moves) -> Result<Self, PathBuf> {
        let mut selection =
            Self { named: None, groups: HashSet::new(), displaced: HashSet::new(), parents: HashSet::new() };
        let given: HashSet<PathBuf> =
            paths.iter().map(|path| path.iter().filter(|name| *name != ".").collect()).collect();
        if given.is_empty() || given.contains(Path::new("")) {
            return Ok(selection);
        }
        let ends = || moves.list.iter().flat_map(|moved| [&moved.from, &moved.to]);
        let mut unmatched = given.clone();
        let mut named = HashSet::new();
        for path in changes.entries.iter().map(|change| &change.path).chain(ends()) {
            let escaped = PathBuf::from(shown(path));
            for (folder, escaped) in path.ancestors().zip(escaped.ancestors()) {
                for spelling in [folder, escaped].into_iter().filter(|spelling| given.contains(*spelling)) {
                    unmatched.remove(spelling);
                    named.insert(folder.to_owned());
                }
            }
        }
        // A file that has only been carried along by a move has no entry.
        if let Some(path) = unmatched.iter().filter(|path| moves.group_around(path).is_none()).min() {
            return Err(path.clone());
        }
        named.extend(unmatched);

        let below_named = ends().filter(|end| is_below_any(end, &named));
        selection.groups = named.iter().chain(below_named).filter_map(|path| moves.group_around(path)).collect();
        let made =
            moves.list.iter().enumerate().filter(|(index, _)| selection.groups.contains(&moves.group_of(*index)));
        let targets: Vec<_> = made.map(|(_, moved)| &moved.to).collect();
        selection.displaced = targets.iter().filter_map(|to| moves.displaced_at(to)).collect();
        let parents = named.iter().chain(targets).flat_map(|path| path.ancestors().skip(1));
        selection.parents = parents.map(Path::to_owned).collect();
        selection.named = Some(named);
        Ok(selection)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.named.as_ref().is_none_or(|named| is_below_any(path, named))
    }

    pub fn has_group(&self, group: usize) -> bool {
        self.named.is_none() || self.groups.contains(&group)
    }

    /// Whether the workspace's file at `host_path` is in the way of a selected move.
    pub fn is_displaced(&self, host_path: &Path) -> bool {
        is_below_any(host_path, &self.displaced)
    }

    /// Whether there has to be a folder at `path`.
    pub fn leads_through(&self, path: &Path) -> bool {
        self.parents.contains(path)
    }
}
