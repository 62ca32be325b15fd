//! The index goes by what it stages, since `git status` rewrites its bytes at every turn.

use std::io;
use std::path::Path;

use super::probe::Probe;
use super::repository::Repository;
use crate::git_index::Index;
use crate::journal::record::Update;
use crate::journal::undo::Problem;
use crate::journal::undo::git_history::INDEX;
use crate::journal::undo::picture::When;

/// Starts the name of a file that holds most entries of a split index.
const SHARED: &str = "sharedindex.";

impl Repository<'_, '_> {
    /// The digest of what is staged, or `Some(None)` if there is no index. `None` if it cannot be read.
    fn staged(&mut self, when: When, index: &Path) -> io::Result<Option<Option<String>>> {
        if self.get(when, index)?.is_none() {
            return Ok(Some(None));
        }
        Ok(self.read(when, index)?.and_then(|bytes| Index::parse(&bytes)).map(|index| Some(index.digest())))
    }

    /// What the undo does to the index in `folder`, if anything, and if that can be told.
    pub fn index_update(&mut self, folder: &Path) -> io::Result<Option<Update>> {
        let index = folder.join(INDEX);
        if self.is_steady(&index)? {
            return Ok(None);
        }
        let both = self.staged(When::Present, &index)?.zip(self.staged(When::Wanted, &index)?);
        Ok(both.map(|(before, after)| Update { name: Path::new(INDEX).into(), before, after }))
    }

    /// `folder` holds a worktree's records.
    pub fn amend_index(&mut self, folder: &Path, probe: &Probe) -> io::Result<()> {
        let index = folder.join(INDEX);
        let Some(id) = self.get(When::Wanted, folder)? else { return Ok(()) };
        let history = if id == self.id { Some(&self.history) } else { self.other_histories.directories.get(&id) };
        let history = history.filter(|history| !history.is_opaque(INDEX.as_ref()));
        if let Some(chain) = history.and_then(|history| history.chains.get(Path::new(INDEX))).cloned()
            && self.problems.get(&index).is_some_and(|problem| *problem != Problem::NotKept)
        {
            if chain.is_idle {
                self.keep_present(&index)?;
            }
            if chain.is_idle || self.staged(When::Present, &index)?.is_some_and(|now| chain.explains(now.as_ref())) {
                self.problems.remove(&index);
            }
        }
        if let Some(wanted) = self.get(When::Wanted, &index)?
            && !self.is_steady(&index)?
        {
            self.lay_out(probe, INDEX.as_ref(), wanted)?;
            self.picture.load_entries(id)?;
            for (name, slot) in self.picture.objects[id].entries.clone() {
                if let Some(shared) = slot.now.filter(|_| name.to_string_lossy().starts_with(SHARED)) {
                    self.lay_out(probe, name.as_ref(), shared)?;
                }
            }
            if !probe.has_indexed_objects()? {
                self.keep_present(&index)?;
                self.problems.insert(index, Problem::Pruned);
            }
        }
        // Like objects, these are named after their content, and someone else's index may need them.
        for (name, slot) in self.picture.objects[id].entries.clone() {
            if name.to_string_lossy().starts_with(SHARED) {
                self.problems.remove(&folder.join(&name));
                if slot.now.is_none() {
                    self.keep_present(&folder.join(name))?;
                }
            }
        }
        Ok(())
    }
}
