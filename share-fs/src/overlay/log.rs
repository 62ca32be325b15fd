//! Reads and appends to an overlay's log. The caller must hold the overlay's lock.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use rustix::fs;
use rustix::io::Errno;
use serde::Serialize;
use vmtool_trace::OrTrace;

use super::open_own_file;
use super::record::{Heading, Record, VERSION};
use super::state::State;
use crate::Result;
use crate::files::errno_of;
use crate::host::{self, BirthTime};

pub const NAME: &str = "log";
/// The longest line that is read, which is far more than a record with the deepest paths takes.
const MAX_LINE: u64 = 16 << 20;

/// The log file, and how much of it has been read.
#[derive(Default)]
pub struct Log {
    /// The file and its inode number, once it has been opened.
    file: Option<(File, u64)>,
    /// The end of the complete lines.
    length: u64,
    lines: u64,
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value).map_err(|_| Errno::INVAL)?;
    line.push(b'\n');
    Ok(line)
}

impl Log {
    /// Creates an empty log in `folder`, unless there is one.
    pub fn create(folder: &File) -> io::Result<()> {
        match host::stat_at(folder, NAME.as_ref(), BirthTime::Ignore) {
            Err(Errno::NOENT) => Self::replace_with_empty(folder),
            other => Ok(other.map(drop)?),
        }
    }

    /// Replaces the log in `folder` with one that has no records.
    pub fn replace_with_empty(folder: &File) -> io::Result<()> {
        const PARTIAL: &str = "log.partial";
        let file = open_own_file(folder, PARTIAL)?;
        file.set_len(0)?;
        file.write_all_at(&encode(&Heading { version: VERSION })?, 0)?;
        file.sync_data()?;
        Ok(fs::renameat(folder, PARTIAL, folder, NAME)?)
    }

    /// Applies the records that other processes have added to `state`. Returns whether there were any.
    pub fn read_new(&mut self, folder: &File, state: &mut State) -> io::Result<bool> {
        let now = host::stat_at(folder, NAME.as_ref(), BirthTime::Ignore)?;
        let (file, _) = match &self.file {
            Some((_, inode)) if *inode == now.identity.inode && now.stamp.size == self.length => return Ok(false),
            Some(open) if open.1 == now.identity.inode && now.stamp.size > self.length => open,
            _ => {
                (self.length, self.lines, *state) = (0, 0, State::default());
                self.file.insert((open_own_file(folder, NAME)?, now.identity.inode))
            }
        };
        let mut reader = BufReader::new(file);
        reader.seek(SeekFrom::Start(self.length))?;
        loop {
            let mut line = Vec::new();
            reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
            let damaged = || io::Error::new(io::ErrorKind::InvalidData, format!("line {} is damaged", self.lines + 1));
            if !line.ends_with(b"\n") {
                if self.lines == 0 || line.len() as u64 == MAX_LINE {
                    return Err(damaged());
                }
                // Part of a line is what a killed writer has left, and its change was never made.
                if !line.is_empty() {
                    file.set_len(self.length)?;
                }
                return Ok(true);
            }
            if self.lines > 0 {
                state.apply(serde_json::from_slice(&line).ok().filter(Record::is_valid).ok_or_else(damaged)?);
            } else {
                let Heading { version } = serde_json::from_slice(&line).map_err(|_| damaged())?;
                if version != VERSION {
                    let message = format!("it is version {version}, and this vmtool reads {VERSION}; upgrade vmtool");
                    return Err(io::Error::new(io::ErrorKind::Unsupported, message));
                }
            }
            self.length += line.len() as u64;
            self.lines += 1;
        }
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        let (file, _) = self.file.as_ref().ok_or(Errno::IO)?;
        let line = encode(record)?;
        if let Err(error) = file.write_all_at(&line, self.length) {
            file.set_len(self.length).ok_or_trace("remove a partly written record");
            return Err(errno_of(error));
        }
        self.length += line.len() as u64;
        self.lines += 1;
        Ok(())
    }

    pub fn has_records(&self) -> bool {
        self.lines > 1
    }

    /// Returns another descriptor of the log, once that has been opened.
    pub fn duplicate_file(&self) -> Result<Option<File>> {
        self.file.as_ref().map(|(file, _)| file.try_clone().map_err(errno_of)).transpose()
    }
}
