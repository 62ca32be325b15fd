//! Adjusts an undo so that every git repository stays valid, whatever others have built on the calls' work.
//!
//! Objects are only ever added. Refs and the index are compared by their values, so git's housekeeping is no conflict.
//! Nothing is put back that points to an object which git has pruned since.

mod index;
mod objects;
mod probe;
mod probe_setup;
mod reflogs;
mod refs;
mod repository;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::Conflict;
use super::disk::UndoDisk;
use super::git_history::{GitHistory, INDEX};
use super::shadow_tree::{FileId, ROOT, ShadowEntry, ShadowTree, When};
use crate::git_refs::PACKED;
use crate::journal::record::{GitUpdate, Record};
use crate::journal::{Journal, JournalError};
use probe::GitProbe;
use repository::Repository;

/// Files that git overwrites at any time, and that nothing depends on.
const SCRATCH_FILES: [&str; 9] = [
    "ORIG_HEAD",
    "FETCH_HEAD",
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "gc.pid",
    "gc.log",
    "info/refs",
    "objects/info/packs",
    "lfs/cache",
];
/// A folder in which the calls have touched none of these is not a git folder, or needs no adjusting.
const KNOWN_ENTRIES: [&str; 10] =
    ["HEAD", "objects", "refs", PACKED, "reftable", "logs", INDEX, "worktrees", "lfs", "shallow"];
/// The most updates in one `Restored` record, which must fit on a line.
const UPDATES_PER_RECORD: usize = 10_000;

/// A git folder's path in each version of the tree. It has none in a version in which it does not exist.
#[derive(Default, Clone)]
struct GitDirPaths {
    present: Option<PathBuf>,
    wanted: Option<PathBuf>,
}

impl Journal {
    /// Adjusts the wanted version and the conflicts of each repository.
    /// Returns the records with which the undo has to end.
    pub(super) fn adjust_for_git<'j>(
        &'j self,
        tree: &mut ShadowTree<'j>,
        conflicts: &mut BTreeMap<PathBuf, Conflict>,
        mut history: GitHistory,
    ) -> Result<Vec<Record>, JournalError> {
        let disk = UndoDisk::new(self)?;
        let mut records = Vec::new();
        let wanted: HashSet<_> = tree.list(When::Wanted).iter().map(|entry| entry.id).chain([ROOT]).collect();
        for (id, paths) in self.find_git_dirs(tree)? {
            let mut repository = Repository::new(self, &disk, tree, &wanted, (id, paths), &mut history);
            repository.take_conflicts(conflicts);
            records.extend(repository.adjust()?);
            repository.return_conflicts(conflicts);
        }
        Ok(records)
    }

    /// Returns the git folders that the calls have touched.
    ///
    /// The innermost come first, so that a submodule's conflicts are resolved before those of the repository around it.
    fn find_git_dirs(&self, tree: &mut ShadowTree<'_>) -> io::Result<Vec<(FileId, GitDirPaths)>> {
        let mut folders = HashMap::<FileId, GitDirPaths>::new();
        for when in [When::Present, When::Wanted] {
            for ShadowEntry { id, path, .. } in tree.list(when) {
                let is_touched = KNOWN_ENTRIES.iter().any(|name| tree.files[id].entries.contains_key(OsStr::new(name)));
                if is_touched && self.roots.iter().any(|root| path.starts_with(root)) {
                    let paths = folders.entry(id).or_default();
                    match when {
                        When::Present => paths.present = Some(path),
                        When::Wanted => paths.wanted = Some(path),
                    }
                }
            }
        }
        let mut found = Vec::new();
        for (id, paths) in folders {
            let when = if paths.wanted.is_some() { When::Wanted } else { When::Present };
            if is_git_dir(tree, id, when)? {
                found.push((id, paths));
            }
        }
        found.sort_by_key(|(_, GitDirPaths { present, wanted })| Reverse(present.clone().or(wanted.clone())));
        Ok(found)
    }
}

fn is_git_dir(tree: &mut ShadowTree<'_>, folder: FileId, when: When) -> io::Result<bool> {
    let mut has = |name: &str| io::Result::Ok(tree.find_below(folder, name.as_ref(), when)?.is_some());
    Ok(has("HEAD")? && has("objects")? && has("refs")?)
}

impl Repository<'_, '_> {
    /// Adjusts this repository, and returns the `Restored` records that describe what the undo does to it.
    fn adjust(&mut self) -> Result<Vec<Record>, JournalError> {
        let Some(path) = self.paths.wanted.clone() else {
            self.adjust_removal()?;
            return Ok(Vec::new());
        };
        let is_brought_back_whole = self.get(When::Present, "objects")?.is_none() && self.conflicts.is_empty();
        self.keep_objects()?;
        if !is_brought_back_whole {
            let probe = self.probe()?;
            self.keep_needed_shallow_commits(&probe)?;
            self.adjust_state(&probe)?;
        }
        let mut records = Vec::new();
        let record = |folder: &Path, updates: &[GitUpdate]| Record::Restored {
            git_dir: (&*path.join(folder).components().collect::<PathBuf>()).into(),
            updates: updates.to_vec(),
        };
        for folder in self.worktree_folders()? {
            records.push(record(&folder, self.index_update(&folder)?.as_slice()));
        }
        records.extend(self.ref_updates()?.chunks(UPDATES_PER_RECORD).map(|updates| record("".as_ref(), updates)));
        Ok(records)
    }

    /// Adjusts all that points to objects: refs, reflogs, and each worktree's index and `HEAD`.
    fn adjust_state(&mut self, probe: &GitProbe) -> io::Result<()> {
        let refs = self.adjust_refs(probe)?;
        self.adjust_reflogs(&refs, probe)?;
        self.adjust_reftable()?;
        for folder in self.worktree_folders()? {
            self.adjust_index(&folder, probe)?;
            self.adjust_head(&folder, probe)?;
            for name in SCRATCH_FILES.map(|name| folder.join(name)) {
                if self.dismiss_conflicts(|path| path.starts_with(&name)) {
                    self.keep_present(&name)?;
                }
            }
        }
        // Git creates this folder when it first needs it.
        self.dismiss_conflicts(|path| path == "info");
        Ok(())
    }

    /// Adjusts a repository that the calls have created. If someone else has worked in it, even a forced undo keeps it.
    fn adjust_removal(&mut self) -> io::Result<()> {
        self.adjust_state(&GitProbe::unavailable())?;
        self.dismiss_conflicts(|path| path.starts_with("objects") || path.starts_with("lfs"));
        if self.conflicts.is_empty() { Ok(()) } else { self.keep_whole() }
    }

    /// Returns the git folder itself, as an empty path, and the folders of the linked worktrees that
    /// the calls have touched.
    fn worktree_folders(&mut self) -> io::Result<Vec<PathBuf>> {
        let mut folders = vec![PathBuf::new()];
        if let Some(id) = self.get(When::Wanted, "worktrees")? {
            let is_touched = |id: FileId| !self.tree.files[id].entries.is_empty();
            let entries = self.tree.files[id].entries.iter().filter(|(_, slot)| slot.wanted.is_some_and(is_touched));
            folders.extend(entries.map(|(name, _)| Path::new("worktrees").join(name)));
        }
        Ok(folders)
    }
}
