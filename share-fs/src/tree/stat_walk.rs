//! Detects a program that stats many files in folders that the guest has not listed, as `git status` does.
//!
//! Each of those files costs a request, whereas listing its folder would answer for all of them at once. The server
//! cannot put a listing into the guest's cache, so it suggests that the agent ask for one.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The fewest lookups that count as a walk.
const THRESHOLD: usize = 64;
/// How many entries to suggest for each lookup so far. It limits the wasted work when the guess is wrong.
const ENTRIES_PER_LOOKUP: usize = 64;

/// A part of a share that the agent should list, to fill the guest's cache.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListAhead {
    /// The index of the share.
    pub share: usize,
    /// The folder's path within the share.
    pub path: Vec<u8>,
    /// How many entries to list at most.
    pub entries: usize,
}

/// The lookups of the current walk.
#[derive(Default)]
pub(super) struct StatWalk {
    /// The share, and the deepest folder that contains all the files.
    scope: Option<(usize, PathBuf)>,
    lookups: usize,
    lookups_when_suggested: usize,
    /// Whether there has been a lookup since the last call of [`Self::suggest`].
    is_active: bool,
}

impl StatWalk {
    /// Counts the lookup of a file in `folder`, which the guest has not listed.
    pub fn note_lookup(&mut self, share: usize, folder: &Path) {
        match &mut self.scope {
            Some((known, scope)) if *known == share => {
                // The scope widens until it contains the folder.
                while !folder.starts_with(&scope) && scope.pop() {}
            }
            _ => *self = Self { scope: Some((share, folder.to_owned())), ..Self::default() },
        }
        self.lookups += 1;
        self.is_active = true;
    }

    /// Cancels one lookup. A program that reads the files that it looks up would gain little from a listing.
    pub fn note_read(&mut self) {
        self.lookups = self.lookups.saturating_sub(1);
    }

    /// Returns what to list, if a walk is going on. Call it at short intervals.
    ///
    /// A walk is suggested again, with more entries, each time that its lookups have doubled.
    pub fn suggest(&mut self) -> Option<ListAhead> {
        if !std::mem::take(&mut self.is_active) {
            *self = Self::default();
        }
        if self.lookups < THRESHOLD.max(2 * self.lookups_when_suggested) {
            return None;
        }
        let (share, scope) = self.scope.clone()?;
        self.lookups_when_suggested = self.lookups;
        Some(ListAhead {
            share,
            path: scope.into_os_string().into_vec(),
            entries: self.lookups.saturating_mul(ENTRIES_PER_LOOKUP),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look_up(walk: &mut StatWalk, folder: &str, files: usize) {
        for _ in 0..files {
            walk.note_lookup(0, Path::new(folder));
        }
    }

    #[test]
    fn suggests_the_folder_that_contains_the_walk() {
        let mut walk = StatWalk::default();
        look_up(&mut walk, "src/a/deep", 50);
        assert_eq!(walk.suggest(), None);
        look_up(&mut walk, "src/b", 50);
        assert_eq!(walk.suggest(), Some(ListAhead { share: 0, path: b"src".into(), entries: 6400 }));
    }

    #[test]
    fn suggests_more_once_the_walk_has_doubled() {
        let mut walk = StatWalk::default();
        look_up(&mut walk, "src", 100);
        assert!(walk.suggest().is_some());
        look_up(&mut walk, "docs", 99);
        assert_eq!(walk.suggest(), None);
        look_up(&mut walk, "docs", 1);
        assert_eq!(walk.suggest(), Some(ListAhead { share: 0, path: Vec::new(), entries: 12800 }));
    }

    #[test]
    fn lookups_of_files_that_are_read_are_not_a_walk() {
        let mut walk = StatWalk::default();
        for _ in 0..500 {
            look_up(&mut walk, "include", 1);
            walk.note_read();
        }
        look_up(&mut walk, "src", 50);
        assert_eq!(walk.suggest(), None);
    }

    #[test]
    fn a_pause_ends_the_walk() {
        let mut walk = StatWalk::default();
        for _ in 0..5 {
            look_up(&mut walk, "src", 50);
            assert_eq!((walk.suggest(), walk.suggest()), (None, None));
        }
    }
}
