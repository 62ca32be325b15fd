//! Notices a program that stats file after file in folders that the guest has not listed, as `git status` does.
//!
//! Each of those files costs a request, where listing its folder would answer for all of them at once. We cannot put
//! a listing into the guest's cache, so we suggest that the agent ask for it.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Fewer lookups than this are no walk.
const THRESHOLD: usize = 64;
/// Bounds the waste when the guess is wrong.
const ENTRIES_PER_LOOKUP: usize = 64;

/// A part of a share that the guest would do well to list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListAhead {
    /// The index of the share.
    pub share: usize,
    /// The folder within it.
    pub path: Vec<u8>,
    /// How many entries to list at most.
    pub entries: usize,
}

#[derive(Default)]
pub(super) struct StatWalk {
    /// The share, and the deepest folder that holds all the files.
    scope: Option<(usize, PathBuf)>,
    lookups: usize,
    lookups_when_suggested: usize,
    has_gone_on: bool,
}

impl StatWalk {
    pub fn note_lookup(&mut self, share: usize, folder: &Path) {
        match &mut self.scope {
            Some((known, scope)) if *known == share => while !folder.starts_with(&scope) && scope.pop() {},
            _ => *self = Self { scope: Some((share, folder.to_owned())), ..Self::default() },
        }
        self.lookups += 1;
        self.has_gone_on = true;
    }

    /// A program that reads what it looks up spends its time elsewhere.
    pub fn note_read(&mut self) {
        self.lookups = self.lookups.saturating_sub(1);
    }

    /// To be called at short intervals. A walk is suggested again, and further, each time that it has doubled.
    pub fn suggest(&mut self) -> Option<ListAhead> {
        if !std::mem::take(&mut self.has_gone_on) {
            *self = Self::default();
        }
        let (share, scope) =
            self.scope.clone().filter(|_| self.lookups >= THRESHOLD.max(2 * self.lookups_when_suggested))?;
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
        (0..files).for_each(|_| walk.note_lookup(0, Path::new(folder)));
    }

    #[test]
    fn suggests_the_folder_that_holds_the_walk_and_more_as_it_doubles() {
        let mut walk = StatWalk::default();
        look_up(&mut walk, "src/a/deep", 50);
        assert_eq!(walk.suggest(), None);
        look_up(&mut walk, "src/b", 50);
        assert_eq!(walk.suggest(), Some(ListAhead { share: 0, path: b"src".into(), entries: 6400 }));
        look_up(&mut walk, "docs", 99);
        assert_eq!(walk.suggest(), None);
        look_up(&mut walk, "docs", 1);
        assert_eq!(walk.suggest(), Some(ListAhead { share: 0, path: Vec::new(), entries: 12800 }));
    }

    #[test]
    fn reading_or_pausing_is_no_walk() {
        let mut walk = StatWalk::default();
        for _ in 0..500 {
            look_up(&mut walk, "include", 1);
            walk.note_read();
        }
        for _ in 0..5 {
            look_up(&mut walk, "src", 50);
            assert_eq!((walk.suggest(), walk.suggest()), (None, None));
        }
    }
}
