//! A step as it is read. The VMM wrote it, which the guest may have taken over, so nothing in it is followed blindly.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use rustix::fs::OFlags;

use super::record::{END, End, Heading, Owner, RECORDS, Record, State, VERSION, step_name};
use super::{JournalError, files, milliseconds};
use crate::host::{self, ProcFds, Time};

/// Far more than a record with the deepest paths takes.
const MAX_LINE: u64 = 16 << 20;
/// How long after its last sign of life a writer that was killed may still have changed files.
const LAST_MOMENTS_MS: u64 = 300;

/// Some changes of one call.
#[derive(Debug, Clone)]
pub struct Step {
    pub(super) number: u64,
    pub(super) heading: Heading,
    pub(super) end: Option<End>,
    /// Its writer still has it open.
    pub(super) is_open: bool,
    pub(super) last_write: u64,
}

pub(super) struct Records {
    /// Without `After` and `Restamped`.
    pub changes: Vec<Record>,
    /// By run.
    pub afters: HashMap<u64, State>,
    /// The inode and change time of each state that a change of ours left.
    pub stamps: Vec<(u64, Time)>,
}

pub(super) fn open_in(journal: BorrowedFd<'_>, proc_fds: &ProcFds, step: u64, name: &str) -> io::Result<File> {
    let named = host::open_beneath(journal, &PathBuf::from_iter([&step_name(step), name]))?;
    files::reopen(proc_fds, named.as_fd(), OFlags::RDONLY)
}

/// `None` at the end, and for the part of a line that a kill has left.
fn next_line(reader: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    reader.take(MAX_LINE).read_until(b'\n', &mut line)?;
    Ok((line.ends_with(b"\n") || line.len() as u64 == MAX_LINE).then_some(line))
}

impl Step {
    /// `None` if it has no heading yet, or no longer, and so no change either.
    pub(super) fn open(journal: BorrowedFd<'_>, proc_fds: &ProcFds, number: u64) -> Result<Option<Self>, JournalError> {
        let records = match open_in(journal, proc_fds, number, RECORDS) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            records => records?,
        };
        let Some(line) = next_line(&mut BufReader::with_capacity(1024, &records))? else { return Ok(None) };
        let heading: serde_json::Value = serde_json::from_slice(&line).map_err(|_| JournalError::Damaged(number))?;
        if let Some(newer) = heading["version"].as_u64().filter(|version| *version > VERSION.into()) {
            return Err(JournalError::Newer(newer));
        }
        let is_open = records.try_lock_shared().is_err();
        let end = open_in(journal, proc_fds, number, END).ok();
        Ok(Some(Self {
            number,
            heading: serde_json::from_value(heading).map_err(|_| JournalError::Damaged(number))?,
            end: end.and_then(|file| serde_json::from_reader(BufReader::new(file.take(1024))).ok()),
            is_open,
            last_write: milliseconds(records.metadata()?.modified().unwrap_or(SystemTime::UNIX_EPOCH)),
        }))
    }

    pub(super) fn read(&self, journal: BorrowedFd<'_>, proc_fds: &ProcFds) -> Result<Records, JournalError> {
        let mut reader = BufReader::new(open_in(journal, proc_fds, self.number, RECORDS)?);
        let mut records = Records { changes: Vec::new(), afters: HashMap::new(), stamps: Vec::new() };
        next_line(&mut reader)?;
        while let Some(line) = next_line(&mut reader)? {
            match serde_json::from_slice(&line).map_err(|_| JournalError::Damaged(self.number))? {
                Record::After { run, state } => {
                    records.afters.insert(run, state);
                    records.stamps.push((state.inode, state.changed));
                }
                Record::Restamped { state } => records.stamps.push((state.inode, state.changed)),
                change => records.changes.push(change),
            }
        }
        Ok(records)
    }

    /// The call that it belongs to.
    pub fn owner(&self) -> &Owner {
        &self.heading.owner
    }

    /// When its first change was made, in milliseconds since 1970.
    pub fn time(&self) -> u64 {
        self.heading.time
    }

    /// Whether it is an undo's.
    pub fn is_undo(&self) -> bool {
        self.heading.undoes.is_some()
    }

    /// The steps that it has taken back, if it is an undo that came to its end.
    pub(super) fn cancels(&self) -> Option<(u64, u64)> {
        self.heading.undoes.filter(|_| self.end.is_some_and(|end| end.finished))
    }

    /// Whether it may have made a change at this time without living to record the outcome.
    pub(super) fn may_explain(&self, (seconds, nanoseconds): Time) -> bool {
        let time = seconds.max(0).unsigned_abs().saturating_mul(1000).saturating_add((nanoseconds / 1_000_000).into());
        let span = self.heading.time.saturating_sub(LAST_MOMENTS_MS)..=self.last_write.saturating_add(LAST_MOMENTS_MS);
        self.end.is_none() && span.contains(&time)
    }

    pub(super) fn bytes(&self, journal: &std::path::Path) -> u64 {
        let measure = || {
            let files = std::fs::read_dir(journal.join(step_name(self.number))).into_iter().flatten().flatten();
            files.filter_map(|file| file.metadata().ok()).map(|stat| stat.blocks() * 512).sum()
        };
        self.end.map_or_else(measure, |end| end.bytes)
    }
}
