//! Reads and verifies a step.
//! Nothing in it is trusted, since the VMM wrote it and the guest may have taken over the VMM.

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
use super::record::{END, FileState, Heading, Owner, RECORDS, Record, StepEnd, VERSION, step_name};
use super::{Damage, JournalError, system_time_to_millis};
use crate::files;
use crate::host::{self, ProcFds, Timestamp};

/// How long after its last heartbeat a writer that was killed may still have changed files.
const KILL_MARGIN_MS: u64 = 300;

/// One unit of the journal: consecutive changes of one call.
#[derive(Debug, Clone)]
pub struct Step {
    pub(super) number: u64,
    /// The heading, or a stand-in if it is damaged.
    pub(super) heading: Heading,
    pub(super) end: Option<StepEnd>,
    /// Whether its writer still has it open.
    pub(super) is_open: bool,
    /// When its records were last written or got a heartbeat, in milliseconds since 1970.
    pub(super) last_write: u64,
    /// What is wrong with its heading or its end. Its records are checked when they are read.
    damage: Option<Damage>,
}

/// The records of a step.
#[derive(Default)]
pub(super) struct StepRecords {
    /// All records except `After` and `Restamped`, oldest first.
    pub changes: Vec<Record>,
    /// The last state of each run, by its number.
    pub after_states: HashMap<u64, FileState>,
    /// The inode and change time of each state that one of the step's changes left.
    pub stamps: Vec<(u64, Timestamp)>,
    /// Whether a power cut may have lost later records.
    pub is_partial: bool,
}

/// Opens the file `name` of a step for reading, without following a symlink.
pub(super) fn open_in(journal: BorrowedFd<'_>, proc_fds: &ProcFds, step: u64, name: &str) -> io::Result<File> {
    let named = host::open_beneath(journal, &PathBuf::from_iter([&step_name(step), name]))?;
    files::reopen(proc_fds, named.as_fd(), OFlags::RDONLY)
}

/// Returns the first line of `file` and the file itself, or `None` if it does not exist.
fn first_line(file: io::Result<File>) -> io::Result<Option<(Vec<u8>, File)>> {
    match file {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        file => {
            let file = file?;
            let line = line::read(&mut BufReader::with_capacity(1024, &file))?;
            Ok(Some((line, file)))
        }
    }
}

/// Verifies and parses the next line of a file in the format `version`.
fn parse<T: serde::de::DeserializeOwned>(version: u32, position: &mut Position, line: &[u8]) -> Option<T> {
    serde_json::from_slice(if version == 1 { line } else { position.decode(line)? }).ok()
}

/// Returns whether a step's folder contains anything other than `records`.
fn has_more_than_records(proc_fds: &ProcFds, folder: impl AsFd) -> bool {
    let Ok(opened) = files::reopen(proc_fds, folder, OFlags::RDONLY | OFlags::DIRECTORY) else { return false };
    let Ok(entries) = Dir::new(opened) else { return false };
    entries.flatten().any(|entry| ![&b"."[..], b"..", RECORDS.as_bytes()].contains(&entry.file_name().to_bytes()))
}

pub(super) fn timestamp_to_millis((seconds, nanoseconds): Timestamp) -> u64 {
    seconds.max(0).unsigned_abs().saturating_mul(1000).saturating_add((nanoseconds / 1_000_000).into())
}

impl Step {
    /// Reads a step's heading and end. Returns `None` if it has no heading yet, and therefore no changes.
    pub(super) fn open(journal: BorrowedFd<'_>, proc_fds: &ProcFds, number: u64) -> Result<Option<Self>, JournalError> {
        let Ok(folder) = host::open_beneath(journal, step_name(number).as_ref()) else { return Ok(None) };
        // This must be read before the heading.
        // A live writer adds the heading first, so other files without one mean damage.
        let has_other_files = has_more_than_records(proc_fds, &folder);
        let (first, records) = first_line(open_in(journal, proc_fds, number, RECORDS))?.unzip();
        let first = first.unwrap_or_default();
        if line::is_unfinished(&first) && !has_other_files {
            return Ok(None);
        }
        let version = match line::version_of(&first) {
            Some(newer) if newer > VERSION.into() => return Err(JournalError::Newer(newer)),
            Some(1) => 1,
            _ => VERSION,
        };
        let is_open = records.as_ref().is_some_and(|records| records.try_lock_shared().is_err());
        let last = first_line(open_in(journal, proc_fds, number, END))?.map(|(line, _)| line);
        let end: Option<StepEnd> = last.as_ref().and_then(|line| parse(version, &mut Position::default(), line));
        let heading: Option<Heading> = parse(version, &mut Position::default(), &first);
        let last_write = match records {
            Some(records) => system_time_to_millis(records.metadata()?.modified()?),
            None => timestamp_to_millis(host::stat(&folder).map_err(io::Error::from)?.stamp.mtime),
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

    /// Reads and verifies the records.
    ///
    /// Damage is an error, unless a power cut can explain it.
    /// Then the records before the damage are returned as partial.
    pub(super) fn read(&self, journal: BorrowedFd<'_>, proc_fds: &ProcFds) -> Result<StepRecords, JournalError> {
        let read = || {
            let mut records = StepRecords::default();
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
        let is_partial = self.predates_boot() && (damage.is_some() || self.end.is_none());
        match damage {
            Some(damage) if !is_partial => Err(self.damaged(damage)),
            _ => Ok(StepRecords { is_partial, ..records }),
        }
    }

    /// Reads records up to the first damage, and returns that damage.
    fn read_into(&self, records: &mut StepRecords, file: File) -> io::Result<Option<Damage>> {
        let mut reader = BufReader::new(file);
        let mut position = Position::default();
        // The heading has been parsed already, but it starts the running checksum.
        position.decode(&line::read(&mut reader)?);
        for number in 1.. {
            let line = line::read(&mut reader)?;
            if line.is_empty() || (self.end.is_none() && line::is_unfinished(&line)) {
                break;
            }
            match parse(self.heading.version, &mut position, &line) {
                None => return Ok(Some(Damage::Record(number))),
                Some(Record::After { run, state }) => {
                    records.after_states.insert(run, state);
                    records.stamps.push((state.inode, state.ctime));
                }
                Some(Record::Restamped { state }) => records.stamps.push((state.inode, state.ctime)),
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

    /// Returns whether the step was last written before this boot.
    /// If so, missing data suggests a power cut, not a failing disk.
    pub(super) fn predates_boot(&self) -> bool {
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let boot = SystemTime::now().checked_sub(uptime).map_or(0, system_time_to_millis);
        self.heading.version != 1 && !self.is_open && self.last_write < boot
    }

    /// Returns the call that the step belongs to.
    pub fn owner(&self) -> &Owner {
        &self.heading.owner
    }

    /// Returns when its first change was made, in milliseconds since 1970.
    pub fn time(&self) -> u64 {
        self.heading.time
    }

    /// Returns whether the step belongs to an undo.
    pub fn is_undo(&self) -> bool {
        self.heading.undoes.is_some()
    }

    /// Returns the first and last step that it has taken back, if it is an undo that finished.
    pub(super) fn cancels(&self) -> Option<(u64, u64)> {
        self.heading.undoes.filter(|_| self.end.as_ref().is_some_and(|end| end.finished))
    }

    /// Returns whether the step has no end, and may have made a change at `time` without recording the outcome.
    pub(super) fn may_have_changed_at(&self, time: Timestamp) -> bool {
        let span = self.heading.time.saturating_sub(KILL_MARGIN_MS)..=self.last_write.saturating_add(KILL_MARGIN_MS);
        self.end.is_none() && span.contains(&timestamp_to_millis(time))
    }

    /// Returns the space that the step takes. It is measured on the disk if the step has no end.
    pub(super) fn bytes(&self, journal: &Path) -> u64 {
        let measure = || {
            let files = std::fs::read_dir(journal.join(step_name(self.number))).into_iter().flatten().flatten();
            files.filter_map(|file| file.metadata().ok()).map(|stat| stat.blocks() * 512).sum()
        };
        self.end.as_ref().map_or_else(measure, |end| end.bytes)
    }
}
