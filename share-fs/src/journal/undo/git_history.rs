//! What the calls did to git repositories, gathered while their records are reversed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::picture::{Id, Picture, Version};
use crate::git_objects;
use crate::git_refs::{self, PACKED};
use crate::journal::record::{Content, Record, Staged, Text, Update};

pub const INDEX: &str = "index";

/// What the calls did to one ref's value, or to what an index stages.
#[derive(Clone)]
pub struct Chain {
    /// What the first call found.
    pub before: Option<String>,
    /// What the last call left.
    pub after: Option<String>,
    /// Someone else changed it between two calls.
    pub is_broken: bool,
    /// No call did more than write the same value again.
    pub is_idle: bool,
}

impl Chain {
    /// Whether only the calls have changed it, given its value now.
    pub fn explains(&self, present: Option<&String>) -> bool {
        !self.is_broken && self.after.as_ref() == present
    }
}

/// Of one git directory, by paths from there.
#[derive(Default)]
pub struct DirectoryHistory {
    pub chains: BTreeMap<PathBuf, Chain>,
    /// Files and folders that were changed in a way whose effect on refs or on the index is not recorded.
    pub opaque: BTreeSet<PathBuf>,
    /// Each object file that a call added, as it was then. The oldest is last.
    pub new_objects: BTreeMap<PathBuf, Vec<(Id, Version)>>,
}

impl DirectoryHistory {
    /// If so, a ref or the index is restored like any other file.
    pub fn is_opaque(&self, name: &Path) -> bool {
        name.ancestors().any(|part| self.opaque.contains(part))
            || (name != INDEX && self.opaque.contains(Path::new(PACKED)))
    }

    fn add_earlier(&mut self, name: &Path, before: &Option<String>, after: &Option<String>) {
        let first = || Chain { before: after.clone(), after: after.clone(), is_broken: false, is_idle: true };
        let chain = self.chains.entry(name.to_owned()).or_insert_with(first);
        chain.is_broken |= chain.before != *after;
        chain.is_idle &= before == after;
        chain.before.clone_from(before);
    }
}

/// By folder. Whether a folder really is a git directory is decided later.
#[derive(Default)]
pub struct GitHistory {
    pub directories: HashMap<Id, DirectoryHistory>,
    /// The folders for whose refs the undo that is being reversed has said what it did, and those for whose index it has.
    explained_refs: BTreeSet<Id>,
    explained_indexes: BTreeSet<Id>,
}

impl GitHistory {
    pub fn start_step(&mut self) {
        self.explained_refs.clear();
        self.explained_indexes.clear();
    }

    /// Must be called just before `record` is reversed on `picture`. `paths` are those that it names.
    pub fn observe(&mut self, record: &Record, paths: &[&Path], picture: &mut Picture<'_>) -> io::Result<()> {
        match record {
            Record::Restored { git_dir: Text(git_dir), updates } => {
                if let Some(folder) = picture.find(git_dir)? {
                    self.explained_refs.insert(folder);
                    self.explained_indexes
                        .extend(updates.iter().any(|update| update.name.0 == *INDEX).then_some(folder));
                    self.add_updates(folder, updates);
                }
            }
            Record::Removed { path: Text(path), refs: Some(updates), .. }
            | Record::Renamed { to: Text(path), refs: Some(updates), .. } => {
                for (git_dir, _) in git_refs::splits(path) {
                    picture.find(git_dir)?.into_iter().for_each(|folder| self.add_updates(folder, updates));
                }
                // The source is a lock file, unless someone has moved a ref by hand.
                self.add_opaque(paths.get(1..).unwrap_or_default(), picture)?;
            }
            Record::Renamed { to: Text(to), staged: Some(Staged { before, after }), .. } => {
                if let Some(folder) =
                    picture.find(to.parent().unwrap_or(to))?.filter(|id| !self.explained_indexes.contains(id))
                {
                    self.directories.entry(folder).or_default().add_earlier(
                        INDEX.as_ref(),
                        before,
                        &Some(after.clone()),
                    );
                }
            }
            // Git makes and removes the folders of refs as it needs them.
            Record::Entered { .. } | Record::Created { folder: true, .. } => {}
            Record::Removed { saved, .. } if saved.state.is_folder() => {}
            // Only its mode or its time has changed.
            Record::Changed { saved, .. } if saved.content == Content::Intact => {}
            _ => self.add_opaque(paths, picture)?,
        }
        if let Record::Created { path, folder: false, .. }
        | Record::Linked { path, .. }
        | Record::Renamed { to: path, .. } = record
            && let Some((git_dir, name)) = git_objects::split(&path.0)
            && let Some((folder, object)) = picture.find(git_dir)?.zip(picture.find(&path.0)?)
        {
            let versions = self.directories.entry(folder).or_default().new_objects.entry(name.to_owned());
            versions.or_default().push((object, picture.objects[object].now.clone()));
        }
        Ok(())
    }

    fn add_updates(&mut self, folder: Id, updates: &[Update]) {
        let history = self.directories.entry(folder).or_default();
        for Update { name: Text(name), before, after } in updates {
            if name == INDEX || git_refs::is_name(name) {
                history.add_earlier(name, before, after);
            }
        }
    }

    fn add_opaque(&mut self, paths: &[&Path], picture: &mut Picture<'_>) -> io::Result<()> {
        for path in paths.iter().filter(|path| path.extension().is_none_or(|extension| extension != "lock")) {
            let index = path.parent().filter(|_| path.ends_with(INDEX)).map(|git_dir| (git_dir, Path::new(INDEX)));
            for (git_dir, name) in git_refs::splits(path).chain(index) {
                let explained = if name == INDEX { &self.explained_indexes } else { &self.explained_refs };
                if let Some(folder) = picture.find(git_dir)?.filter(|id| !explained.contains(id)) {
                    self.directories.entry(folder).or_default().opaque.insert(name.to_owned());
                }
            }
        }
        Ok(())
    }
}
