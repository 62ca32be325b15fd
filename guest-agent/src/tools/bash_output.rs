//! Builds the result of the `bash` tool from a command's merged stdout and stderr, in bounded memory.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::mem;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use vmtool_protocol::tool::ToolResult;
use vmtool_trace::OrTrace;

use super::error::ToolError;
use super::javascript;
use super::truncation::{Limit, MAX_BYTES, MIB, TailBuffer, Truncation, format_size};
use super::utf8::{BYTE_ORDER_MARK, Utf8Decoder};

const MAX_LOG_BYTES: usize = 256 * MIB;

/// How the command of a `bash` call ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BashOutcome {
    /// The shell exited with this code, which is 128 + n after signal n.
    Exited(i32),
    /// It was killed after this many seconds.
    TimedOut(f64),
    /// The caller cancelled it.
    Aborted,
}

/// Collects a command's output. The model gets its end, and output that exceeds the limits is also saved to a log file.
#[derive(Debug)]
pub struct BashOutput {
    log_folder: PathBuf,
    decoder: Utf8Decoder,
    /// Whether any text has been decoded yet. A byte order mark is dropped only before that.
    has_text: bool,
    tail: TailBuffer,
    /// The output so far, while it is too short to need a log.
    unlogged: Vec<u8>,
    /// The log, or the reason why it could not be written. It is `None` until one is needed.
    log: Option<Result<LogFile, ToolError>>,
}

impl BashOutput {
    /// Starts with no output. A log, if one is needed, goes into the existing folder `log_folder`.
    pub fn new(log_folder: PathBuf) -> Self {
        Self {
            log_folder,
            decoder: Utf8Decoder::default(),
            has_text: false,
            tail: TailBuffer::default(),
            unlogged: Vec::new(),
            log: None,
        }
    }

    /// Adds output, which may end anywhere, even inside a character.
    pub fn push(&mut self, bytes: &[u8]) {
        self.decoder.push(bytes, |text| {
            let shown = if self.has_text { text } else { text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text) };
            self.tail.push(shown);
            self.has_text |= !text.is_empty();
        });
        if self.tail.exceeds_limits() {
            self.log = Some(self.take_log().and_then(|log| log.append(bytes)));
        } else {
            self.unlogged.extend_from_slice(bytes);
        }
    }

    /// Returns the tool's result, which ends with a status line unless the command succeeded.
    pub fn finish(mut self, outcome: BashOutcome) -> ToolResult {
        self.tail.push(self.decoder.finish());
        let truncation = self.tail.truncate();
        let mut result = if truncation.truncated {
            self.truncated_result(&truncation)
        } else {
            ToolResult::text(truncation.content)
        };
        match outcome {
            BashOutcome::Exited(_) if truncation.total_bytes == 0 => result.append_paragraph("(no output)"),
            BashOutcome::Exited(_) => {}
            // Pi throws an error in these cases, so its result has text but no details.
            BashOutcome::TimedOut(_) | BashOutcome::Aborted => result.details = None,
        }
        let status = match outcome {
            BashOutcome::Exited(0) => return result,
            BashOutcome::Exited(code) => format!("Command exited with code {code}"),
            BashOutcome::TimedOut(seconds) => {
                format!("Command timed out after {} seconds", javascript::format_number(seconds))
            }
            BashOutcome::Aborted => "Command aborted".to_owned(),
        };
        result.append_paragraph(&status);
        ToolResult { is_error: true, ..result }
    }

    /// Takes the log out of `self`. If there is none yet, it is created from the output so far.
    fn take_log(&mut self) -> Result<LogFile, ToolError> {
        match self.log.take() {
            Some(log) => log,
            None => LogFile::create(&self.log_folder)?.append(&mem::take(&mut self.unlogged)),
        }
    }

    /// Returns the end of the output, with a notice that says which part that is and where the log is.
    fn truncated_result(&mut self, truncation: &Truncation) -> ToolResult {
        let (label, details_key, value) = match self.take_log() {
            Ok(log) => (log.description(), "fullOutputPath", log.path.display().to_string()),
            Err(error) => ("Could not save the full output".to_owned(), "fullOutputError", error.to_string()),
        };
        let last = truncation.total_lines;
        let first = last + 1 - truncation.output_lines;
        let shown = if truncation.last_line_partial {
            let part = format_size(truncation.output_bytes);
            let line = format_size(self.tail.bytes_after_last_newline());
            format!("last {part} of line {first} (line is {line})")
        } else if truncation.truncated_by == Some(Limit::Lines) {
            format!("lines {first}-{last} of {last}")
        } else {
            format!("lines {first}-{last} of {last} ({} limit)", format_size(MAX_BYTES))
        };
        let result = ToolResult::text(format!("{}\n\n[Showing {shown}. {label}: {value}]", truncation.content));
        ToolResult { details: Some(json!({ "truncation": truncation, details_key: value })), ..result }
    }
}

/// The file that holds the output byte for byte, up to [`MAX_LOG_BYTES`].
#[derive(Debug)]
struct LogFile {
    path: PathBuf,
    file: File,
    /// The size of all output so far, including any that did not fit.
    total_bytes: usize,
}

impl LogFile {
    fn create(folder: &Path) -> Result<Self, ToolError> {
        let path = folder.join(format!("vmtool-bash-{:016x}.log", RandomState::new().hash_one(())));
        // It is world-readable, because the agent may create it as root and the guest's only user must
        // be able to read it.
        match File::options().write(true).create_new(true).mode(0o644).open(&path) {
            Ok(file) => Ok(Self { path, file, total_bytes: 0 }),
            Err(error) => Err(ToolError::syscall_on_path(&error, "open", &path)),
        }
    }

    /// Appends as much of `bytes` as fits. If the write fails, the file is removed.
    fn append(mut self, bytes: &[u8]) -> Result<Self, ToolError> {
        let room = MAX_LOG_BYTES.saturating_sub(self.total_bytes);
        self.total_bytes += bytes.len();
        if let Err(error) = self.file.write_all(&bytes[..bytes.len().min(room)]) {
            // The disk is probably full, and the result will not name this file.
            fs::remove_file(&self.path).ok_or_trace("remove an incomplete output log");
            return Err(ToolError::syscall(&error, "write"));
        }
        Ok(self)
    }

    /// Returns the words that introduce the path in the notice.
    fn description(&self) -> String {
        if self.total_bytes > MAX_LOG_BYTES {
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
    fn a_log_stops_at_its_limit_and_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let nearly_full = LogFile { total_bytes: MAX_LOG_BYTES - 2, ..LogFile::create(folder.path()).unwrap() };
        let log = nearly_full.append(b"abc").unwrap().append(b"def").unwrap();
        assert_eq!(fs::read(&log.path).unwrap(), b"ab");
        assert_eq!(log.description(), "First 256.0MB of the output");
    }
}
