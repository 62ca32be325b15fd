//! Reverses records on a [`Picture`], newest first, and notes where someone else has been at the same files. It goes on
//! as a forced undo would.

mod recognition;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::Problem;
use super::git_history::GitHistory;
use super::picture::{Id, Picture, Place, SavedFile, Source, Version, When, folder_state};
use crate::host::Time;
use crate::journal::record::{Content, Record, Saved, State, Text};
use crate::journal::step::{Records, Step};
use crate::journal::{Damage, Journal, JournalError};

pub struct Rewind<'j> {
    journal: &'j Journal,
    pub picture: Picture<'j>,
    /// The first that each path has.
    pub problems: BTreeMap<PathBuf, Problem>,
    /// Only an undo needs it.
    pub git: Option<GitHistory>,
    /// Some change has no record, or no saved content.
    pub is_incomplete: bool,
    /// Those of [`Records::stamps`] for all steps that bear on the files.
    own_stamps: HashSet<(u64, Time)>,
    /// The calls that have an open step.
    live_calls: HashSet<&'j str>,
    /// Whether to search the disk for a file's other names, so that hard links are made again.
    pub joins_links: bool,
    /// The inodes of files that have been removed and brought back since, each with its new one.
    reborn: HashMap<u64, u64>,
    removed_from: HashMap<Id, PathBuf>,
    names_by_inode: Option<HashMap<u64, Vec<PathBuf>>>,
}

/// The step in hand.
struct Context<'s> {
    step: &'s Step,
    afters: &'s HashMap<u64, State>,
}

impl<'j> Rewind<'j> {
    pub fn new(journal: &'j Journal, picture: Picture<'j>) -> Self {
        let (problems, own_stamps, reborn, removed_from) = Default::default();
        Self {
            journal,
            picture,
            problems,
            git: None,
            is_incomplete: false,
            live_calls: journal.steps.iter().filter(|step| step.is_open).map(|step| &*step.owner().call).collect(),
            own_stamps,
            reborn,
            removed_from,
            joins_links: false,
            names_by_inode: None,
        }
    }

    pub fn reverse(&mut self, step: &Step, records: &Records) -> Result<(), JournalError> {
        self.own_stamps.extend(&records.stamps);
        self.is_incomplete |= records.are_partial;
        self.git.iter_mut().for_each(GitHistory::start_step);
        let context = Context { step, afters: &records.afters };
        for (age, record) in records.changes.iter().rev().enumerate() {
            let paths = paths_in(record);
            let may_be_a_root = matches!(record, Record::Entered { .. } | Record::Changed { .. });
            if !paths.iter().all(|path| {
                self.is_below_a_root(path) || (may_be_a_root && self.journal.roots.iter().any(|root| root == path))
            }) {
                return Err(step.damaged(Damage::Outside));
            }
            let mut reverse = || {
                // Its writer may have been killed between the record and the change.
                let was_not_made = age == 0 && step.end.is_none() && self.is_still_to_come(record)?;
                if was_not_made {
                    return Ok(());
                }
                self.git.iter_mut().try_for_each(|git| git.observe(record, &paths, &mut self.picture))?;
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

    fn find(&mut self, path: &Path, suggested: Option<State>) -> io::Result<Option<(Place, Id)>> {
        let Some(place) = self.picture.place_of(path, When::Wanted)? else { return Ok(None) };
        Ok(self.picture.slot(&place, suggested)?.now.map(|id| (place, id)))
    }

    fn note(&mut self, path: &Path, problem: Problem) {
        if self.picture.disk.is_some() {
            self.problems.entry(path.to_owned()).or_insert(problem);
        }
    }

    fn reverse_one(&mut self, record: &Record, context: &Context<'_>) -> io::Result<()> {
        let file_state = State { mode: libc::S_IFREG, ..State::default() };
        match record {
            Record::Created { path: Text(path), run, folder, .. } => {
                let Some((place, id)) = self.find(path, Some(if *folder { folder_state() } else { file_state }))?
                else {
                    return Ok(());
                };
                let state = self.picture.state(id);
                if state.is_folder() != *folder {
                    self.note(&self.last_name(id, path), Problem::Changed);
                } else if !folder {
                    self.check_as_left(id, path, *run, context);
                }
                self.take_away(path, &place, id)?;
            }
            Record::Linked { from: Text(from), path: Text(path) } => {
                let Some((place, id)) = self.find(path, Some(file_state))? else { return Ok(()) };
                let source = self.find(from, Some(file_state))?;
                if !source.is_some_and(|(_, source)| {
                    source == id || self.picture.state(source).looks_like(&self.picture.state(id))
                }) {
                    self.note(&self.last_name(id, path), Problem::Changed);
                }
                self.take_away(path, &place, id)?;
            }
            Record::Removed { path: Text(path), saved, .. } => self.bring_back(path, saved, context.step)?,
            Record::Renamed { from: Text(from), to: Text(to), moved, replaced, exchange, .. } => {
                let arrived = self.find(to, Some(*moved))?;
                let other = if *exchange { self.find(from, Some(file_state))? } else { None };
                match (arrived, other) {
                    (Some((there, id)), Some((here, other))) if !from.starts_with(to) && !to.starts_with(from) => {
                        self.picture.set(&there, Some(other));
                        self.picture.set(&here, Some(id));
                    }
                    (Some((there, id)), _) => {
                        self.picture.set(&there, None);
                        self.put(from, id)?;
                    }
                    (None, _) => self.note(to, Problem::Removed),
                }
                replaced.iter().try_for_each(|saved| self.bring_back(to, saved, context.step))?;
            }
            Record::Changed { path, run, saved } => {
                self.change_back(path.as_ref().map(|Text(path)| &**path), *run, saved, context)?
            }
            Record::Entered { path: Text(path), run, before } => {
                if let Some((_, id)) = self.find(path, Some(*before))? {
                    self.set_time_back(id, before, *run, context);
                }
            }
            Record::Abandoned => self.is_incomplete = true,
            Record::After { .. } | Record::Restamped { .. } | Record::Restored { .. } => {}
        }
        Ok(())
    }

    fn set_time_back(&mut self, folder: Id, before: &State, run: u64, context: &Context<'_>) {
        let object = &mut self.picture.objects[folder];
        let now = &mut object.now.state;
        let is_as_left = context.afters.get(&run).unwrap_or(before).modified == now.modified
            || context.step.may_explain(now.modified);
        object.restores_time = is_as_left && now.is_folder();
        if object.restores_time {
            now.modified = before.modified;
        }
    }

    fn take_away(&mut self, path: &Path, place: &Place, id: Id) -> io::Result<()> {
        if self.picture.state(id).is_folder() {
            for foreign in self.picture.load_all_below(id, When::Wanted)? {
                self.note(&self.last_name(id, path).join(foreign), Problem::Created);
            }
        }
        self.picture.set(place, None);
        Ok(())
    }

    /// Gives an object a name, over whatever has it, and with the folders that it needs.
    fn put(&mut self, path: &Path, id: Id) -> io::Result<()> {
        let mut missing = Vec::new();
        for ancestor in path.ancestors() {
            if let Some(place) = self.picture.place_of(ancestor, When::Wanted)? {
                if !self.is_below_a_root(ancestor) {
                    return Err(io::Error::other("its shared folder is gone, or is now reached through a symlink"));
                }
                if let Some(occupant) = self.picture.slot(&place, None)?.now {
                    self.note(ancestor, Problem::Created);
                    self.take_away(ancestor, &place, occupant)?;
                } else if ancestor != path {
                    self.note(ancestor, Problem::Removed);
                }
                let place = missing.into_iter().rev().fold(place, |place, name| {
                    let folder = self.picture.add(Version { state: folder_state(), source: Source::None }, None);
                    self.picture.set(&place, Some(folder));
                    (folder, name)
                });
                self.picture.set(&place, Some(id));
                break;
            }
            missing.extend(ancestor.file_name().map(ToOwned::to_owned));
        }
        Ok(())
    }

    fn source_of(&mut self, Saved { state, content, crc, .. }: &Saved, step: &Step) -> Source {
        self.is_incomplete |= *content == Content::Lost;
        match content {
            Content::None => Source::None,
            Content::File(number) => {
                Source::Saved(SavedFile { step: step.number, number: *number, size: state.size, crc: *crc })
            }
            Content::Target(target) => Source::Target(target.clone()),
            Content::Intact | Content::Lost => Source::Lost,
        }
    }

    fn bring_back(&mut self, path: &Path, saved: &Saved, step: &Step) -> io::Result<()> {
        let state = &saved.state;
        // A folder that someone has made again will do.
        if state.is_folder() && self.find(path, None)?.is_some_and(|(_, id)| self.picture.state(id).is_folder()) {
            return Ok(());
        }
        let source = self.source_of(saved, step);
        // All names of a file that its step has made are about to go anyway.
        let is_new = source == Source::None && state.kind() == FileType::RegularFile;
        let has_other_names = state.links > 1 && !state.is_folder();
        let twin = if has_other_names { self.identify(state, !is_new)? } else { None };
        let id = twin.unwrap_or_else(|| self.picture.add(Version { state: *state, source }, None));
        self.picture.objects[id].restores_time = true;
        self.picture.objects[id].xattrs.clone_from(&saved.xattrs);
        self.removed_from.entry(id).or_insert_with(|| path.to_owned());
        self.put(path, id)
    }

    fn change_back(&mut self, path: Option<&Path>, run: u64, saved: &Saved, context: &Context<'_>) -> io::Result<()> {
        let (before, left) = (saved.state, context.afters.get(&run).copied());
        let found = match path {
            Some(path) => self.find(path, Some(left.unwrap_or(State { size: u64::MAX, ..before })))?.map(|(_, id)| id),
            None => self.identify(&left.unwrap_or(before), true)?,
        };
        let (Some(id), path) = (found.filter(|id| self.picture.state(*id).kind() == before.kind()), path) else {
            let Some(path) = path else { return Ok(()) };
            self.note(path, if found.is_some() { Problem::Changed } else { Problem::Removed });
            return if saved.content == Content::Intact { Ok(()) } else { self.bring_back(path, saved, context.step) };
        };
        let now = self.picture.state(id);
        self.check_as_left(id, path.unwrap_or(Path::new("")), run, context);
        let holds_our_start = left.is_some_and(|left| now.has_content_of(&left))
            || (context.step.may_explain(now.changed) && now.size >= before.size);
        let source = match &saved.content {
            Content::Intact if !before.is_folder() && holds_our_start => self.picture.objects[id].now.source.clone(),
            // It is a folder, or what it held is gone, and cutting it to the old length would only spoil it.
            Content::Intact => {
                let state = &mut self.picture.objects[id].now.state;
                (state.mode, state.uid, state.gid) = (before.mode, before.uid, before.gid);
                self.set_time_back(id, &before, run, context);
                if let Some(path) =
                    path.filter(|_| !before.is_folder() && left.is_some_and(|left| left.size != before.size))
                {
                    self.problems.insert(path.to_owned(), Problem::NotKept);
                }
                return Ok(());
            }
            _ => self.source_of(saved, context.step),
        };
        self.picture.objects[id].now = Version { state: before, source };
        Ok(())
    }
}

fn paths_in(record: &Record) -> Vec<&Path> {
    match record {
        Record::Created { path, .. } | Record::Removed { path, .. } | Record::Entered { path, .. } => vec![&path.0],
        Record::Linked { from, path } | Record::Renamed { from, to: path, .. } => vec![&path.0, &from.0],
        Record::Changed { path, .. } => path.iter().map(|path| &*path.0).collect(),
        Record::After { .. } | Record::Restamped { .. } | Record::Restored { .. } | Record::Abandoned => Vec::new(),
    }
}
