//! The result of `bash`, made from a command's merged output in bounded memory.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::mem;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use vmtool_protocol::tool::ToolResult;

use super::truncation::{Cap, MAX_BYTES, MIB, Tail, Truncation, format_size};
use super::utf8::{BYTE_ORDER_MARK, Decoder};
use super::{Failure, javascript};

const MAX_LOG_BYTES: usize = 256 * MIB;

/// How a command came to its end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    /// The shell exited with this code, which is 128 + n after signal n.
    Exited(i32),
    /// It was killed after this many seconds.
    TimedOut(f64),
    /// The caller gave up.
    Aborted,
}

/// Collects a command's output: the end of it for the model and, once that is not all, the whole in a file.
#[derive(Debug)]
pub struct BashOutput {
    log_dir: PathBuf,
    decoder: Decoder,
    has_text: bool,
    tail: Tail,
    /// The output so far, while it is too short to need a log.
    unlogged: Vec<u8>,
    log: Option<Result<Log, Failure>>,
}

impl BashOutput {
    /// Starts with no output. A log, if one is needed, goes into the existing folder `log_dir`.
    pub fn new(log_dir: PathBuf) -> Self {
        let (decoder, tail, unlogged) = Default::default();
        Self { log_dir, decoder, has_text: false, tail, unlogged, log: None }
    }

    /// Adds output, which may end anywhere, even inside a character.
    pub fn push(&mut self, bytes: &[u8]) {
        self.decoder.push(bytes, |text| {
            self.tail.push(if self.has_text { text } else { text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text) });
            self.has_text |= !text.is_empty();
        });
        if !self.tail.exceeds_caps() {
            return self.unlogged.extend_from_slice(bytes);
        }
        self.log = Some(self.take_log().and_then(|log| log.append(bytes)));
    }

    /// The tool's result.
    pub fn finish(mut self, ending: Ending) -> ToolResult {
        self.tail.push(self.decoder.finish());
        let cut = self.tail.truncate();
        let mut result = if cut.truncated { self.truncated_result(&cut) } else { ToolResult::text(cut.content) };
        match ending {
            Ending::Exited(_) if cut.total_bytes == 0 => result.append_paragraph("(no output)"),
            Ending::Exited(_) => {}
            // Pi throws in these cases, which leaves only the text.
            Ending::TimedOut(_) | Ending::Aborted => result.details = None,
        }
        result.append_paragraph(&match ending {
            Ending::Exited(0) => return result,
            Ending::Exited(code) => format!("Command exited with code {code}"),
            Ending::TimedOut(seconds) => format!("Command timed out after {} seconds", javascript::number(seconds)),
            Ending::Aborted => "Command aborted".to_owned(),
        });
        ToolResult { is_error: true, ..result }
    }

    fn take_log(&mut self) -> Result<Log, Failure> {
        self.log.take().unwrap_or_else(|| Log::create(&self.log_dir)?.append(&mem::take(&mut self.unlogged)))
    }

    fn truncated_result(&mut self, cut: &Truncation) -> ToolResult {
        let (lead, field, value) = match self.take_log() {
            Ok(log) => (log.description(), "fullOutputPath", log.path.display().to_string()),
            Err(failure) => ("Could not save the full output".to_owned(), "fullOutputError", failure.to_string()),
        };
        let (first, last) = (cut.total_lines + 1 - cut.output_lines, cut.total_lines);
        let shown = if cut.last_line_partial {
            let [part, line] = [cut.output_bytes, self.tail.bytes_after_last_newline()].map(format_size);
            format!("last {part} of line {first} (line is {line})")
        } else if cut.truncated_by == Some(Cap::Lines) {
            format!("lines {first}-{last} of {last}")
        } else {
            format!("lines {first}-{last} of {last} ({} limit)", format_size(MAX_BYTES))
        };
        let result = ToolResult::text(format!("{}\n\n[Showing {shown}. {lead}: {value}]", cut.content));
        ToolResult { details: Some(json!({ "truncation": cut, field: value })), ..result }
    }
}

/// The file that holds the output byte for byte, up to a cap.
#[derive(Debug)]
struct Log {
    path: PathBuf,
    file: File,
    offered_bytes: usize,
}

impl Log {
    fn create(folder: &Path) -> Result<Self, Failure> {
        let path = folder.join(format!("vmtool-bash-{:016x}.log", RandomState::new().hash_one(())));
        // Readable by all, because the agent may write it as root for the guest's only user.
        match File::options().write(true).create_new(true).mode(0o644).open(&path) {
            Ok(file) => Ok(Self { path, file, offered_bytes: 0 }),
            Err(error) => Err(Failure::of_path_call(&error, "open", &path)),
        }
    }

    fn append(mut self, bytes: &[u8]) -> Result<Self, Failure> {
        let room = MAX_LOG_BYTES.saturating_sub(self.offered_bytes);
        self.offered_bytes += bytes.len();
        if let Err(error) = self.file.write_all(&bytes[..bytes.len().min(room)]) {
            // The disk is probably full, and nobody will be told of this file.
            _ = fs::remove_file(&self.path);
            return Err(Failure::of_call(&error, "write"));
        }
        Ok(self)
    }

    fn description(&self) -> String {
        if self.offered_bytes > MAX_LOG_BYTES {
            format!("First {} of the output", format_size(MAX_LOG_BYTES))
        } else {
            "Full output".to_owned()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_stops_at_its_cap_and_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let nearly_full = Log { offered_bytes: MAX_LOG_BYTES - 2, ..Log::create(folder.path()).unwrap() };
        let log = nearly_full.append(b"abc").unwrap().append(b"def").unwrap();
        assert_eq!(fs::read(&log.path).unwrap(), b"ab");
        assert_eq!(log.description(), "First 256.0MB of the output");
    }
}
