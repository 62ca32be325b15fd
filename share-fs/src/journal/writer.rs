//! Writes the files of one step.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use serde::Serialize;
use vmtool_trace::OrTrace;

use super::line::Position;
use super::record::{END, Heading, RECORDS, StepEnd, step_name};
use crate::host::{self, BirthTime};

/// How long the record of a deletion may wait for a sync.
const SYNC_DELAY: Duration = Duration::from_secs(1);

/// Returns the numbers of a journal's steps, in order.
pub fn step_numbers(journal: BorrowedFd<'_>) -> io::Result<Vec<u64>> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str().ok()?.parse().ok();
    let mut numbers: Vec<_> = Dir::read_from(journal)?.flatten().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn exists(journal: BorrowedFd<'_>, step: u64) -> bool {
    host::stat_at(journal, OsStr::new(&step_name(step)), BirthTime::Ignore).is_ok()
}

/// Creates a new file in `folder` that only its owner can read and write.
pub fn create_in(folder: impl AsFd, name: &str) -> io::Result<File> {
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// The step that is being written. Its `records` file stays locked, which tells readers that the step is open.
pub struct StepWriter {
    pub number: u64,
    pub folder: OwnedFd,
    records: File,
    /// The end of the complete lines in `records`.
    pub position: Position,
    pub heading: Heading,
    /// Whether the names of the step's folder and of `records` have been synced.
    is_name_synced: bool,
    /// When the records must be synced, if a sync is pending.
    sync_due: Option<Instant>,
    /// The space that the step's saved content takes.
    pub saved_bytes: u64,
}

impl StepWriter {
    /// Creates a step with the next free number, and writes its heading.
    /// `previous` is the number of this writer's last step.
    pub fn start(journal: BorrowedFd<'_>, heading: &Heading, previous: Option<u64>) -> io::Result<Self> {
        // Steps are dropped oldest first, so there is no gap after a step that still exists.
        // That avoids listing them all.
        let taken = match previous.filter(|previous| exists(journal, *previous)) {
            None => step_numbers(journal)?.pop(),
            previous => previous,
        };
        let mut number = taken.map_or(1, |taken| taken.saturating_add(1));
        while let Err(errno) = fs::mkdirat(journal, step_name(number), Mode::RWXU) {
            // `EEXIST` means that another session has taken the number.
            if errno != Errno::EXIST {
                return Err(errno.into());
            }
            number = number.checked_add(1).ok_or(errno)?;
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = fs::openat(journal, step_name(number), flags, Mode::empty())?;
        let start = || {
            let mut step = Self {
                number,
                records: create_in(&folder, RECORDS)?,
                folder: folder.try_clone()?,
                position: Position::default(),
                heading: heading.clone(),
                is_name_synced: false,
                sync_due: None,
                saved_bytes: 0,
            };
            step.records.lock()?;
            step.append([heading])?;
            Ok(step)
        };
        let started = start();
        if started.is_err() {
            fs::unlinkat(&folder, RECORDS, AtFlags::empty()).ok_or_trace("remove the records of a failed step");
            fs::unlinkat(journal, step_name(number), AtFlags::REMOVEDIR).ok_or_trace("remove a failed step");
        }
        started
    }

    /// Appends all of `lines` to the records, or none. Only a kill can leave part of a line.
    pub fn append(&mut self, lines: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
        let mut bytes = Vec::new();
        let mut next = self.position;
        let start = self.position.bytes;
        for line in lines {
            next.encode(line, &mut bytes)?;
        }
        if let Err(error) = self.records.write_all_at(&bytes, start) {
            self.records.set_len(start).ok_or_trace("remove a partly written record");
            return Err(error);
        }
        self.position = next;
        Ok(())
    }

    /// Removes the records after `position`.
    pub fn truncate_to(&mut self, position: Position) -> io::Result<()> {
        self.records.set_len(position.bytes)?;
        self.position = position;
        Ok(())
    }

    /// Makes the records so far survive a power cut.
    pub fn sync(&mut self, journal: BorrowedFd<'_>) -> io::Result<()> {
        self.records.sync_data()?;
        if !self.is_name_synced {
            fs::fsync(&self.folder)?;
            fs::fsync(journal)?;
        }
        self.is_name_synced = true;
        self.sync_due = None;
        Ok(())
    }

    /// Schedules a sync within [`SYNC_DELAY`], so that one sync serves many records.
    pub fn sync_soon(&mut self) {
        self.sync_due.get_or_insert_with(|| Instant::now() + SYNC_DELAY);
    }

    pub fn sync_if_due(&mut self, journal: BorrowedFd<'_>) -> io::Result<()> {
        if self.sync_due.is_some_and(|due| due <= Instant::now()) { self.sync(journal) } else { Ok(()) }
    }

    /// Updates the modification time of `records`.
    /// After a kill, that time tells the call's last changes from the user's.
    pub fn heartbeat(&self) {
        self.records.set_modified(SystemTime::now()).ok_or_trace("update the time of a step's records");
    }

    /// Returns whether another session, or an undo, has begun a later step.
    pub fn has_successor(&self, journal: BorrowedFd<'_>) -> bool {
        exists(journal, self.number.saturating_add(1))
    }

    /// Returns the space that the step takes so far.
    pub fn bytes(&self) -> u64 {
        self.position.bytes + self.saved_bytes
    }

    /// Writes the step's end and releases its lock. `finished` is stored in [`StepEnd::finished`].
    pub fn end(mut self, journal: BorrowedFd<'_>, finished: bool) -> io::Result<()> {
        const PARTIAL_END: &str = "end.partial";
        if self.sync_due.is_some() {
            self.sync(journal)?;
        }
        let records = Some(self.position.lines - 1);
        let call = Some(self.heading.owner.call.clone());
        let mut line = Vec::new();
        Position::default().encode(StepEnd { bytes: self.bytes(), records, call, finished }, &mut line)?;
        // The file is renamed into place, since a kill must not leave part of an end, which would look like damage.
        create_in(&self.folder, PARTIAL_END)?.write_all(&line)?;
        Ok(fs::renameat(&self.folder, PARTIAL_END, &self.folder, END)?)
    }
}

impl Drop for StepWriter {
    /// Closing `records` would not be enough. A child process that another thread is starting has a copy of the
    /// descriptor until it executes its program, and the step would count as open for that long.
    fn drop(&mut self) {
        self.records.unlock().ok_or_trace("unlock a step's records");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::record::{Owner, VERSION};

    #[test]
    fn a_step_is_unlocked_even_if_a_child_process_has_its_descriptor() {
        let journal = tempfile::tempdir().unwrap();
        let owner = Owner { call: "a:1".into(), label: String::new() };
        let heading = Heading { version: VERSION, owner, part: 0, time: 0, undoes: None };
        let step = StepWriter::start(File::open(journal.path()).unwrap().as_fd(), &heading, None).unwrap();
        let _inherited = step.records.try_clone().unwrap();
        let reader = File::open(journal.path().join(step_name(step.number)).join(RECORDS)).unwrap();
        assert!(reader.try_lock_shared().is_err());
        drop(step);
        assert!(reader.try_lock_shared().is_ok());
    }
}
