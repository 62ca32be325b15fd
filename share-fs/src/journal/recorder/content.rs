//! Saves a file's content and attributes, as cheaply as is safe.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, OFlags};
use vmtool_trace::OrTrace;

use super::{FileRef, Recorder, TrackedFile};
use crate::files;
use crate::host::{self, Identity, Stat};
use crate::journal::record::{FileState, Record, SavedContent, SavedState, step_name};
use crate::journal::writer::create_in;
use crate::journal::xattrs;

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
        let name = number.to_string();
        // Large files, such as build products, may fill 80% of the budget and small ones 90%. That leaves room for
        // sources after the large files, and for the records and for later calls after both.
        let tenths = if size < LARGE_FILE_SIZE { 9 } else { 8 };
        let room = (self.budget / 10 * tenths).saturating_sub(self.usage().bytes + self.step()?.bytes());
        let state = FileState::from(file_ref.stat);
        let opened = if size <= room { Some(self.open_for_reading(file_ref)) } else { None };
        let source = match opened {
            Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            Some(Ok(source)) => source,
            _ => {
                tracing::debug!("the journal cannot keep the content of {:?} ({size} bytes)", file_ref.path);
                self.report.is_incomplete = true;
                return Ok(SavedState { state, content: SavedContent::Lost, crc: None, xattrs: None });
            }
        };
        let step = self.step.as_mut().ok_or(io::ErrorKind::NotFound)?;
        // The file system commits this link before the removal that follows, so it needs no sync.
        let is_linked =
            risk == ContentRisk::Deletion && self.proc_fds.link(file_ref.file, &step.folder, name.as_ref()).is_ok();
        let save = || {
            if is_linked {
                return files::checksum(&source, state.size);
            }
            let copy = create_in(&step.folder, &name)?;
            files::copy(&source, &copy, state.size, || ())?;
            if risk != ContentRisk::None {
                copy.sync_all()?;
            }
            files::checksum(&copy, state.size)
        };
        let crc = match save() {
            Ok(crc) => crc,
            Err(error) => {
                fs::unlinkat(&step.folder, &name, AtFlags::empty()).ok_or_trace("remove partly saved content");
                return Err(error);
            }
        };
        if is_linked {
            self.linked_files.insert(file_ref.stat.identity, (step.number, number));
        }
        if risk == ContentRisk::Deletion {
            step.sync_soon();
        }
        step.saved_bytes += size;
        Ok(SavedState { state, content: SavedContent::File(number), crc: Some(crc), xattrs: xattrs::read(&source) })
    }

    /// Returns whether the step covers this change already, so that [`Self::save_before_change`] would
    /// have nothing to do.
    pub fn covers(&mut self, stat: &Stat, from: Option<u64>) -> bool {
        self.heartbeat_if_due();
        self.end_step_if_out_of_order(stat);
        let is_covered =
            |tracked: &TrackedFile| tracked.covers_attributes && from.is_none_or(|from| from >= tracked.unsaved_length);
        !self.linked_files.contains_key(&stat.identity)
            && (stat.links == 0 || self.current_tracked(stat).is_some_and(is_covered))
    }

    /// Saves what a change of a file's content or attributes would destroy. The change must not be made if this fails.
    ///
    /// `from` is the offset of the first byte that changes, or `None` if only attributes do.
    /// The file's path is empty if none is known.
    pub fn save_before_change(&mut self, file_ref: FileRef<'_>, from: Option<u64>) -> crate::Result<()> {
        if let Some(saved_as) = self.linked_files.get(&file_ref.stat.identity).copied() {
            return self.replace_link_with_copy(file_ref, saved_as).map_err(|error| self.refuse(&error));
        }
        if !self.covers(file_ref.stat, from) {
            self.write_ahead(|recorder| recorder.record_change(file_ref, from))?;
        }
        Ok(())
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
        if overwrites && let Some(step) = &mut self.step {
            step.sync(self.journal.as_fd())?;
        }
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
        let tracked = TrackedFile { run, state, unsaved_length, is_new: false, covers_attributes: true };
        self.tracked.insert(file_ref.stat.identity, tracked);
        self.after_states.insert(run, state);
        Ok(())
    }

    /// Replaces the journal's hard link to a deleted file with a copy, because the guest is about to change that file.
    fn replace_link_with_copy(&mut self, file_ref: FileRef<'_>, (step, number): (u64, u64)) -> io::Result<()> {
        const COPY: &str = "copy";
        if let Ok(folder) = host::open_beneath(self.journal.as_fd(), step_name(step).as_ref()) {
            let source = files::reopen(&self.proc_fds, file_ref.file, OFlags::RDONLY)?;
            // This exists only if an earlier attempt failed.
            fs::unlinkat(&folder, COPY, AtFlags::empty()).ok();
            let copy = create_in(&folder, COPY)?;
            files::copy(&source, &copy, file_ref.stat.stamp.size, || ())?;
            copy.sync_all()?;
            fs::renameat(&folder, COPY, &folder, number.to_string())?;
            files::reopen(&self.proc_fds, &folder, OFlags::RDONLY)?.sync_all()?;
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
    }
}
