//! Amends an undo so that every git repository stays sound, whatever others have built on the calls' work.
//!
//! Objects are only ever added. Refs and the index go by their values, so git's housekeeping is no conflict. Nothing is
//! put back that points to an object which git has pruned since.

mod index;
mod objects;
mod probe;
mod reflogs;
mod refs;
mod repository;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::Problem;
use super::disk::Disk;
use super::git_history::{GitHistory, INDEX};
use super::picture::{Id, Listed, Picture, TOP, When};
use crate::git_refs::PACKED;
use crate::journal::record::{Record, Update};
use crate::journal::{Journal, JournalError};
use probe::Probe;
use repository::Repository;

/// Git overwrites these at will, and nothing depends on them.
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
/// A folder in which the calls have touched none of these is no git directory, or needs no amending.
const KNOWN_ENTRIES: [&str; 10] =
    ["HEAD", "objects", "refs", PACKED, "reftable", "logs", INDEX, "worktrees", "lfs", "shallow"];
const UPDATES_PER_RECORD: usize = 10_000;

/// Where a folder is on the disk, and where the undo wants it.
#[derive(Default, Clone)]
struct Whereabouts {
    present: Option<PathBuf>,
    wanted: Option<PathBuf>,
}

impl Journal {
    /// Returns the records with which the undo has to end.
    pub(super) fn amend_for_git<'j>(
        &'j self,
        picture: &mut Picture<'j>,
        problems: &mut BTreeMap<PathBuf, Problem>,
        mut history: GitHistory,
    ) -> Result<Vec<Record>, JournalError> {
        let (disk, mut records) = (Disk::new(&self.proc_fds)?, Vec::new());
        let wanted: HashSet<_> = picture.list(When::Wanted).iter().map(|listed| listed.id).chain([TOP]).collect();
        for (id, whereabouts) in self.git_directories(picture)? {
            let mut repository = Repository::new(self, &disk, picture, &wanted, (id, whereabouts), &mut history);
            repository.take_problems(problems);
            records.extend(repository.amend()?);
            repository.return_problems(problems);
        }
        Ok(records)
    }

    /// The innermost first, so that a submodule's problems are settled before those of the repository around it.
    fn git_directories(&self, picture: &mut Picture<'_>) -> io::Result<Vec<(Id, Whereabouts)>> {
        let mut folders = HashMap::<Id, Whereabouts>::new();
        for when in [When::Present, When::Wanted] {
            for Listed { id, path, .. } in picture.list(when) {
                let is_touched =
                    KNOWN_ENTRIES.iter().any(|name| picture.objects[id].entries.contains_key(OsStr::new(name)));
                if is_touched && self.roots.iter().any(|root| path.starts_with(root)) {
                    let whereabouts = folders.entry(id).or_default();
                    *(if when == When::Present { &mut whereabouts.present } else { &mut whereabouts.wanted }) =
                        Some(path);
                }
            }
        }
        let mut found = Vec::new();
        for (id, whereabouts) in folders {
            let when = if whereabouts.wanted.is_some() { When::Wanted } else { When::Present };
            if is_git_directory(picture, id, when)? {
                found.push((id, whereabouts));
            }
        }
        found.sort_by_key(|(_, Whereabouts { present, wanted })| Reverse(present.clone().or(wanted.clone())));
        Ok(found)
    }
}

fn is_git_directory(picture: &mut Picture<'_>, folder: Id, when: When) -> io::Result<bool> {
    let mut has = |name: &str| io::Result::Ok(picture.find_below(folder, name.as_ref(), when)?.is_some());
    Ok(has("HEAD")? && has("objects")? && has("refs")?)
}

impl Repository<'_, '_> {
    fn amend(&mut self) -> Result<Vec<Record>, JournalError> {
        let Some(path) = self.whereabouts.wanted.clone() else {
            self.amend_removal()?;
            return Ok(Vec::new());
        };
        let is_brought_back_whole = self.get(When::Present, "objects")?.is_none() && self.problems.is_empty();
        self.keep_objects()?;
        if !is_brought_back_whole {
            let probe = self.probe()?;
            self.keep_needed_shallow_commits(&probe)?;
            self.amend_state(&probe)?;
        }
        let mut records = Vec::new();
        let record = |folder: &Path, updates: &[Update]| Record::Restored {
            git_dir: (&*path.join(folder).components().collect::<PathBuf>()).into(),
            updates: updates.to_vec(),
        };
        for folder in self.worktree_folders()? {
            records.push(record(&folder, self.index_update(&folder)?.as_slice()));
        }
        records.extend(self.ref_updates()?.chunks(UPDATES_PER_RECORD).map(|updates| record("".as_ref(), updates)));
        Ok(records)
    }

    fn amend_state(&mut self, probe: &Probe) -> io::Result<()> {
        let moves = self.amend_refs(probe)?;
        self.amend_reflogs(&moves, probe)?;
        self.amend_reftable()?;
        for folder in self.worktree_folders()? {
            self.amend_index(&folder, probe)?;
            self.amend_head(&folder, probe)?;
            for name in SCRATCH_FILES.map(|name| folder.join(name)) {
                if self.forget_problems(|path| path.starts_with(&name)) {
                    self.keep_present(&name)?;
                }
            }
        }
        // Git makes these folders when it first needs them.
        self.forget_problems(|path| path == "info");
        Ok(())
    }

    /// For a repository that the calls have made. Once someone else has worked in it, even a forced undo leaves it.
    fn amend_removal(&mut self) -> io::Result<()> {
        self.amend_state(&Probe::unavailable())?;
        self.forget_problems(|path| path.starts_with("objects") || path.starts_with("lfs"));
        if self.problems.is_empty() { Ok(()) } else { self.keep_whole() }
    }

    /// The git directory itself, as an empty path, and the records of the linked worktrees that the calls have touched.
    fn worktree_folders(&mut self) -> io::Result<Vec<PathBuf>> {
        let mut folders = vec![PathBuf::new()];
        if let Some(id) = self.get(When::Wanted, "worktrees")? {
            let is_touched = |id: Id| !self.picture.objects[id].entries.is_empty();
            let entries = self.picture.objects[id].entries.iter().filter(|(_, slot)| slot.now.is_some_and(is_touched));
            folders.extend(entries.map(|(name, _)| Path::new("worktrees").join(name)));
        }
        Ok(folders)
    }
}
