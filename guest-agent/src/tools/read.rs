//! The `read` tool, which returns a range of a file's lines, or a whole image.
//!
//! Text is read in chunks, so memory use does not depend on the file's size.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use unicode_normalization::UnicodeNormalization;
use vmtool_protocol::tool::{Content, ReadArgs, ToolResult};

use super::context::ToolContext;
use super::error::{ToolError, is_access_error, reject_nul_in_path};
use super::image;
use super::javascript::{format_number, to_index};
use super::open::open_nonblocking;
use super::truncation::{HeadBuffer, Limit, MAX_BYTES, MAX_LINES, MIB, count_newlines, format_size};
use super::utf8::Utf8Decoder;

const MAX_IMAGE_BYTES: usize = 32 * MIB;
const CHUNK_BYTES: usize = 256 * 1024;
/// The error that Pi gives when `offset` has a fraction and the first line is too long. It looks that line up by its
/// fractional index to report its size, and finds none.
const FRACTIONAL_OFFSET_ERROR: &str =
    r#"The "string" argument must be of type string or an instance of Buffer or ArrayBuffer. Received undefined"#;

pub fn run(context: &ToolContext, args: &ReadArgs) -> Result<ToolResult, ToolError> {
    let mut reader = ChunkReader::open(context)?;
    match image::mime_type(reader.chunk_at(0)?) {
        Some(mime_type) => read_image(&mut reader, mime_type, &args.path),
        None => read_text(&mut reader, args),
    }
}

/// An open file and the chunk of it that was read last.
struct ChunkReader<'a> {
    context: &'a ToolContext,
    file: File,
    /// The size when the file was opened. Reading stops there, so that a growing file still ends. It is `None` for
    /// devices and the files in `/proc`, which report no size.
    size: Option<usize>,
    buffer: Vec<u8>,
    /// The range of the file that is in `buffer`.
    buffered: Range<usize>,
}

impl<'a> ChunkReader<'a> {
    fn open(context: &'a ToolContext) -> Result<Self, ToolError> {
        let file = open_any_spelling(&context.target)?;
        let metadata = file.metadata().map_err(|error| ToolError::syscall(&error, "fstat"))?;
        let size = usize::try_from(metadata.len()).ok().filter(|&size| metadata.is_file() && size > 0);
        let buffer = vec![0; size.map_or(CHUNK_BYTES, |size| size.min(CHUNK_BYTES))];
        Ok(Self { context, file, size, buffer, buffered: 0..0 })
    }

    /// Returns the chunk that starts at `offset`, which is empty at the end of the file.
    fn chunk_at(&mut self, offset: usize) -> Result<&[u8], ToolError> {
        self.context.check_cancelled()?;
        let wanted = self.size.map_or(CHUNK_BYTES, |size| size.saturating_sub(offset)).min(self.buffer.len());
        if wanted == 0 {
            return Ok(&[]);
        }
        if self.buffered.start != offset || self.buffered.is_empty() {
            let length = loop {
                match self.file.read_at(&mut self.buffer[..wanted], offset as u64) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    outcome => break outcome.map_err(|error| ToolError::syscall(&error, "read"))?,
                }
            };
            self.buffered = offset..offset + length;
        }
        Ok(&self.buffer[..self.buffered.len()])
    }

    /// Returns the text of the lines in `window`, which counts from 0, and the total number of lines in the file.
    fn read_lines(&mut self, window: Range<usize>) -> Result<(HeadBuffer, usize), ToolError> {
        let mut selected = HeadBuffer::default();
        let mut decoder = Utf8Decoder::default();
        let mut offset = 0;
        // The line in which the current chunk starts.
        let mut first_line = 0;
        loop {
            let chunk = self.chunk_at(offset)?;
            if chunk.is_empty() {
                selected.push(decoder.finish());
                return Ok((selected, first_line + 1));
            }
            let last_line = first_line + count_newlines(chunk);
            let overlaps_window = window.start.max(first_line) < window.end && window.start <= last_line;
            if overlaps_window {
                // Finds the newline that ends `line`, if it is in this chunk.
                let end_of_line = |line: usize| {
                    if !(first_line..last_line).contains(&line) {
                        return None;
                    }
                    memchr::memchr_iter(b'\n', chunk).nth(line - first_line)
                };
                let start = window.start.checked_sub(1).and_then(end_of_line).map_or(0, |newline| newline + 1);
                let end = end_of_line(window.end - 1).unwrap_or(chunk.len());
                decoder.push(&chunk[start..end], |text| selected.push(text));
            }
            offset += chunk.len();
            first_line = last_line;
        }
    }
}

/// Opens `path` or, if it does not exist, the first of its macOS spellings that does.
fn open_any_spelling(path: &Path) -> Result<File, ToolError> {
    reject_nul_in_path(path)?;

    let open = |path: &Path| {
        open_nonblocking(File::options().read(true), path).map_err(|error| {
            let syscall = if is_access_error(&error) { "access" } else { "open" };
            ToolError::syscall_on_path(&error, syscall, path)
        })
    };
    let opened = open(path);
    if opened.is_err() && !path.exists() {
        for spelling in macos_spellings(&path.to_string_lossy()) {
            if spelling != path && spelling.exists() {
                return open(&spelling);
            }
        }
    }
    opened
}

/// Returns the ways in which macOS may have stored a name that was later typed by hand, most likely first.
///
/// They use a narrow no-break space before AM or PM as in a screenshot's name, NFD, a curly apostrophe,
/// or the last two.
fn macos_spellings(path: &str) -> [PathBuf; 4] {
    let mut narrow_spaced = String::new();
    for (position, word) in path.split(' ').enumerate() {
        if position > 0 {
            let ends_a_time = matches!(word.as_bytes(), [b'a' | b'A' | b'p' | b'P', b'm' | b'M', b'.', ..]);
            narrow_spaced.push(if ends_a_time { '\u{202f}' } else { ' ' });
        }
        narrow_spaced.push_str(word);
    }
    let decomposed: String = path.nfd().collect();
    let [curly, decomposed_curly] = [path, &decomposed].map(|path| path.replace('\'', "\u{2019}"));
    [narrow_spaced, decomposed, curly, decomposed_curly].map(PathBuf::from)
}

/// Returns a caption and the whole image. `path` is the path as the caller wrote it.
fn read_image(reader: &mut ChunkReader, mime_type: &str, path: &str) -> Result<ToolResult, ToolError> {
    let size = reader.size.unwrap_or_default();
    let mut bytes = Vec::with_capacity(size.min(MAX_IMAGE_BYTES));
    while size.max(bytes.len()) <= MAX_IMAGE_BYTES {
        let chunk = reader.chunk_at(bytes.len())?;
        if chunk.is_empty() {
            let image = Content::Image { data: BASE64_STANDARD.encode(bytes), mime_type: mime_type.to_owned() };
            let mut result = ToolResult::text(format!("Read image file [{mime_type}]"));
            result.content.push(image);
            return Ok(result);
        }
        bytes.extend_from_slice(chunk);
    }
    Err(ToolError::Message(format!(
        "Image {path} exceeds the {} limit. Use bash to make a smaller copy, and read that.",
        format_size(MAX_IMAGE_BYTES)
    )))
}

/// Returns the requested lines, followed by a notice that says how to continue if there are more.
fn read_text(reader: &mut ChunkReader, args: &ReadArgs) -> Result<ToolResult, ToolError> {
    // These stay floats because Pi's notices repeat a fractional argument, although its choice of lines
    // drops the fraction.
    let skipped = args.offset.map_or(0.0, |offset| (offset - 1.0).max(0.0));
    let end = args.limit.map_or(f64::INFINITY, |limit| skipped + limit);
    // As in JavaScript's `slice`, a negative end counts back from the last line.
    let window_end = if end <= -1.0 {
        let (_, total) = reader.read_lines(0..0)?;
        total.saturating_sub(to_index(-end))
    } else {
        to_index(end)
    };
    let (selected, total) = reader.read_lines(to_index(skipped)..window_end)?;
    if to_index(skipped) >= total {
        let offset = format_number(args.offset.unwrap_or_default());
        return Err(ToolError::Message(format!("Offset {offset} is beyond end of file ({total} lines total)")));
    }

    let truncation = selected.truncate(MAX_LINES);
    if truncation.first_line_exceeds_limit && skipped.fract() != 0.0 {
        return Err(ToolError::Message(FRACTIONAL_OFFSET_ERROR.to_owned()));
    }
    let first = format_number(skipped + 1.0);
    let text = if truncation.first_line_exceeds_limit {
        format!(
            "[Line {first} is {}, exceeds {} limit. Use bash: sed -n '{first}p' {} | head -c {MAX_BYTES}]",
            format_size(selected.first_line_bytes()),
            format_size(MAX_BYTES),
            args.path
        )
    } else if let Some(limit) = truncation.truncated_by {
        let last = skipped + 1.0 + truncation.output_lines as f64 - 1.0;
        let next = format_number(last + 1.0);
        let last = format_number(last);
        let cause = if limit == Limit::Bytes { format!(" ({} limit)", format_size(MAX_BYTES)) } else { String::new() };
        format!(
            "{}\n\n[Showing lines {first}-{last} of {total}{cause}. Use offset={next} to continue.]",
            truncation.content
        )
    } else {
        // Subtracting and adding `skipped` again gives the same floating-point rounding as in Pi's notice.
        let reached = skipped + (end.min(total as f64) - skipped);
        if args.limit.is_none() || reached >= total as f64 {
            return Ok(ToolResult::text(truncation.content));
        }
        let left = format_number(total as f64 - reached);
        let next = format_number(reached + 1.0);
        format!("{}\n\n[{left} more lines in file. Use offset={next} to continue.]", truncation.content)
    };
    Ok(ToolResult {
        details: truncation.truncated.then(|| json!({ "truncation": truncation })),
        ..ToolResult::text(text)
    })
}
