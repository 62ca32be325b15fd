//! Reverses records on a [`ShadowTree`], newest first, and finds the conflicts with other people's changes.
//!
//! After a conflict it continues as a forced undo would.

mod recognition;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::Conflict;
use super::git_history::GitHistory;
use super::shadow_tree::{ContentSource, FileId, FileVersion, Location, SavedFile, ShadowTree, When, folder_state};
use crate::host::Timestamp;
use crate::journal::record::{FileState, OsText, Record, SavedContent, SavedState};
use crate::journal::step::{Step, StepRecords};
use crate::journal::{Damage, Journal, JournalError};
use recognition::Search;

/// What a rewind is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To list or show changes.
    Describe,
    /// To plan an undo. That also takes the history of git's refs, and a search for hard links.
    Undo,
}

/// The state of the files while records are being reversed.
pub struct Rewind<'j> {
    journal: &'j Journal,
    pub tree: ShadowTree<'j>,
    /// The first conflict that was found at each path.
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    /// What the calls did to git. It is collected only for an undo.
    pub git: Option<GitHistory>,
    /// Whether some change has no record, or no saved content.
    pub is_incomplete: bool,
    /// The [`StepRecords::stamps`] of all steps so far, which are the change times that we caused ourselves.
    own_stamps: HashSet<(u64, Timestamp)>,
    /// The calls that have an open step.
    live_calls: HashSet<&'j str>,
    /// Whether to search the disk for a file's other names, so that its hard links are restored.
    searches_hard_links: bool,
    /// The new inode number of each file that has been removed and then recreated by an undo, by its old number.
    recreated_inodes: HashMap<u64, u64>,
    /// The last path of each file that the calls removed.
    removed_from: HashMap<FileId, PathBuf>,
    /// The paths of all files below the roots. It is built when it is first needed.
    names_by_inode: Option<HashMap<u64, Vec<PathBuf>>>,
}

/// The step whose records are being reversed.
struct StepContext<'s> {
    step: &'s Step,
    after_states: &'s HashMap<u64, FileState>,
}

impl<'j> Rewind<'j> {
    pub fn new(journal: &'j Journal, tree: ShadowTree<'j>, purpose: Purpose) -> Self {
        Self {
            journal,
            tree,
            conflicts: BTreeMap::new(),
            git: (purpose == Purpose::Undo).then(GitHistory::default),
            is_incomplete: false,
            live_calls: journal.steps.iter().filter(|step| step.is_open).map(|step| &*step.owner().call).collect(),
            own_stamps: HashSet::new(),
            recreated_inodes: HashMap::new(),
            removed_from: HashMap::new(),
            searches_hard_links: purpose == Purpose::Undo,
            names_by_inode: None,
        }
    }

    /// Reverses all records of a step. A record of a path outside the journal's roots counts as damage.
    pub fn reverse(&mut self, step: &Step, records: &StepRecords) -> Result<(), JournalError> {
        self.own_stamps.extend(&records.stamps);
        self.is_incomplete |= records.is_partial;
        if let Some(git) = &mut self.git {
            git.start_step();
        }
        let context = StepContext { step, after_states: &records.after_states };
        for (age, record) in records.changes.iter().rev().enumerate() {
            let paths = paths_in(record);
            let may_be_a_root =
                matches!(record, Record::Entered { .. } | Record::Changed { .. } | Record::Restored { .. });
            let is_root = |path: &Path| self.journal.roots.iter().any(|root| root == path);
            if !paths.iter().all(|path| self.is_below_a_root(path) || (may_be_a_root && is_root(path))) {
                return Err(step.damaged(Damage::Outside));
            }
            let mut reverse = || {
                // The writer may have been killed between its last record and that record's change.
                let was_not_made = age == 0 && step.end.is_none() && self.is_unapplied(record)?;
                if was_not_made {
                    return Ok(());
                }
                if let Some(git) = &mut self.git {
                    git.observe(record, &paths, &mut self.tree)?;
                }
                self.reverse_one(record, &context)
            };
            reverse().map_err(|error| {
                JournalError::File(paths.first().copied().unwrap_or(Path::new("")).to_owned(), error)
            })?;
        }
        Ok(())
    }

    fn is_below_a_root(&self, path: &Path) -> bool {
        path.components().skip(1).all(|part| matches!(part, Component::Normal(_)))
            && self.journal.roots.iter().any(|root| path.starts_with(root) && path != root)
    }

    /// Returns the location of `path` and its file in the wanted version. `suggested` is as for [`ShadowTree::slot`].
    fn find(&mut self, path: &Path, suggested: Option<FileState>) -> io::Result<Option<(Location, FileId)>> {
        let Some(location) = self.tree.location_of(path, When::Wanted)? else { return Ok(None) };
        Ok(self.tree.slot(&location, suggested)?.wanted.map(|id| (location, id)))
    }

    /// Records a conflict, unless the path has one already. Without a disk there is nothing to conflict with.
    fn add_conflict(&mut self, path: &Path, conflict: Conflict) {
        if self.tree.disk.is_some() {
            self.conflicts.entry(path.to_owned()).or_insert(conflict);
        }
    }

    fn reverse_one(&mut self, record: &Record, context: &StepContext<'_>) -> io::Result<()> {
        let file_state = FileState { mode: libc::S_IFREG, ..FileState::default() };
        match record {
            Record::Created { path: OsText(path), run, folder, .. } => {
                let Some((location, id)) = self.find(path, Some(if *folder { folder_state() } else { file_state }))?
                else {
                    return Ok(());
                };
                let state = self.tree.state(id);
                if state.is_folder() != *folder {
                    self.add_conflict(&self.display_path(id, path), Conflict::Changed);
                } else if !folder {
                    self.check_as_left(id, path, *run, context);
                }
                self.remove_name(path, &location, id)?;
            }
            Record::Linked { from: OsText(from), path: OsText(path) } => {
                let Some((location, id)) = self.find(path, Some(file_state))? else { return Ok(()) };
                let source = self.find(from, Some(file_state))?;
                let is_same_file = source.is_some_and(|(_, source)| {
                    source == id || self.tree.state(source).looks_like(&self.tree.state(id))
                });
                if !is_same_file {
                    self.add_conflict(&self.display_path(id, path), Conflict::Changed);
                }
                self.remove_name(path, &location, id)?;
            }
            Record::Removed { path: OsText(path), saved, .. } => self.restore_removed(path, saved, context.step)?,
            Record::Renamed { from: OsText(from), to: OsText(to), moved, replaced, exchange, .. } => {
                let arrived = self.find(to, Some(*moved))?;
                let other = if *exchange { self.find(from, Some(file_state))? } else { None };
                match (arrived, other) {
                    (Some((there, id)), Some((here, other))) if !from.starts_with(to) && !to.starts_with(from) => {
                        self.tree.set(&there, Some(other));
                        self.tree.set(&here, Some(id));
                    }
                    (Some((there, id)), _) => {
                        self.tree.set(&there, None);
                        self.put(from, id)?;
                    }
                    (None, _) => self.add_conflict(to, Conflict::Removed),
                }
                if let Some(saved) = replaced {
                    self.restore_removed(to, saved, context.step)?;
                }
            }
            Record::Changed { path, run, saved } => {
                self.reverse_change(path.as_ref().map(|OsText(path)| &**path), *run, saved, context)?
            }
            Record::Entered { path: OsText(path), run, before } => {
                if let Some((_, id)) = self.find(path, Some(*before))? {
                    self.restore_mtime(id, before, *run, context);
                }
            }
            Record::Abandoned => self.is_incomplete = true,
            Record::After { .. } | Record::Restamped { .. } | Record::Restored { .. } => {}
        }
        Ok(())
    }

    /// Gives a folder its earlier modification time, unless someone else has changed that time since the run.
    fn restore_mtime(&mut self, folder: FileId, before: &FileState, run: u64, context: &StepContext<'_>) {
        let file = &mut self.tree.files[folder];
        let state = &mut file.wanted.state;
        let is_as_left = context.after_states.get(&run).unwrap_or(before).mtime == state.mtime
            || context.step.may_have_changed_at(state.mtime);
        file.restores_mtime = is_as_left && state.is_folder();
        if file.restores_mtime {
            state.mtime = before.mtime;
        }
    }

    /// Removes a name from the wanted version. Whatever a folder still contains is someone else's, and so a conflict.
    fn remove_name(&mut self, path: &Path, location: &Location, id: FileId) -> io::Result<()> {
        if self.tree.state(id).is_folder() {
            for foreign in self.tree.load_all_below(id, When::Wanted)? {
                self.add_conflict(&self.display_path(id, path).join(foreign), Conflict::Created);
            }
        }
        self.tree.set(location, None);
        Ok(())
    }

    /// Gives a file the name `path` in the wanted version.
    /// It replaces whatever has that name, and creates missing folders.
    fn put(&mut self, path: &Path, id: FileId) -> io::Result<()> {
        let mut missing = Vec::new();
        for ancestor in path.ancestors() {
            if let Some(mut location) = self.tree.location_of(ancestor, When::Wanted)? {
                if !self.is_below_a_root(ancestor) {
                    return Err(io::Error::other("its shared folder is gone, or is now reached through a symlink"));
                }
                if let Some(occupant) = self.tree.slot(&location, None)?.wanted {
                    self.add_conflict(ancestor, Conflict::Created);
                    self.remove_name(ancestor, &location, occupant)?;
                } else if ancestor != path {
                    self.add_conflict(ancestor, Conflict::Removed);
                }
                for name in missing.into_iter().rev() {
                    let folder =
                        self.tree.add(FileVersion { state: folder_state(), source: ContentSource::None }, None);
                    self.tree.set(&location, Some(folder));
                    location = (folder, name);
                }
                self.tree.set(&location, Some(id));
                break;
            }
            missing.extend(ancestor.file_name().map(ToOwned::to_owned));
        }
        Ok(())
    }

    /// Returns where a record's saved content is, and notes if it was lost.
    fn source_of(&mut self, SavedState { state, content, crc, .. }: &SavedState, step: &Step) -> ContentSource {
        self.is_incomplete |= *content == SavedContent::Lost;
        match content {
            SavedContent::None => ContentSource::None,
            SavedContent::File(number) => {
                ContentSource::Saved(SavedFile { step: step.number, number: *number, size: state.size, crc: *crc })
            }
            SavedContent::Target(target) => ContentSource::Target(target.clone()),
            SavedContent::Lower(origin) => ContentSource::Lower(origin.0.clone()),
            SavedContent::Intact | SavedContent::Lost => ContentSource::Lost,
        }
    }

    /// Reverses the removal of the file that was at `path`.
    fn restore_removed(&mut self, path: &Path, saved: &SavedState, step: &Step) -> io::Result<()> {
        let state = &saved.state;
        // If someone has recreated a removed folder, that one is used.
        if state.is_folder() && self.find(path, None)?.is_some_and(|(_, id)| self.tree.state(id).is_folder()) {
            return Ok(());
        }
        let source = self.source_of(saved, step);
        // A file without saved content was created in this step, so all its names are about to be removed anyway.
        let is_new = source == ContentSource::None && state.kind() == FileType::RegularFile;
        let search = if is_new { Search::LoadedFiles } else { Search::AlsoDisk };
        let has_other_names = state.links > 1 && !state.is_folder() && !matches!(source, ContentSource::Lower(_));
        let linked = if has_other_names { self.identify(state, search)? } else { None };
        let id = linked.unwrap_or_else(|| self.tree.add(FileVersion { state: *state, source }, None));
        self.tree.files[id].restores_mtime = true;
        self.tree.files[id].xattrs.clone_from(&saved.xattrs);
        self.removed_from.entry(id).or_insert_with(|| path.to_owned());
        self.put(path, id)
    }

    /// Reverses a run of changes to a file's content or attributes.
    fn reverse_change(
        &mut self,
        path: Option<&Path>,
        run: u64,
        saved: &SavedState,
        context: &StepContext<'_>,
    ) -> io::Result<()> {
        let before = saved.state;
        let left = context.after_states.get(&run).copied();
        let found = match path {
            Some(path) => {
                self.find(path, Some(left.unwrap_or(FileState { size: u64::MAX, ..before })))?.map(|(_, id)| id)
            }
            None => self.identify(&left.unwrap_or(before), Search::AlsoDisk)?,
        };
        let Some(id) = found.filter(|id| self.tree.state(*id).kind() == before.kind()) else {
            let Some(path) = path else { return Ok(()) };
            self.add_conflict(path, if found.is_some() { Conflict::Changed } else { Conflict::Removed });
            return if saved.content == SavedContent::Intact {
                Ok(())
            } else {
                self.restore_removed(path, saved, context.step)
            };
        };
        let now = self.tree.state(id);
        self.check_as_left(id, path.unwrap_or(Path::new("")), run, context);
        let still_starts_with_old_content = left.is_some_and(|left| now.has_content_of(&left))
            || (context.step.may_have_changed_at(now.ctime) && now.size >= before.size);
        let source = match &saved.content {
            SavedContent::Intact if !before.is_folder() && still_starts_with_old_content => {
                self.tree.files[id].wanted.source.clone()
            }
            // It is a folder, or its earlier content is gone. Truncating it to the old length would only damage it.
            SavedContent::Intact => {
                let state = &mut self.tree.files[id].wanted.state;
                (state.mode, state.uid, state.gid) = (before.mode, before.uid, before.gid);
                self.restore_mtime(id, &before, run, context);
                let was_resized = !before.is_folder() && left.is_some_and(|left| left.size != before.size);
                if was_resized && let Some(path) = path {
                    self.conflicts.insert(path.to_owned(), Conflict::NotKept);
                }
                return Ok(());
            }
            _ => self.source_of(saved, context.step),
        };
        self.tree.files[id].wanted = FileVersion { state: before, source };
        Ok(())
    }
}

/// Returns the paths that a record names. For a rename or a link, the new path comes first.
fn paths_in(record: &Record) -> Vec<&Path> {
    match record {
        Record::Created { path, .. } | Record::Removed { path, .. } | Record::Entered { path, .. } => vec![&path.0],
        Record::Linked { from, path } | Record::Renamed { from, to: path, .. } => vec![&path.0, &from.0],
        Record::Changed { path, .. } => path.iter().map(|path| &*path.0).collect(),
        Record::Restored { git_dir, .. } => vec![&git_dir.0],
        Record::After { .. } | Record::Restamped { .. } | Record::Abandoned => Vec::new(),
    }
}
