//! Restores git's index by what it stages, since every `git status` can rewrite its bytes.

use std::io;
use std::path::Path;

use super::probe::GitProbe;
use super::repository::Repository;
use crate::git_index::{self, Index};
use crate::journal::record::GitUpdate;
use crate::journal::undo::Conflict;
use crate::journal::undo::git_history::INDEX;
use crate::journal::undo::shadow_tree::When;

impl Repository<'_, '_> {
    /// Returns the digest of what is staged.
    /// That is `Some(None)` if there is no index, and `None` if it cannot be read.
    fn staged(&mut self, when: When, index: &Path) -> io::Result<Option<Option<String>>> {
        if self.get(when, index)?.is_none() {
            return Ok(Some(None));
        }
        let Some(bytes) = self.read(when, index)? else { return Ok(None) };
        let read_shared = |name: &str| self.read(when, index.with_file_name(name)).ok().flatten();
        Ok(Index::parse(&bytes, read_shared).map(|index| Some(index.digest())))
    }

    /// Returns how the undo changes the index in `folder`.
    /// That is `None` if it does not, or if either version is unreadable.
    pub fn index_update(&mut self, folder: &Path) -> io::Result<Option<GitUpdate>> {
        let index = folder.join(INDEX);
        if self.is_unchanged(&index)? {
            return Ok(None);
        }
        let both = self.staged(When::Present, &index)?.zip(self.staged(When::Wanted, &index)?);
        Ok(both.map(|(before, after)| GitUpdate { name: Path::new(INDEX).into(), before, after }))
    }

    /// Dismisses a conflict at the index if only one side has staged anything, and keeps the present index if the
    /// earlier one needs pruned objects.
    ///
    /// `folder` is the git folder itself or a linked worktree's folder in it.
    pub fn adjust_index(&mut self, folder: &Path, probe: &GitProbe) -> io::Result<()> {
        let index = folder.join(INDEX);
        let Some(id) = self.get(When::Wanted, folder)? else { return Ok(()) };
        let dir_history = if id == self.id { Some(&self.history) } else { self.other_histories.git_dirs.get(&id) };
        let dir_history = dir_history.filter(|history| !history.is_opaque(INDEX.as_ref()));
        if let Some(staging) = dir_history.and_then(|history| history.values.get(Path::new(INDEX))).cloned()
            && self.conflicts.get(&index).is_some_and(|conflict| *conflict != Conflict::NotKept)
        {
            if staging.is_noop {
                self.keep_present(&index)?;
            }
            if staging.is_noop || self.staged(When::Present, &index)?.is_some_and(|now| staging.explains(now.as_ref()))
            {
                self.conflicts.remove(&index);
            }
        }
        if let Some(wanted) = self.get(When::Wanted, &index)?
            && !self.is_unchanged(&index)?
        {
            self.add_to_probe(probe, INDEX.as_ref(), wanted)?;
            self.tree.load_entries(id)?;
            for (name, slot) in self.tree.files[id].entries.clone() {
                if let Some(shared) = slot.wanted.filter(|_| git_index::is_shared(name.as_ref())) {
                    self.add_to_probe(probe, name.as_ref(), shared)?;
                }
            }
            if !probe.has_indexed_objects()? {
                self.keep_present(&index)?;
                self.conflicts.insert(index, Conflict::Pruned);
            }
        }
        // Shared indexes are kept like objects.
        // They are named after their content, and someone else's index may need them.
        for (name, slot) in self.tree.files[id].entries.clone() {
            if git_index::is_shared(name.as_ref()) {
                self.conflicts.remove(&folder.join(&name));
                if slot.wanted.is_none() {
                    self.keep_present(&folder.join(name))?;
                }
            }
        }
        Ok(())
    }
}
