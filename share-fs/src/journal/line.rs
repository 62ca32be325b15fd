//! Encodes and verifies the lines of a step's files. Each is `{"version":2,"crc":"0123abcd","data":...}`.
//!
//! The checksum is the CRC-32 of the data of this line and of all before it, so it also shows a line that is missing or
//! out of order. In version 1 a line is the data alone.

use std::io::{self, BufRead, Read};

use serde::Serialize;

use super::record::VERSION;

/// The longest line that is read.
/// It is far more than a record with the deepest paths and the most extended attributes takes.
const MAX_LINE: u64 = 16 << 20;
const SUFFIX: &[u8] = b"}\n";

/// How far a file has been written or read, with the checksum up to there.
#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    pub bytes: u64,
    pub lines: u64,
    pub crc: u32,
}

fn prefix(crc: u32) -> String {
    format!(r#"{{"version":{VERSION},"crc":"{crc:08x}","data":"#)
}

impl Position {
    /// Returns the position after a line with `data`, and that line's prefix.
    fn after(self, data: &[u8]) -> (Self, String) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(data);
        let crc = hasher.finalize();
        let prefix = prefix(crc);
        let bytes = self.bytes + (prefix.len() + data.len() + SUFFIX.len()) as u64;
        (Self { bytes, lines: self.lines + 1, crc }, prefix)
    }

    /// Appends `value` to `out` as the next line.
    pub fn encode(&mut self, value: impl Serialize, out: &mut Vec<u8>) -> io::Result<()> {
        let data = serde_json::to_vec(&value)?;
        let (next, prefix) = self.after(&data);
        out.extend([prefix.as_bytes(), &data, SUFFIX].into_iter().flatten());
        *self = next;
        Ok(())
    }

    /// Verifies the next line and returns its data. If the line is damaged, the position stays as it is.
    pub fn decode<'l>(&mut self, line: &'l [u8]) -> Option<&'l [u8]> {
        let data = line.get(prefix(0).len()..)?.strip_suffix(SUFFIX)?;
        let (next, prefix) = self.after(data);
        if !line.starts_with(prefix.as_bytes()) {
            return None;
        }
        *self = next;
        Some(data)
    }
}

/// Returns the format version that a file's first line states.
pub fn version_of(line: &[u8]) -> Option<u64> {
    let claimed = serde_json::from_slice::<serde_json::Value>(line).ok()?["version"].as_u64()?;
    // A line of this version whose only fault is in that number is damaged, not newer.
    let corrected = String::from_utf8_lossy(line).replacen(&claimed.to_string(), &VERSION.to_string(), 1);
    Some(if Position::default().decode(corrected.as_bytes()).is_some() { VERSION.into() } else { claimed })
}

/// Reads one line, including its line feed unless it was cut short. The result is empty at the end of the file.
pub fn read(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    reader.take(MAX_LINE).read_until(b'\n', &mut line)?;
    Ok(line)
}

/// Returns whether `line` could be the partial last line of a writer that was killed.
pub fn is_unfinished(line: &[u8]) -> bool {
    !line.ends_with(b"\n") && !line.contains(&0) && (line.len() as u64) < MAX_LINE
}
