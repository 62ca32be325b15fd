//! The folder moves of a merge: where they take each path, and which of them depend on each other.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use vmtool_share_fs::overlay::Move;

/// A set of moves that happen at once. Each `from` is a path before all of them, and each `to` a path after all of them.
#[derive(Default)]
pub struct Moves {
    pub list: Vec<Move>,
    by_source: HashMap<PathBuf, usize>,
    by_target: HashMap<PathBuf, usize>,
    /// For each move, the number of its group. Moves whose paths contain each other are in one group, which is made
    /// whole or not at all.
    groups: Vec<usize>,
}

/// Returns `path`, which lies in the folder `old`, as it lies in `new`.
pub fn rebase(path: &Path, old: &Path, new: &Path) -> PathBuf {
    new.iter().chain(path.iter().skip(old.iter().count())).collect()
}

impl Moves {
    pub fn new(list: Vec<Move>) -> Self {
        let by_source = list.iter().enumerate().map(|(index, moved)| (moved.from.clone(), index)).collect();
        let by_target = list.iter().enumerate().map(|(index, moved)| (moved.to.clone(), index)).collect();
        let mut moves = Self { groups: Vec::new(), list, by_source, by_target };
        // This is a union-find, in which each move points to an earlier one of its group.
        let mut groups: Vec<_> = (0..moves.list.len()).collect();
        let root = |groups: &[usize], index| {
            std::iter::successors(Some(index), |at| Some(groups[*at]).filter(|up| up != at)).last()
        };
        for (index, moved) in moves.list.iter().enumerate() {
            for other in moves.around(&moved.from).chain(moves.around(&moved.to)) {
                if let (Some(one), Some(other)) = (root(&groups, index), root(&groups, other)) {
                    groups[one.max(other)] = one.min(other);
                    groups[index] = one.min(other);
                }
            }
        }
        for index in 0..groups.len() {
            groups[index] = groups[groups[index]];
        }
        moves.groups = groups;
        moves
    }

    /// Returns the moves that start or end at `path`, or at a folder above it.
    fn around(&self, path: &Path) -> impl Iterator<Item = usize> {
        path.ancestors().flat_map(|folder| [self.by_source.get(folder), self.by_target.get(folder)]).flatten().copied()
    }

    pub fn group_of(&self, index: usize) -> usize {
        self.groups[index]
    }

    /// Returns the group that has to be made for `path` to mean the same in the workspace as in the overlay.
    pub fn group_around(&self, path: &Path) -> Option<usize> {
        self.around(path).next().map(|index| self.groups[index])
    }

    pub fn is_source(&self, path: &Path) -> bool {
        self.by_source.contains_key(path)
    }

    /// Returns where the moves take the file that is now at `host_path`, or where they would if it were not displaced.
    pub fn destination(&self, host_path: &Path) -> PathBuf {
        let carrier = host_path.ancestors().find_map(|folder| Some(&self.list[*self.by_source.get(folder)?]));
        carrier.map_or_else(|| host_path.to_owned(), |moved| rebase(host_path, &moved.from, &moved.to))
    }

    /// Returns where the file is now that will be at `path` after the moves, or `None` if they leave nothing there.
    pub fn origin(&self, path: &Path) -> Option<PathBuf> {
        match self.by_target.get(path) {
            Some(index) => Some(self.list[*index].from.clone()),
            None => self.displaced_at(path),
        }
    }

    /// Like [`Self::origin`], but for the file that a move to `path` itself would find there.
    pub fn displaced_at(&self, path: &Path) -> Option<PathBuf> {
        let carrier = path.ancestors().skip(1).find_map(|folder| Some(&self.list[*self.by_target.get(folder)?]));
        let (origin, top) = match carrier {
            Some(moved) => (rebase(path, &moved.to, &moved.from), &*moved.from),
            None => (path.to_owned(), Path::new("")),
        };
        let moves_away = origin.ancestors().take_while(|folder| *folder != top).any(|folder| self.is_source(folder));
        (!moves_away).then_some(origin)
    }
}
