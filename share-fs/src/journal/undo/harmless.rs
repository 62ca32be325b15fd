//! Drops the conflicts in which overwriting someone else's file would lose nothing.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::Conflict;
use super::disk::UndoDisk;
use super::shadow_tree::{FileVersion, ShadowTree, When};
use crate::git_index::{self, Index};
use crate::host::ProcFds;
use crate::journal::{Journal, JournalError};

/// A larger file is not read to see whether a conflict is harmless.
const MAX_COMPARED: u64 = 64 << 20;

impl Journal {
    /// Drops each conflict whose file already has the wanted content and mode, as when the user has put
    /// it back by hand.
    pub(super) fn drop_harmless_conflicts(
        &self,
        conflicts: &mut BTreeMap<PathBuf, Conflict>,
        tree: &ShadowTree<'_>,
    ) -> Result<(), JournalError> {
        let disk = UndoDisk::new(self)?;
        let at_conflicts = |when| {
            let entries = tree.list(when).into_iter().filter(|entry| conflicts.contains_key(&entry.path));
            entries.map(|entry| (entry.path, &tree.files[entry.id])).collect::<HashMap<_, _>>()
        };
        let present = at_conflicts(When::Present);
        let wanted = at_conflicts(When::Wanted);
        let read = |version: &FileVersion| {
            let is_comparable = matches!(version.state.kind(), FileType::RegularFile | FileType::Symlink)
                && version.state.size <= MAX_COMPARED;
            if is_comparable { self.content(&disk, version).ok().flatten() } else { None }
        };
        conflicts.retain(|path, conflict| {
            let (Some(present_file), Some(wanted_file)) = (present.get(path), wanted.get(path)) else { return true };
            let one = &present_file.present;
            let other = &wanted_file.wanted;
            if matches!(conflict, Conflict::NotKept | Conflict::Busy) || one.state.mode != other.state.mode {
                return true;
            }
            !read(one).zip(read(other)).is_some_and(|(one, other)| is_equivalent(path, &one, &other, &self.proc_fds))
        });
        Ok(())
    }
}

/// Compares two contents of the file at `path`.
/// For git's index only what is staged counts, since `git status` rewrites it.
fn is_equivalent(path: &Path, one: &[u8], other: &[u8], proc_fds: &ProcFds) -> bool {
    let staged =
        |bytes| Index::parse(bytes, |name| git_index::read_beside(path, name, proc_fds)).map(|index| index.digest());
    one == other || (git_index::is_at(path) && staged(one).is_some_and(|digest| Some(digest) == staged(other)))
}
