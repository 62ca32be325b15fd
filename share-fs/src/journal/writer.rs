//! The files of the step that is being written. It is locked for as long as that lasts.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use serde::Serialize;

use super::line::Position;
use super::record::{END, End, Heading, RECORDS, step_name};
use crate::host;

/// How long the record of a deletion may wait for a sync.
const SYNC_DELAY: Duration = Duration::from_secs(1);

/// The numbers of a journal's steps, in order.
pub fn step_numbers(journal: BorrowedFd<'_>) -> io::Result<Vec<u64>> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str().ok()?.parse().ok();
    let mut numbers: Vec<_> = Dir::read_from(journal)?.flatten().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn exists(journal: BorrowedFd<'_>, step: u64) -> bool {
    host::stat_at(journal, OsStr::new(&step_name(step)), false).is_ok()
}

pub fn create_in(folder: impl AsFd, name: &str) -> io::Result<File> {
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

pub struct StepWriter {
    pub number: u64,
    pub folder: OwnedFd,
    records: File,
    /// The end of the whole lines in `records`.
    pub position: Position,
    pub heading: Heading,
    /// Whether its own name and that of `records` have been synced.
    is_anchored: bool,
    /// When its records must be synced, if they must.
    sync_due: Option<Instant>,
    /// What its saved content takes.
    pub saved_bytes: u64,
}

impl StepWriter {
    /// `previous` is the number of this writer's last step.
    pub fn start(journal: BorrowedFd<'_>, heading: &Heading, previous: Option<u64>) -> io::Result<Self> {
        // Steps are dropped oldest first, so none is missing after one that is there. That spares listing them all.
        let taken = match previous.filter(|previous| exists(journal, *previous)) {
            None => step_numbers(journal)?.pop(),
            previous => previous,
        };
        let mut number = taken.map_or(1, |taken| taken.saturating_add(1));
        while let Err(errno) = fs::mkdirat(journal, step_name(number), Mode::RWXU) {
            // Another session has taken that number.
            number = number.checked_add(1).filter(|_| errno == Errno::EXIST).ok_or(errno)?;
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
                is_anchored: false,
                sync_due: None,
                saved_bytes: 0,
            };
            step.records.lock()?;
            step.append([heading]).map(|()| step)
        };
        start().inspect_err(|_| {
            fs::unlinkat(&folder, RECORDS, AtFlags::empty()).ok();
            fs::unlinkat(journal, step_name(number), AtFlags::REMOVEDIR).ok();
        })
    }

    /// All or nothing, but for a kill, which can leave part of a line.
    pub fn append(&mut self, lines: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
        let (mut bytes, mut next, start) = (Vec::new(), self.position, self.position.bytes);
        lines.into_iter().try_for_each(|line| next.encode(line, &mut bytes))?;
        self.records.write_all_at(&bytes, start).inspect_err(|_| drop(self.records.set_len(start)))?;
        self.position = next;
        Ok(())
    }

    pub fn cut_back_to(&mut self, position: Position) -> io::Result<()> {
        self.records.set_len(position.bytes).map(|()| self.position = position)
    }

    /// Makes the records so far survive a power cut.
    pub fn sync(&mut self, journal: BorrowedFd<'_>) -> io::Result<()> {
        self.records.sync_data()?;
        if !self.is_anchored {
            fs::fsync(&self.folder).and_then(|()| fs::fsync(journal))?;
        }
        (self.is_anchored, self.sync_due) = (true, None);
        Ok(())
    }

    /// Lets one sync serve all the records of the next moments.
    pub fn sync_soon(&mut self) {
        self.sync_due.get_or_insert_with(|| Instant::now() + SYNC_DELAY);
    }

    pub fn sync_if_due(&mut self, journal: BorrowedFd<'_>) -> io::Result<()> {
        if self.sync_due.is_some_and(|due| due <= Instant::now()) { self.sync(journal) } else { Ok(()) }
    }

    /// After a kill, the time of `records` tells our last changes from the user's.
    pub fn show_life(&self) {
        self.records.set_modified(SystemTime::now()).ok();
    }

    /// Whether another session, or an undo, has begun a later step.
    pub fn is_overtaken(&self, journal: BorrowedFd<'_>) -> bool {
        exists(journal, self.number.saturating_add(1))
    }

    pub fn bytes(&self) -> u64 {
        self.position.bytes + self.saved_bytes
    }

    pub fn end(mut self, journal: BorrowedFd<'_>, finished: bool) -> io::Result<()> {
        const PARTIAL_END: &str = "end.partial";
        if self.sync_due.is_some() {
            self.sync(journal)?;
        }
        let (records, call) = (Some(self.position.lines - 1), Some(self.heading.owner.call.clone()));
        let mut line = Vec::new();
        Position::default().encode(End { bytes: self.bytes(), records, call, finished }, &mut line)?;
        // A kill must not leave part of an end, which would look like damage.
        create_in(&self.folder, PARTIAL_END)?.write_all(&line)?;
        Ok(fs::renameat(&self.folder, PARTIAL_END, &self.folder, END)?)
    }
}
