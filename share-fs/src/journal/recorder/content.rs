//! Saves a file's content and attributes, as cheaply as is safe.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, OFlags};

use super::{Known, Recorder, Subject};
use crate::host::{self, Identity, Stat};
use crate::journal::record::{Content, Record, Saved, State, Text, step_name};
use crate::journal::writer::create_in;
use crate::journal::{files, xattrs};

/// A smaller file is copied even if it is only added to, so that a forced undo can bring it back whatever followed.
const MIN_SIZE_TO_SPARE: u64 = 1 << 20;
/// What even a small file takes.
const BLOCK: u64 = 4096;

/// What is about to happen to the content that is saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Threat {
    /// It stays where it is: the file only grows, or keeps another name.
    None,
    Overwrite,
    /// The file loses its last name, so it needs no copy if it can get a name in the journal.
    Deletion,
}

impl Recorder {
    /// A file's state and extended attributes, with content that needs no file.
    pub(super) fn describe_file(&self, subject: Subject<'_>, content: Content) -> Saved {
        let xattrs = self.open_subject(subject).ok().and_then(|file| xattrs::read(&file));
        Saved { state: subject.stat.into(), content, crc: None, xattrs }
    }

    fn open_subject(&self, subject: Subject<'_>) -> io::Result<File> {
        files::reopen(&self.proc_fds, subject.file, OFlags::RDONLY)
    }

    /// Saves a regular file as the step's file `number`. A copy of content under threat is synced before this returns.
    pub(super) fn keep(&mut self, subject: Subject<'_>, number: u64, threat: Threat) -> io::Result<Saved> {
        let (size, name) = (subject.stat.blocks.saturating_mul(512).max(BLOCK), number.to_string());
        // Build products must not crowd out the sources, nor those the records, nor one call all that follow it.
        let tenths = if size < MIN_SIZE_TO_SPARE { 9 } else { 8 };
        let room = (self.budget / 10 * tenths).saturating_sub(self.account().bytes + self.step()?.bytes());
        let state = State::from(subject.stat);
        let source = match (size <= room).then(|| self.open_subject(subject)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            Some(Ok(source)) => source,
            _ => {
                self.trouble.is_incomplete = true;
                return Ok(Saved { state, content: Content::Lost, crc: None, xattrs: None });
            }
        };
        let step = self.step.as_mut().ok_or(io::ErrorKind::NotFound)?;
        // The file system commits this link before the removal that follows, so it takes no sync.
        let is_adopted =
            threat == Threat::Deletion && self.proc_fds.link(subject.file, &step.folder, name.as_ref()).is_ok();
        let save = || {
            if is_adopted {
                return files::checksum(&source, state.size);
            }
            let copy = create_in(&step.folder, &name)?;
            files::copy(&source, &copy, state.size, || ())?;
            if threat != Threat::None {
                copy.sync_all()?;
            }
            files::checksum(&copy, state.size)
        };
        let crc = save().inspect_err(|_| fs::unlinkat(&step.folder, &name, AtFlags::empty()).unwrap_or_default())?;
        if is_adopted {
            self.adopted.insert(subject.stat.identity, (step.number, number));
        }
        if threat == Threat::Deletion {
            step.sync_soon();
        }
        step.saved_bytes += size;
        Ok(Saved { state, content: Content::File(number), crc: Some(crc), xattrs: xattrs::read(&source) })
    }

    /// Whether [`Self::before_changing`] would have nothing to do. `from` is the first byte to change, if any does.
    pub fn covers(&mut self, stat: &Stat, from: Option<u64>) -> bool {
        self.stay_current();
        self.follow_other_writers(stat);
        let is_covered = |known: &Known| known.covers_attributes && from.is_none_or(|from| from >= known.intact);
        !self.adopted.contains_key(&stat.identity) && (stat.links == 0 || self.current(stat).is_some_and(is_covered))
    }

    /// Comes before a change of content or attributes. The path is empty if none is known.
    pub fn before_changing(&mut self, subject: Subject<'_>, from: Option<u64>) -> crate::Result<()> {
        if let Some(place) = self.adopted.get(&subject.stat.identity).copied() {
            return self.release(subject, place).map_err(|error| self.refuse(&error));
        }
        let record = |this: &mut Self| {
            let (run, state) = (this.next_number(), State::from(subject.stat));
            let is_spared = from.is_none_or(|from| from >= state.size && state.size >= MIN_SIZE_TO_SPARE);
            let overwrites = from.is_some_and(|from| from < state.size);
            let saved = if is_spared {
                this.describe_file(subject, Content::Intact)
            } else {
                this.keep(subject, run, if overwrites { Threat::Overwrite } else { Threat::None })?
            };
            let path = Some(subject.path.into()).filter(|Text(path)| path.is_absolute());
            this.step()?.append([Record::Changed { path, run, saved }])?;
            if overwrites && let Some(step) = &mut this.step {
                step.sync(this.journal.as_fd())?;
            }
            // A small file that is so far only touched has to be saved before any write. The copy of one that has only
            // grown is not synced, so it is saved again before an overwrite.
            let intact = match (overwrites, is_spared && state.size < MIN_SIZE_TO_SPARE) {
                (true, _) => 0,
                (_, true) => u64::MAX,
                _ => state.size,
            };
            this.known
                .insert(subject.stat.identity, Known { run, state, intact, is_new: false, covers_attributes: true });
            this.afters.insert(run, state);
            Ok(())
        };
        if self.covers(subject.stat, from) { Ok(()) } else { self.ahead(record).map(drop) }
    }

    /// Swaps an adopted file for a copy, as the guest goes on using it.
    fn release(&mut self, subject: Subject<'_>, (step, number): (u64, u64)) -> io::Result<()> {
        const COPY: &str = "copy";
        if let Ok(folder) = host::open_beneath(self.journal.as_fd(), step_name(step).as_ref()) {
            let source = files::reopen(&self.proc_fds, subject.file, OFlags::RDONLY)?;
            fs::unlinkat(&folder, COPY, AtFlags::empty()).ok();
            let copy = create_in(&folder, COPY)?;
            files::copy(&source, &copy, subject.stat.stamp.size, || ())?;
            copy.sync_all()?;
            fs::renameat(&folder, COPY, &folder, number.to_string())?;
            files::reopen(&self.proc_fds, &folder, OFlags::RDONLY)?.sync_all()?;
        }
        self.forget(subject.stat.identity);
        Ok(())
    }

    /// If so, one of its links is ours.
    pub fn has_adopted(&self, identity: Identity) -> bool {
        self.adopted.contains_key(&identity)
    }

    /// The guest can no longer reach the file through a descriptor.
    pub fn forget(&mut self, identity: Identity) {
        self.adopted.remove(&identity);
    }
}
