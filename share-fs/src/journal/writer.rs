//! The files of the step that is being written. It is locked for as long as that lasts.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use serde::Serialize;

use super::record::{END, End, Heading, RECORDS, step_name};
use crate::host;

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
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

pub struct StepWriter {
    pub number: u64,
    pub folder: OwnedFd,
    records: File,
    /// Of the whole lines in `records`.
    pub length: u64,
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
        let folder = host::open_beneath(journal, step_name(number).as_ref())?;
        let start = || {
            let mut step = Self {
                number,
                records: create_in(&folder, RECORDS)?,
                folder: folder.try_clone()?,
                length: 0,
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
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, &line)?;
            bytes.push(b'\n');
        }
        self.records.write_all_at(&bytes, self.length).inspect_err(|_| drop(self.records.set_len(self.length)))?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub fn cut_back_to(&mut self, length: u64) -> io::Result<()> {
        self.records.set_len(length).map(|()| self.length = length)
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
        self.length + self.saved_bytes
    }

    pub fn end(self, finished: bool) -> io::Result<()> {
        create_in(&self.folder, END)?.write_all(&serde_json::to_vec(&End { bytes: self.bytes(), finished })?)
    }
}
