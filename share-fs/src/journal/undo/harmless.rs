//! Tells when overwriting someone else's file loses nothing, so that it need not be a conflict.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::Problem;
use super::disk::Disk;
use super::picture::{Picture, Version, When};
use crate::git_index::{self, Index};
use crate::journal::{Journal, JournalError};

/// A larger file is not read to see whether a conflict is harmless.
const MAX_COMPARED: u64 = 64 << 20;

impl Journal {
    /// Such as a file that the user has already put back themselves.
    pub(super) fn drop_harmless(
        &self,
        problems: &mut BTreeMap<PathBuf, Problem>,
        picture: &Picture<'_>,
    ) -> Result<(), JournalError> {
        let disk = Disk::new(&self.proc_fds)?;
        let at_problems = |when| {
            let listed = picture.list(when).into_iter().filter(|listed| problems.contains_key(&listed.path));
            listed.map(|listed| (listed.path, &picture.objects[listed.id])).collect::<HashMap<_, _>>()
        };
        let (present, wanted) = (at_problems(When::Present), at_problems(When::Wanted));
        let read = |version: &Version| {
            let is_comparable = matches!(version.state.kind(), FileType::RegularFile | FileType::Symlink)
                && version.state.size <= MAX_COMPARED;
            is_comparable.then(|| self.content(&disk, version).ok())??
        };
        problems.retain(|path, problem| {
            let both = present.get(path).zip(wanted.get(path)).map(|(present, wanted)| (&present.base, &wanted.now));
            let alike = both.filter(|(one, other)| {
                !matches!(problem, Problem::NotKept | Problem::Busy) && one.state.mode == other.state.mode
            });
            !alike
                .and_then(|(one, other)| read(one).zip(read(other)))
                .is_some_and(|(one, other)| says_the_same(path, &one, &other))
        });
        Ok(())
    }
}

/// `git status` rewrites the index at every turn, so there only what is staged counts.
fn says_the_same(path: &Path, one: &[u8], other: &[u8]) -> bool {
    let staged = |bytes| Index::parse(bytes).map(|index| index.digest());
    one == other || (git_index::is_at(path) && staged(one).is_some_and(|digest| Some(digest) == staged(other)))
}
