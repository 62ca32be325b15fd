//! Records the creation, linking, renaming and removal of files.

use std::io;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, OFlags};
use vmtool_trace::OrTrace;

use super::content::ContentRisk;
use super::{FileRef, Recorder, TrackedFile};
use crate::files::read_link;
use crate::git_index::{self, Index};
use crate::host::{self, Stat};
use crate::journal::record::{Record, SavedContent, SavedState, Staged};

/// A change of names that is about to be made.
#[derive(Clone, Copy)]
pub(crate) enum NameChange<'a> {
    /// `original_inode` is set by an undo that recreates a file. See [`Record::Created`].
    Create {
        path: &'a Path,
        is_folder: bool,
        original_inode: Option<u64>,
    },
    Link {
        source: FileRef<'a>,
        path: &'a Path,
    },
    Remove(FileRef<'a>),
    /// `target` is the file that has the path `to` beforehand, if any does.
    Rename {
        source: FileRef<'a>,
        to: &'a Path,
        target: Option<FileRef<'a>>,
        is_exchange: bool,
    },
}

impl<'a> NameChange<'a> {
    /// Returns the existing files that the change involves.
    fn file_refs(self) -> impl Iterator<Item = FileRef<'a>> {
        let file_refs = match self {
            Self::Create { .. } => [None, None],
            Self::Link { source: file_ref, .. } | Self::Remove(file_ref) => [Some(file_ref), None],
            Self::Rename { source, target, .. } => [Some(source), target],
        };
        file_refs.into_iter().flatten()
    }

    /// Returns the file that loses a name without getting another.
    fn victim(self) -> Option<FileRef<'a>> {
        match self {
            Self::Remove(victim) => Some(victim),
            Self::Rename { target, is_exchange: false, .. } => target,
            _ => None,
        }
    }
}

impl Recorder {
    /// Records `name_change`, and then calls `change` to make it. If that fails, the record is removed again.
    ///
    /// `folders` are those whose entries change, each with its attributes beforehand.
    pub fn record_name_change<T>(
        &mut self,
        folders: &[(&Path, &Stat)],
        name_change: NameChange<'_>,
        change: impl FnOnce() -> crate::Result<T>,
    ) -> crate::Result<T> {
        let touched =
            folders.iter().map(|(_, stat)| *stat).chain(name_change.file_refs().map(|file_ref| file_ref.stat));
        for stat in touched {
            self.keep_in_order(stat)?;
        }
        let written = self.write_ahead(|recorder| {
            for (path, stat) in folders {
                recorder.record_folder(path, stat)?;
            }
            let position = recorder.step()?.position;
            let reserved = name_change.victim().and_then(|victim| recorder.reserved_number(victim.stat));
            let number = reserved.unwrap_or_else(|| recorder.next_number());
            let appended =
                recorder.build_record(name_change, number).and_then(|record| recorder.step()?.append([record]));
            if let Err(error) = appended {
                if !recorder.scheduler.is_deferred() {
                    recorder.discard_content(name_change, number);
                }
                return Err(error);
            }
            Ok((position, number))
        })?;
        let outcome = change();
        match (written, &outcome, name_change.victim()) {
            (Some((position, number)), Err(_), _) => {
                // If the record cannot be removed, the step is dropped without an end. A reader checks whether the last
                // change of such a step was really made.
                if self.step().and_then(|step| step.truncate_to(position)).ok_or_trace("remove a record").is_none() {
                    self.step = None;
                    self.forget_tracked_files();
                }
                self.discard_content(name_change, number);
            }
            (_, Ok(_), Some(victim)) => {
                self.tracked.remove(&victim.stat.identity);
            }
            _ => {}
        }
        // This is not left to the caller, which may know other files by these names, or none.
        for file_ref in name_change.file_refs() {
            if let Ok(now) = host::stat(file_ref.file) {
                self.note_changed(&Stat { identity: file_ref.stat.identity, ..now });
            }
        }
        outcome
    }

    /// Records a folder's state before its entries change, unless the step has it already.
    fn record_folder(&mut self, path: &Path, stat: &Stat) -> io::Result<()> {
        if self.tracked.get(&stat.identity).is_some_and(|tracked| tracked.is_new)
            || self.current_tracked(stat).is_some()
        {
            return Ok(());
        }
        let run = self.next_number();
        let state = stat.into();
        self.step()?.append([Record::Entered { path: path.into(), run, before: state }])?;
        let tracked =
            TrackedFile { run, state, unsaved_length: 0, is_new: false, covers_attributes: false, sync_ticket: 0 };
        self.tracked.insert(stat.identity, tracked);
        Ok(())
    }

    /// Builds the record of `name_change`, and saves the content that it destroys as the step's file `number`.
    fn build_record(&mut self, name_change: NameChange<'_>, number: u64) -> io::Result<Record> {
        // This forgets each file that someone else has changed since, so that their change is not taken for ours.
        for file_ref in name_change.file_refs() {
            self.current_tracked(file_ref.stat);
        }
        Ok(match name_change {
            NameChange::Create { path, is_folder, original_inode } => {
                Record::Created { path: path.into(), run: number, folder: is_folder, original_inode }
            }
            NameChange::Link { source, path } => Record::Linked { from: source.path.into(), path: path.into() },
            NameChange::Remove(victim) => {
                let refs = self.ref_updates(victim.path, Some(victim), None);
                Record::Removed { path: victim.path.into(), saved: self.save_removed(victim, number)?, refs }
            }
            NameChange::Rename { source, to, target, is_exchange } => {
                let after = if git_index::is_at(to) { self.staged_digest(source) } else { None };
                let staged =
                    after.map(|after| Staged { before: target.and_then(|old| self.staged_digest(old)), after });
                let refs = if is_exchange { None } else { self.ref_updates(to, target, Some(source)) };
                let replaced = name_change.victim().map(|victim| self.save_removed(victim, number)).transpose()?;
                Record::Renamed {
                    from: source.path.into(),
                    to: to.into(),
                    moved: source.stat.into(),
                    replaced,
                    exchange: is_exchange,
                    staged,
                    refs,
                }
            }
        })
    }

    /// Returns the digest of what a git index stages, or `None` if the file is not a readable index.
    fn staged_digest(&self, index: FileRef<'_>) -> Option<String> {
        if index.stat.identity.kind() != FileType::RegularFile {
            return None;
        }
        let file = self.proc_fds.reopen(index.file, OFlags::RDONLY).ok()?;
        let bytes = git_index::read_bytes(&file.into()).ok()?;
        Some(Index::parse(&bytes, |name| git_index::read_beside(index.path, name, &self.proc_fds))?.digest())
    }

    /// Saves a file that is about to lose a name.
    /// Its content is skipped if this step has created it or saved it already.
    fn save_removed(&mut self, victim: FileRef<'_>, number: u64) -> io::Result<SavedState> {
        let is_last_name = victim.stat.links == 1;
        let is_covered = self
            .current_tracked(victim.stat)
            .is_some_and(|tracked| tracked.is_new || (is_last_name && tracked.unsaved_length == 0));
        let risk = if is_last_name { ContentRisk::Deletion } else { ContentRisk::None };
        if let Some(origin) = victim.origin.filter(|_| victim.stat.identity.kind() == FileType::RegularFile) {
            let content = SavedContent::Lower(origin.into());
            return Ok(SavedState { state: victim.stat.into(), content, crc: None, xattrs: None });
        }
        Ok(match victim.stat.identity.kind() {
            FileType::Symlink => self.save_metadata(victim, SavedContent::Target(read_link(victim.file)?)),
            FileType::RegularFile if !is_covered => self.save_content(victim, number, risk)?,
            _ => self.save_metadata(victim, SavedContent::None),
        })
    }

    /// Removes the content that was saved for a change that has not been made.
    fn discard_content(&mut self, name_change: NameChange<'_>, number: u64) {
        if let Some((victim, step)) = name_change.victim().zip(self.step.as_ref()) {
            // Many changes save no content, and then there is no such file.
            fs::unlinkat(&step.folder, number.to_string(), AtFlags::empty()).ok();
            self.linked_files.remove(&victim.stat.identity);
            self.tasks.forget_file(victim.stat.identity);
        }
    }

    /// Starts to track a new file. Call it directly after the [`NameChange::Create`] that made the file.
    pub fn note_created(&mut self, stat: &Stat) {
        if self.step.is_some() && !self.usage().is_abandoned {
            let tracked = TrackedFile {
                run: self.last_number,
                state: stat.into(),
                unsaved_length: 0,
                is_new: true,
                covers_attributes: true,
                sync_ticket: 0,
            };
            self.tracked.insert(stat.identity, tracked);
            self.note_changed(stat);
        }
    }
}
