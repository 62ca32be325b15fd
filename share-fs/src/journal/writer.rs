//! Writes the files of one step.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use serde::Serialize;
use vmtool_trace::OrTrace;

use super::line::Position;
use super::record::{END, Heading, RECORDS, StepEnd, step_name};
use crate::host::{self, BirthTime};
use crate::task::{Job, Task};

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

/// Makes a step's records survive a power cut, as far as they were written when it was made.
pub(crate) struct SyncRecords {
    records: Arc<File>,
    /// The step's folder and the journal's, which hold the names that lead to the records.
    folders: [Arc<OwnedFd>; 2],
    /// The last ticket that this sync honours.
    ticket: u64,
    synced_ticket: Arc<AtomicU64>,
}

impl Job for SyncRecords {
    type Output = crate::Result<()>;

    fn run(&self) -> Self::Output {
        fs::fdatasync(&self.records)?;
        if self.synced_ticket.load(Ordering::Acquire) == 0 {
            self.folders.iter().try_for_each(fs::fsync)?;
        }
        self.synced_ticket.fetch_max(self.ticket, Ordering::Release);
        Ok(())
    }
}

/// The step that is being written. Its `records` file stays locked, which tells readers that the step is open.
pub struct StepWriter {
    pub number: u64,
    pub folder: Arc<OwnedFd>,
    records: Arc<File>,
    /// The end of the complete lines in `records`.
    pub position: Position,
    pub heading: Heading,
    /// Each record that needs a sync gets the next ticket, starting at 1. This is the last one that was issued.
    last_ticket: u64,
    /// The last ticket whose record has been synced.
    synced_ticket: Arc<AtomicU64>,
    /// The latest sync, which all requests share whose tickets it honours.
    last_sync: Weak<Task<SyncRecords>>,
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
        let folder = Arc::new(fs::openat(journal, step_name(number), flags, Mode::empty())?);
        let start = || {
            let mut step = Self {
                number,
                records: create_in(&folder, RECORDS)?.into(),
                folder: folder.clone(),
                position: Position::default(),
                heading: heading.clone(),
                last_ticket: 0,
                synced_ticket: Arc::default(),
                last_sync: Weak::new(),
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

    /// Returns a ticket that the next sync honours.
    pub fn issue_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    pub fn is_synced(&self, ticket: u64) -> bool {
        self.synced_ticket.load(Ordering::Acquire) >= ticket
    }

    /// Returns a sync that honours `ticket`, unless one has done so.
    pub(crate) fn sync_for(&mut self, ticket: u64, journal: &Arc<OwnedFd>) -> Option<Arc<Task<SyncRecords>>> {
        if self.is_synced(ticket) {
            return None;
        }
        if let Some(shared) = self.last_sync.upgrade().filter(|sync| sync.job.ticket >= ticket) {
            return Some(shared);
        }
        let sync = Task::new(SyncRecords {
            records: self.records.clone(),
            folders: [self.folder.clone(), journal.clone()],
            ticket: self.last_ticket,
            synced_ticket: self.synced_ticket.clone(),
        });
        self.last_sync = Arc::downgrade(&sync);
        self.sync_due = None;
        Some(sync)
    }

    /// Schedules a sync within [`SYNC_DELAY`], so that one sync serves many records.
    pub fn sync_soon(&mut self) {
        self.issue_ticket();
        self.sync_due.get_or_insert_with(|| Instant::now() + SYNC_DELAY);
    }

    /// Returns the sync that has to precede the step's end, if one has to.
    pub(crate) fn pending_sync(&mut self, journal: &Arc<OwnedFd>) -> Option<Arc<Task<SyncRecords>>> {
        self.sync_for(self.last_ticket, journal)
    }

    pub fn is_sync_due(&self) -> bool {
        self.sync_due.is_some_and(|due| due <= Instant::now())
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
    pub fn end(mut self, journal: &Arc<OwnedFd>, finished: bool) -> io::Result<()> {
        const PARTIAL_END: &str = "end.partial";
        if let Some(sync) = self.pending_sync(journal) {
            (*sync.result())?;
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
