//! A step as it is read. The VMM wrote it, which the guest may have taken over, so nothing in it is followed blindly.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Dir, OFlags};
use rustix::time::{ClockId, clock_gettime};

use super::line::{self, Position};
use super::record::{END, End, Heading, Owner, RECORDS, Record, State, VERSION, step_name};
use super::{Damage, JournalError, files, milliseconds};
use crate::host::{self, ProcFds, Time};

/// How long after its last sign of life a writer that was killed may still have changed files.
const LAST_MOMENTS_MS: u64 = 300;

/// Some changes of one call.
#[derive(Debug, Clone)]
pub struct Step {
    pub(super) number: u64,
    /// Made up, if that is what is damaged.
    pub(super) heading: Heading,
    pub(super) end: Option<End>,
    /// Its writer still has it open.
    pub(super) is_open: bool,
    pub(super) last_write: u64,
    /// What is wrong with its heading or its end. Its records are checked when they are read.
    damage: Option<Damage>,
}

#[derive(Default)]
pub(super) struct Records {
    /// Without `After` and `Restamped`.
    pub changes: Vec<Record>,
    /// By run.
    pub afters: HashMap<u64, State>,
    /// The inode and change time of each state that a change of ours left.
    pub stamps: Vec<(u64, Time)>,
    /// A power cut may have taken later ones.
    pub are_partial: bool,
}

pub(super) fn open_in(journal: BorrowedFd<'_>, proc_fds: &ProcFds, step: u64, name: &str) -> io::Result<File> {
    let named = host::open_beneath(journal, &PathBuf::from_iter([&step_name(step), name]))?;
    files::reopen(proc_fds, named.as_fd(), OFlags::RDONLY)
}

/// `None` if there is no such file.
fn first_line(file: io::Result<File>) -> io::Result<Option<(Vec<u8>, File)>> {
    match file {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        file => file.and_then(|file| Ok(Some((line::read(&mut BufReader::with_capacity(1024, &file))?, file)))),
    }
}

fn parse<T: serde::de::DeserializeOwned>(version: u32, position: &mut Position, line: &[u8]) -> Option<T> {
    serde_json::from_slice(if version == 1 { line } else { position.decode(line)? }).ok()
}

pub(super) fn in_milliseconds((seconds, nanoseconds): Time) -> u64 {
    seconds.max(0).unsigned_abs().saturating_mul(1000).saturating_add((nanoseconds / 1_000_000).into())
}

impl Step {
    /// `None` if it has no heading yet, and so no change either.
    pub(super) fn open(journal: BorrowedFd<'_>, proc_fds: &ProcFds, number: u64) -> Result<Option<Self>, JournalError> {
        // Looked at before the heading, which a live writer adds before anything else.
        let Ok(folder) = host::open_beneath(journal, step_name(number).as_ref()) else { return Ok(None) };
        let has_more_than_records = files::reopen(proc_fds, &folder, OFlags::RDONLY | OFlags::DIRECTORY)
            .and_then(|folder| Ok(Dir::new(folder)?))
            .is_ok_and(|names| {
                names
                    .flatten()
                    .any(|entry| ![&b"."[..], b"..", RECORDS.as_bytes()].contains(&entry.file_name().to_bytes()))
            });
        let (first, records) = first_line(open_in(journal, proc_fds, number, RECORDS))?.unzip();
        let first = first.unwrap_or_default();
        if line::is_unfinished(&first) && !has_more_than_records {
            return Ok(None);
        }
        let version = match line::version_of(&first) {
            Some(newer) if newer > VERSION.into() => return Err(JournalError::Newer(newer)),
            Some(1) => 1,
            _ => VERSION,
        };
        let is_open = records.as_ref().is_some_and(|records| records.try_lock_shared().is_err());
        let last = first_line(open_in(journal, proc_fds, number, END))?.map(|(line, _)| line);
        let end: Option<End> = last.as_ref().and_then(|line| parse(version, &mut Position::default(), line));
        let heading: Option<Heading> = parse(version, &mut Position::default(), &first);
        let last_write = match records {
            Some(records) => milliseconds(records.metadata()?.modified()?),
            None => {
                in_milliseconds(host::stat_at(&folder, "".as_ref(), false).map_err(io::Error::from)?.stamp.modified)
            }
        };
        let damage = match (&heading, &end) {
            (None, _) => Some(Damage::Heading),
            // In version 1 a kill could leave part of an end.
            (_, None) if last.is_some() && version != 1 => Some(Damage::End),
            _ => None,
        };
        let heading = heading.unwrap_or_else(|| {
            let call = end.as_ref().and_then(|end| end.call.clone()).unwrap_or(format!("step:{number}"));
            Heading {
                version,
                owner: Owner { call, label: "(damaged)".to_owned() },
                part: 0,
                time: last_write,
                undoes: None,
            }
        });
        Ok(Some(Self { number, heading, end, is_open, last_write, damage }))
    }

    pub(super) fn read(&self, journal: BorrowedFd<'_>, proc_fds: &ProcFds) -> Result<Records, JournalError> {
        let read = || {
            let mut records = Records::default();
            let damage = match self.damage {
                Some(Damage::Heading) => None,
                _ => self.read_into(&mut records, open_in(journal, proc_fds, self.number, RECORDS)?)?,
            };
            io::Result::Ok((records, self.damage.clone().or(damage)))
        };
        let (records, damage) = match read()? {
            // A live writer may have replaced its last record while we read it.
            (_, Some(_)) if self.is_open => read()?,
            outcome => outcome,
        };
        let are_partial = self.predates_boot() && (damage.is_some() || self.end.is_none());
        match damage {
            Some(damage) if !are_partial => Err(self.damaged(damage)),
            _ => Ok(Records { are_partial, ..records }),
        }
    }

    /// Reads up to the first damage, and returns that.
    fn read_into(&self, records: &mut Records, file: File) -> io::Result<Option<Damage>> {
        let (mut reader, mut position) = (BufReader::new(file), Position::default());
        position.decode(&line::read(&mut reader)?);
        for number in 1.. {
            let line = line::read(&mut reader)?;
            if line.is_empty() || (self.end.is_none() && line::is_unfinished(&line)) {
                break;
            }
            match parse(self.heading.version, &mut position, &line) {
                None => return Ok(Some(Damage::Record(number))),
                Some(Record::After { run, state }) => {
                    records.afters.insert(run, state);
                    records.stamps.push((state.inode, state.changed));
                }
                Some(Record::Restamped { state }) => records.stamps.push((state.inode, state.changed)),
                Some(change) => records.changes.push(change),
            }
        }
        let found = position.lines.saturating_sub(1);
        let expected = self.end.as_ref().and_then(|end| end.records).filter(|expected| *expected != found);
        Ok(expected.map(|expected| Damage::Count { found, expected }))
    }

    pub(super) fn damaged(&self, damage: Damage) -> JournalError {
        JournalError::Damaged { step: self.number, call: self.owner().call.clone(), damage }
    }

    /// If so, a power cut may have taken what was not yet synced, which is no sign of a failing disk.
    pub(super) fn predates_boot(&self) -> bool {
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let boot = SystemTime::now().checked_sub(uptime).map_or(0, milliseconds);
        self.heading.version != 1 && !self.is_open && self.last_write < boot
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
        self.heading.undoes.filter(|_| self.end.as_ref().is_some_and(|end| end.finished))
    }

    /// Whether it may have made a change at this time without having recorded the outcome.
    pub(super) fn may_explain(&self, time: Time) -> bool {
        let span = self.heading.time.saturating_sub(LAST_MOMENTS_MS)..=self.last_write.saturating_add(LAST_MOMENTS_MS);
        self.end.is_none() && span.contains(&in_milliseconds(time))
    }

    pub(super) fn bytes(&self, journal: &Path) -> u64 {
        let measure = || {
            let files = std::fs::read_dir(journal.join(step_name(self.number))).into_iter().flatten().flatten();
            files.filter_map(|file| file.metadata().ok()).map(|stat| stat.blocks() * 512).sum()
        };
        self.end.as_ref().map_or_else(measure, |end| end.bytes)
    }
}
