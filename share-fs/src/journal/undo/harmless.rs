//! Tells when overwriting someone else's file loses nothing, so that it need not be a conflict.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::Problem;
use super::disk::Disk;
use super::picture::{Picture, Slot, Version};
use crate::git_index::{self, Index};
use crate::journal::record::Record;
use crate::journal::{Journal, JournalError};

/// A larger file is not read to see whether a conflict is harmless.
const MAX_COMPARED: u64 = 64 << 20;

impl Journal {
    /// Such as a file that the user has already put back themselves.
    pub(super) fn drop_harmless(
        &self,
        problems: &mut BTreeMap<PathBuf, Problem>,
        picture: &Picture<'_>,
        first_step: u64,
    ) -> Result<(), JournalError> {
        let disk = Disk::new(&self.proc_fds)?;
        let at_problems = |side: fn(Slot) -> Option<usize>| {
            let listed = picture.list(side).into_iter().filter(|listed| problems.contains_key(&listed.path));
            listed.map(|listed| (listed.path, &picture.objects[listed.id])).collect::<HashMap<_, _>>()
        };
        let (present, wanted) = (at_problems(|slot| slot.base), at_problems(|slot| slot.now));
        let read = |version: &Version| {
            let is_comparable = matches!(version.state.kind(), FileType::RegularFile | FileType::Symlink)
                && version.state.size <= MAX_COMPARED;
            is_comparable.then(|| self.content(&disk, version).ok())??
        };
        problems.retain(|path, problem| {
            let both = present.get(path).zip(wanted.get(path)).map(|(present, wanted)| (&present.base, &wanted.now));
            let alike = both.filter(|(one, other)| *problem != Problem::NotKept && one.state.mode == other.state.mode);
            !alike
                .and_then(|(one, other)| read(one).zip(read(other)))
                .is_some_and(|(one, other)| says_the_same(path, &one, &other))
        });
        problems.retain(|path, problem| {
            let is_index = *problem == Problem::Changed && git_index::is_at(path);
            let staged = || Index::parse(&read(&present.get(path)?.base)?);
            !is_index || !staged().is_some_and(|now| self.only_calls_have_staged(path, &now.digest(), first_step))
        });
        Ok(())
    }

    /// Whether each call found in git's index what the one before had staged, and the last has staged what is there now.
    fn only_calls_have_staged(&self, index: &Path, now: &str, first_step: u64) -> bool {
        let mut history = Vec::new();
        for step in self.in_effect_since(first_step).into_iter().rev() {
            let Ok(records) = self.read(step) else { return false };
            for record in records.changes {
                match record {
                    Record::Renamed { to, staged: Some(staged), .. } if to.0 == index => history.push(staged),
                    Record::Renamed { to, .. } if to.0 == index => return false,
                    _ => {}
                }
            }
        }
        history.last().is_some_and(|last| last.after == now)
            && history.windows(2).all(|pair| pair[1].before.as_ref() == Some(&pair[0].after))
    }
}

/// `git status` rewrites the index at every turn, so there only what is staged counts.
fn says_the_same(path: &Path, one: &[u8], other: &[u8]) -> bool {
    let staged = |bytes| Index::parse(bytes).map(|index| index.digest());
    one == other || (git_index::is_at(path) && staged(one).is_some_and(|digest| Some(digest) == staged(other)))
}
