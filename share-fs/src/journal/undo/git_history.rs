//! Collects what the calls did to git repositories, while their records are being reversed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::shadow_tree::{FileId, FileVersion, ShadowTree};
use crate::git_objects;
use crate::git_refs::{self, PACKED};
use crate::journal::record::{GitUpdate, OsText, Record, SavedContent, Staged};

/// The name of git's index in a git folder.
pub const INDEX: &str = "index";

/// What the calls did to one ref's value, or to what an index stages.
#[derive(Clone)]
pub struct ValueHistory {
    /// The value before the first call.
    pub before: Option<String>,
    /// The value after the last call.
    pub after: Option<String>,
    /// Whether someone else changed it between two calls.
    pub has_outside_change: bool,
    /// Whether the calls only wrote the same value again.
    pub is_noop: bool,
}

impl ValueHistory {
    /// Returns whether only the calls have changed it, given its `present` value.
    pub fn explains(&self, present: Option<&String>) -> bool {
        !self.has_outside_change && self.after.as_ref() == present
    }
}

/// What the calls did to one git folder. Paths are relative to that folder.
#[derive(Default)]
pub struct GitDirHistory {
    /// The history of each ref, and of the index.
    pub values: BTreeMap<PathBuf, ValueHistory>,
    /// Files and folders that were changed in a way whose effect on refs or on the index is not recorded.
    pub opaque: BTreeSet<PathBuf>,
    /// Each object file that a call added, in the versions that the calls gave it. The oldest is last.
    pub new_objects: BTreeMap<PathBuf, Vec<(FileId, FileVersion)>>,
}

impl GitDirHistory {
    /// Returns whether the values of a ref or the index are unknown. If so, it is restored like any other file.
    pub fn is_opaque(&self, name: &Path) -> bool {
        name.ancestors().any(|part| self.opaque.contains(part))
            || (name != INDEX && self.opaque.contains(Path::new(PACKED)))
    }

    /// Adds a change that happened before all that have been added so far.
    fn add_earlier(&mut self, name: &Path, before: &Option<String>, after: &Option<String>) {
        let first =
            || ValueHistory { before: after.clone(), after: after.clone(), has_outside_change: false, is_noop: true };
        let history = self.values.entry(name.to_owned()).or_insert_with(first);
        history.has_outside_change |= history.before != *after;
        history.is_noop &= before == after;
        history.before.clone_from(before);
    }
}

/// What the calls did to each folder that may be a git folder. Whether it really is one is decided later.
#[derive(Default)]
pub struct GitHistory {
    pub git_dirs: HashMap<FileId, GitDirHistory>,
    /// The folders for whose refs, and for whose index, the current step has a `Restored` record. That record replaces
    /// what the step's other records would suggest.
    explained_refs: BTreeSet<FileId>,
    explained_indexes: BTreeSet<FileId>,
}

impl GitHistory {
    /// Must be called before the records of each step are observed.
    pub fn start_step(&mut self) {
        self.explained_refs.clear();
        self.explained_indexes.clear();
    }

    /// Notes what `record` did to git. Call it just before the record is reversed on `tree`.
    /// `paths` are those that it names.
    pub fn observe(&mut self, record: &Record, paths: &[&Path], tree: &mut ShadowTree<'_>) -> io::Result<()> {
        match record {
            Record::Restored { git_dir: OsText(git_dir), updates } => {
                if let Some(folder) = tree.find(git_dir)? {
                    self.explained_refs.insert(folder);
                    if updates.iter().any(|update| update.name.0 == *INDEX) {
                        self.explained_indexes.insert(folder);
                    }
                    self.add_updates(folder, updates);
                }
            }
            Record::Removed { path: OsText(path), refs: Some(updates), .. }
            | Record::Renamed { to: OsText(path), refs: Some(updates), .. } => {
                for (git_dir, _) in git_refs::splits(path) {
                    if let Some(folder) = tree.find(git_dir)? {
                        self.add_updates(folder, updates);
                    }
                }
                // The source of a rename is a lock file, unless someone has moved a ref by hand.
                self.add_opaque(paths.get(1..).unwrap_or_default(), tree)?;
            }
            Record::Renamed { to: OsText(to), staged: Some(Staged { before, after }), .. } => {
                let folder = tree.find(to.parent().unwrap_or(to))?;
                if let Some(folder) = folder.filter(|id| !self.explained_indexes.contains(id)) {
                    let history = self.git_dirs.entry(folder).or_default();
                    history.add_earlier(INDEX.as_ref(), before, &Some(after.clone()));
                }
            }
            // Git makes and removes the folders of refs as it needs them.
            Record::Entered { .. } | Record::Created { folder: true, .. } => {}
            Record::Removed { saved, .. } if saved.state.is_folder() => {}
            // Only its mode or its time has changed.
            Record::Changed { saved, .. } if saved.content == SavedContent::Intact => {}
            _ => self.add_opaque(paths, tree)?,
        }
        if let Record::Created { path, folder: false, .. }
        | Record::Linked { path, .. }
        | Record::Renamed { to: path, .. } = record
            && let Some((git_dir, name)) = git_objects::split(&path.0)
            && let Some((folder, object)) = tree.find(git_dir)?.zip(tree.find(&path.0)?)
        {
            let versions = self.git_dirs.entry(folder).or_default().new_objects.entry(name.to_owned());
            versions.or_default().push((object, tree.files[object].wanted.clone()));
        }
        Ok(())
    }

    fn add_updates(&mut self, folder: FileId, updates: &[GitUpdate]) {
        let history = self.git_dirs.entry(folder).or_default();
        for GitUpdate { name: OsText(name), before, after } in updates {
            if name == INDEX || git_refs::is_ref_name(name) {
                history.add_earlier(name, before, after);
            }
        }
    }

    /// Marks the refs and indexes among `paths` as changed in an unknown way.
    fn add_opaque(&mut self, paths: &[&Path], tree: &mut ShadowTree<'_>) -> io::Result<()> {
        for path in paths.iter().filter(|path| path.extension().is_none_or(|extension| extension != "lock")) {
            let index = path.parent().filter(|_| path.ends_with(INDEX)).map(|git_dir| (git_dir, Path::new(INDEX)));
            for (git_dir, name) in git_refs::splits(path).chain(index) {
                let explained = if name == INDEX { &self.explained_indexes } else { &self.explained_refs };
                if let Some(folder) = tree.find(git_dir)?.filter(|id| !explained.contains(id)) {
                    self.git_dirs.entry(folder).or_default().opaque.insert(name.to_owned());
                }
            }
        }
        Ok(())
    }
}
