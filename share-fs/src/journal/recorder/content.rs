//! Saves a file's content and attributes, as cheaply as is safe.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, OFlags};

use super::{Known, Recorder, Subject};
use crate::host::{self, Identity, Stat};
use crate::journal::files;
use crate::journal::record::{Content, Record, Saved, State, Text, step_name};
use crate::journal::writer::create_in;

/// A smaller file is copied even if it is only added to, so that a forced undo can bring it back whatever followed.
const MIN_SIZE_TO_SPARE: u64 = 1 << 20;
/// What even a small file takes.
const BLOCK: u64 = 4096;

impl Recorder {
    /// A file that is losing its last name needs no copy: it `may_adopt` a name in the journal.
    pub(super) fn keep(&mut self, subject: Subject<'_>, number: u64, may_adopt: bool) -> io::Result<Content> {
        let (size, name) = (subject.stat.blocks.saturating_mul(512).max(BLOCK), number.to_string());
        // Build products must not crowd out the sources, nor those the records, nor one call all that follow it.
        let tenths = if size < MIN_SIZE_TO_SPARE { 9 } else { 8 };
        let room = (self.budget / 10 * tenths).saturating_sub(self.account().bytes + self.step()?.bytes());
        let step = self.step.as_mut().ok_or(io::ErrorKind::NotFound)?;
        if size <= room && may_adopt && self.proc_fds.link(subject.file, &step.folder, name.as_ref()).is_ok() {
            self.adopted.insert(subject.stat.identity, (step.number, number));
        } else {
            match (size <= room).then(|| files::reopen(&self.proc_fds, subject.file, OFlags::RDONLY)) {
                Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
                Some(Ok(source)) => {
                    files::copy(&source, &create_in(&step.folder, &name)?, subject.stat.stamp.size, || ())
                        .inspect_err(|_| fs::unlinkat(&step.folder, &name, AtFlags::empty()).unwrap_or_default())?
                }
                _ => {
                    self.trouble.is_incomplete = true;
                    return Ok(Content::Lost);
                }
            }
        }
        step.saved_bytes += size;
        Ok(Content::File(number))
    }

    /// Whether [`Self::before_changing`] would have nothing to do. `from` is the first byte to change, if any does.
    pub fn covers(&mut self, stat: &Stat, from: Option<u64>) -> bool {
        self.stay_current();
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
            let content = if is_spared { Content::Intact } else { this.keep(subject, run, false)? };
            let path = Some(subject.path.into()).filter(|Text(path)| path.is_absolute());
            this.step()?.append([Record::Changed { path, run, saved: Saved { state, content } }])?;
            // A small file that is so far only touched has to be saved before any write.
            let intact = if !is_spared {
                0
            } else if state.size < MIN_SIZE_TO_SPARE {
                u64::MAX
            } else {
                state.size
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
            files::copy(&source, &create_in(&folder, COPY)?, subject.stat.stamp.size, || ())?;
            fs::renameat(&folder, COPY, &folder, number.to_string())?;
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
