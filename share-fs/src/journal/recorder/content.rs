//! Saves a file's content and attributes, as cheaply as is safe.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::OFlags;

use super::jobs::{Checksum, ReplaceLink, SaveCopy};
use super::{FileRef, Recorder, TrackedFile};
use crate::files;
use crate::host::{self, Identity, Stat};
use crate::journal::record::{FileState, Record, SavedContent, SavedState, step_name};
use crate::journal::writer::create_in;
use crate::journal::xattrs;
use crate::task::{Job, Task};

/// A file of at least this size is not copied when it is only appended to.
/// A smaller one is, so that a forced undo can restore it whatever followed.
const LARGE_FILE_SIZE: u64 = 1 << 20;
/// The least space that a saved file is counted as.
const BLOCK: u64 = 4096;

/// What is about to happen to the content that is saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ContentRisk {
    /// The content stays where it is, because the file only grows or keeps another name.
    None,
    /// The content is about to be overwritten or truncated.
    Overwrite,
    /// The file is about to lose its last name. It needs no copy if it can be hard-linked into the journal.
    Deletion,
}

impl Recorder {
    /// Saves a file's state and extended attributes, for `content` that needs no file in the step.
    pub(super) fn save_metadata(&self, file_ref: FileRef<'_>, content: SavedContent) -> SavedState {
        // Opening a file may lift its mode, which must not happen to an overlay's lower file.
        let opened = file_ref.origin.is_none().then(|| self.open_for_reading(file_ref).ok()).flatten();
        let xattrs = opened.and_then(|file| xattrs::read(&file));
        SavedState { state: file_ref.stat.into(), content, crc: None, xattrs }
    }

    fn open_for_reading(&self, file_ref: FileRef<'_>) -> io::Result<File> {
        files::reopen(&self.proc_fds, file_ref.file, OFlags::RDONLY)
    }

    /// Saves a regular file as the step's file `number`.
    /// A copy of content that is at risk is synced before this returns.
    ///
    /// If the file exceeds the call's budget or cannot be read, its content is recorded as lost.
    pub(super) fn save_content(
        &mut self,
        file_ref: FileRef<'_>,
        number: u64,
        risk: ContentRisk,
    ) -> io::Result<SavedState> {
        let size = file_ref.stat.blocks.saturating_mul(512).max(BLOCK);
        // Large files, such as build products, may fill 80% of the budget and small ones 90%. That leaves room for
        // sources after the large files, and for the records and for later calls after both.
        let tenths = if size < LARGE_FILE_SIZE { 9 } else { 8 };
        let being_copied: u64 = self.tasks.copies.others(file_ref.stat.identity).map(|task| task.job.space).sum();
        let room = (self.budget / 10 * tenths).saturating_sub(self.usage().bytes + self.step()?.bytes() + being_copied);
        let state = FileState::from(file_ref.stat);
        let opened = if size <= room { Some(self.open_for_reading(file_ref)) } else { None };
        let source = match opened {
            Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            Some(Ok(source)) => Arc::new(source),
            _ => {
                tracing::debug!("the journal cannot keep the content of {:?} ({size} bytes)", file_ref.path);
                self.report.is_incomplete = true;
                return Ok(SavedState { state, content: SavedContent::Lost, crc: None, xattrs: None });
            }
        };
        let linked = if risk == ContentRisk::Deletion { self.save_as_link(file_ref, &source, number)? } else { None };
        let (number, crc) = match linked {
            Some(crc) => (number, crc),
            None => self.save_as_copy(file_ref.stat, &source, size, risk != ContentRisk::None, number)?,
        };
        let step = self.step()?;
        if risk == ContentRisk::Deletion {
            step.sync_soon();
        }
        step.saved_bytes += size;
        Ok(SavedState { state, content: SavedContent::File(number), crc: Some(crc), xattrs: xattrs::read(&source) })
    }

    /// Returns the result of a task that reads the file which `stat` describes, or defers the request until there is one.
    ///
    /// A file that its owner cannot read is not waited for. Each attempt would lift its mode, and so change its stamp.
    fn await_content<J: Job<Output = crate::Result<u32>>>(&self, task: &Arc<Task<J>>, stat: &Stat) -> io::Result<u32> {
        let result = if stat.mode & libc::S_IRUSR == 0 { task.result() } else { self.scheduler.result_of(task)? };
        Ok((*result)?)
    }

    /// Hard-links a file into the step as `number`, and returns its checksum. Returns `None` if it cannot be linked.
    fn save_as_link(&mut self, file_ref: FileRef<'_>, source: &Arc<File>, number: u64) -> io::Result<Option<u32>> {
        let Stat { identity, stamp, .. } = *file_ref.stat;
        let earlier = self.tasks.checksums.get(identity).filter(|task| task.job.stamp == stamp);
        let crc = match earlier {
            Some(task) => self.await_content(&task, file_ref.stat)?,
            None if self.scheduler.is_slow(stamp.size) => {
                let task = self.tasks.checksums.insert(identity, Checksum { source: source.clone(), stamp });
                self.await_content(&task, file_ref.stat)?
            }
            None => files::checksum(source, stamp.size)?,
        };
        let step = self.step.as_ref().ok_or(io::ErrorKind::NotFound)?;
        // The file system commits this link before the removal that follows, so it needs no sync.
        if self.proc_fds.link(file_ref.file, &step.folder, number.to_string().as_ref()).is_err() {
            return Ok(None);
        }
        self.linked_files.insert(identity, (step.number, number));
        Ok(Some(crc))
    }

    /// Returns the number of the copy that an earlier attempt has begun of this version of a file.
    pub(super) fn reserved_number(&self, stat: &Stat) -> Option<u64> {
        self.tasks.copies.get(stat.identity).filter(|task| task.job.stamp == stat.stamp).map(|task| task.job.number)
    }

    /// Copies a file into the step as `number`, unless an earlier attempt has. Returns the copy's number and checksum.
    fn save_as_copy(
        &mut self,
        stat: &Stat,
        source: &Arc<File>,
        space: u64,
        needs_sync: bool,
        number: u64,
    ) -> io::Result<(u64, u32)> {
        let task = match self.tasks.copies.get(stat.identity).filter(|task| task.job.stamp == stat.stamp) {
            Some(earlier) => earlier,
            None => {
                let folder = self.step()?.folder.clone();
                let job = SaveCopy {
                    source: source.clone(),
                    stamp: stat.stamp,
                    space,
                    copy: create_in(&folder, &number.to_string())?,
                    folder,
                    number,
                    is_synced: needs_sync,
                    is_kept: AtomicBool::new(false),
                };
                self.tasks.copies.insert(stat.identity, job)
            }
        };
        let is_slow = task.job.is_synced || self.scheduler.is_slow(stat.stamp.size);
        let crc = if is_slow { self.await_content(&task, stat)? } else { (*task.result())? };
        // Another request, which needed no sync, may have begun the copy.
        if needs_sync && !task.job.is_synced {
            task.job.copy.sync_all()?;
        }
        task.job.is_kept.store(true, Ordering::Relaxed);
        self.tasks.copies.remove(stat.identity);
        Ok((task.job.number, crc))
    }

    /// Returns whether the step covers this change already, so that [`Self::save_before_change`] would
    /// have nothing to do.
    pub fn covers(&mut self, stat: &Stat, from: Option<u64>) -> crate::Result<bool> {
        Ok(self.has_record_for(stat, from)? && self.step.as_ref().is_none_or(|step| step.is_synced(self.ticket(stat))))
    }

    /// Like [`Self::covers`], whether or not the record has been synced.
    fn has_record_for(&mut self, stat: &Stat, from: Option<u64>) -> crate::Result<bool> {
        self.heartbeat_if_due();
        self.keep_in_order(stat)?;
        let is_covered =
            |tracked: &TrackedFile| tracked.covers_attributes && from.is_none_or(|from| from >= tracked.unsaved_length);
        Ok(!self.linked_files.contains_key(&stat.identity)
            && (stat.links == 0 || self.current_tracked(stat).is_some_and(is_covered)))
    }

    /// Returns the ticket of the sync that must precede a change of the file.
    fn ticket(&self, stat: &Stat) -> u64 {
        self.tracked.get(&stat.identity).map_or(0, |tracked| tracked.sync_ticket)
    }

    /// Saves what a change of a file's content or attributes would destroy. The change must not be made if this fails.
    ///
    /// `from` is the offset of the first byte that changes, or `None` if only attributes do.
    /// The file's path is empty if none is known.
    pub fn save_before_change(&mut self, file_ref: FileRef<'_>, from: Option<u64>) -> crate::Result<()> {
        if let Some(saved_as) = self.linked_files.get(&file_ref.stat.identity).copied() {
            return self.replace_link_with_copy(file_ref, saved_as).map_err(|error| self.refuse(&error));
        }
        if !self.has_record_for(file_ref.stat, from)? {
            self.write_ahead(|recorder| recorder.record_change(file_ref, from))?;
        }
        let ticket = self.ticket(file_ref.stat);
        match self.step.as_mut().and_then(|step| step.sync_for(ticket, &self.journal)) {
            Some(sync) => self.scheduler.result_of(&sync)?.map_err(|errno| self.refuse(&errno.into())),
            None => Ok(()),
        }
    }

    /// Writes a [`Record::Changed`], which starts a new run for the file.
    fn record_change(&mut self, file_ref: FileRef<'_>, from: Option<u64>) -> io::Result<()> {
        let run = self.next_number();
        let state = FileState::from(file_ref.stat);
        let needs_no_copy = from.is_none_or(|from| from >= state.size && state.size >= LARGE_FILE_SIZE);
        let overwrites = from.is_some_and(|from| from < state.size);
        let saved = if needs_no_copy {
            self.save_metadata(file_ref, SavedContent::Intact)
        } else {
            self.save_content(file_ref, run, if overwrites { ContentRisk::Overwrite } else { ContentRisk::None })?
        };
        let path = file_ref.path.is_absolute().then(|| file_ref.path.into());
        self.step()?.append([Record::Changed { path, run, saved }])?;
        let sync_ticket = if overwrites { self.step()?.issue_ticket() } else { 0 };
        let unsaved_length = if overwrites {
            0
        } else if needs_no_copy && state.size < LARGE_FILE_SIZE {
            // Only the attributes of this small file have changed, so it must be saved before any write,
            // even an append.
            u64::MAX
        } else {
            // The content has no copy, or one that is not synced, so it must be saved before an overwrite.
            state.size
        };
        let tracked = TrackedFile { run, state, unsaved_length, is_new: false, covers_attributes: true, sync_ticket };
        self.tracked.insert(file_ref.stat.identity, tracked);
        self.after_states.insert(run, state);
        Ok(())
    }

    /// Replaces the journal's hard link to a deleted file with a copy, because the guest is about to change that file.
    fn replace_link_with_copy(&mut self, file_ref: FileRef<'_>, (step, number): (u64, u64)) -> io::Result<()> {
        let identity = file_ref.stat.identity;
        let mut task = self.tasks.link_replacements.get(identity);
        if task.is_none()
            && let Ok(folder) = host::open_beneath(self.journal.as_fd(), step_name(step).as_ref())
        {
            let source = self.open_for_reading(file_ref)?;
            let folder = files::reopen(&self.proc_fds, &folder, OFlags::RDONLY)?;
            let job = ReplaceLink { source, size: file_ref.stat.stamp.size, folder, number };
            task = Some(self.tasks.link_replacements.insert(identity, job));
        }
        if let Some(task) = task {
            (*self.scheduler.result_of(&task)?)?;
        }
        self.forget(file_ref.stat.identity);
        Ok(())
    }

    /// Returns whether one of the file's hard links is in the journal.
    pub fn holds_link_to(&self, identity: Identity) -> bool {
        self.linked_files.contains_key(&identity)
    }

    /// Stops tracking the journal's link to a file, once the guest cannot reach that file through a descriptor.
    pub fn forget(&mut self, identity: Identity) {
        self.linked_files.remove(&identity);
        self.tasks.link_replacements.remove(identity);
    }
}
