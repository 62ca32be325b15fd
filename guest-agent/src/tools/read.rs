//! `read`: a window of a file's lines, streamed so that the file's size does not matter, or a whole image.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use unicode_normalization::UnicodeNormalization;
use vmtool_protocol::tool::{Content, ReadArgs, ToolResult};

use super::failure::{is_access_error, reject_nul_in_path};
use super::javascript::{index, number};
use super::truncation::{Cap, Head, MAX_BYTES, MAX_LINES, MIB, count_newlines, format_size};
use super::utf8::Decoder;
use super::{Context, Failure, image};

const MAX_IMAGE_BYTES: usize = 32 * MIB;
const CHUNK_BYTES: usize = 256 * 1024;
/// What Pi says when it tries to measure an overlong line whose number has a fraction.
const NO_SUCH_LINE_TO_MEASURE: &str =
    r#"The "string" argument must be of type string or an instance of Buffer or ArrayBuffer. Received undefined"#;

pub fn run(context: &Context, args: &ReadArgs) -> Result<ToolResult, Failure> {
    let mut source = Source::open(context)?;
    match image::mime_type(source.chunk_at(0)?) {
        Some(mime_type) => read_image(&mut source, mime_type, &args.path),
        None => read_text(&mut source, args),
    }
}

/// An open file and the chunk of it that was read last.
struct Source<'a> {
    context: &'a Context,
    file: File,
    /// The size when opened, so that a growing file still ends. Devices and `/proc` files state none.
    size: Option<usize>,
    buffer: Vec<u8>,
    buffered: Range<usize>,
}

impl<'a> Source<'a> {
    fn open(context: &'a Context) -> Result<Self, Failure> {
        let file = open_any_spelling(&context.target)?;
        let metadata = file.metadata().map_err(|error| Failure::of_call(&error, "fstat"))?;
        let size = usize::try_from(metadata.len()).ok().filter(|&size| metadata.is_file() && size > 0);
        let buffer = vec![0; size.map_or(CHUNK_BYTES, |size| size.min(CHUNK_BYTES))];
        Ok(Self { context, file, size, buffer, buffered: 0..0 })
    }

    /// Some bytes from `offset` on, or none at the end of the file.
    fn chunk_at(&mut self, offset: usize) -> Result<&[u8], Failure> {
        self.context.check_cancelled()?;
        let wanted = self.size.map_or(CHUNK_BYTES, |size| size.saturating_sub(offset)).min(self.buffer.len());
        if wanted == 0 {
            return Ok(&[]);
        }
        if self.buffered.start != offset || self.buffered.is_empty() {
            let length = loop {
                match self.file.read_at(&mut self.buffer[..wanted], offset as u64) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    outcome => break outcome.map_err(|error| Failure::of_call(&error, "read"))?,
                }
            };
            self.buffered = offset..offset + length;
        }
        Ok(&self.buffer[..self.buffered.len()])
    }

    /// Decodes the lines in `window`, which counts from 0, and counts all the file's lines.
    fn select(&mut self, window: Range<usize>) -> Result<(Head, usize), Failure> {
        let (mut selected, mut decoder) = (Head::default(), Decoder::default());
        let (mut offset, mut line) = (0, 0);
        loop {
            let chunk = self.chunk_at(offset)?;
            if chunk.is_empty() {
                selected.push(decoder.finish());
                return Ok((selected, line + 1));
            }
            let last_line = line + count_newlines(chunk);
            if window.start.max(line) < window.end && window.start <= last_line {
                let end_of_line = |wanted: usize| {
                    (line..last_line).contains(&wanted).then(|| memchr::memchr_iter(b'\n', chunk).nth(wanted - line))?
                };
                let start = window.start.checked_sub(1).and_then(end_of_line).map_or(0, |newline| newline + 1);
                let end = end_of_line(window.end - 1).unwrap_or(chunk.len());
                decoder.push(&chunk[start..end], |text| selected.push(text));
            }
            (offset, line) = (offset + chunk.len(), last_line);
        }
    }
}

fn open_any_spelling(path: &Path) -> Result<File, Failure> {
    reject_nul_in_path(path)?;

    let open = |path: &Path| {
        super::open_without_waiting(File::options().read(true), path).map_err(|error| {
            Failure::of_path_call(&error, if is_access_error(&error) { "access" } else { "open" }, path)
        })
    };
    open(path).or_else(|failure| {
        if path.exists() {
            return Err(failure);
        }
        let other = other_spellings(&path.to_string_lossy()).into_iter().find(|other| other != path && other.exists());
        other.map_or(Err(failure), |other| open(&other))
    })
}

/// How macOS may have spelled a name that was then typed by hand, most likely first.
fn other_spellings(path: &str) -> [PathBuf; 4] {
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

fn read_image(source: &mut Source, mime_type: &str, path: &str) -> Result<ToolResult, Failure> {
    let size = source.size.unwrap_or_default();
    let mut bytes = Vec::with_capacity(size.min(MAX_IMAGE_BYTES));
    while size.max(bytes.len()) <= MAX_IMAGE_BYTES {
        let chunk = source.chunk_at(bytes.len())?;
        if chunk.is_empty() {
            let mut result = ToolResult::text(format!("Read image file [{mime_type}]"));
            result
                .content
                .push(Content::Image { data: BASE64_STANDARD.encode(bytes), mime_type: mime_type.to_owned() });
            return Ok(result);
        }
        bytes.extend_from_slice(chunk);
    }
    Err(Failure::Message(format!(
        "Image {path} exceeds the {} limit. Use bash to make a smaller copy, and read that.",
        format_size(MAX_IMAGE_BYTES)
    )))
}

fn read_text(source: &mut Source, args: &ReadArgs) -> Result<ToolResult, Failure> {
    // These stay floats because the notices repeat a fraction, while the window drops it.
    let skipped = args.offset.map_or(0.0, |offset| (offset - 1.0).max(0.0));
    let end = args.limit.map_or(f64::INFINITY, |limit| skipped + limit);
    // As in JavaScript's `slice`, a negative end counts back from the last line.
    let window_end = if end <= -1.0 { source.select(0..0)?.1.saturating_sub(index(-end)) } else { index(end) };
    let (selected, total) = source.select(index(skipped)..window_end)?;
    if index(skipped) >= total {
        let offset = number(args.offset.unwrap_or_default());
        return Err(Failure::Message(format!("Offset {offset} is beyond end of file ({total} lines total)")));
    }

    let cut = selected.truncate(MAX_LINES);
    if cut.first_line_exceeds_limit && skipped.fract() != 0.0 {
        return Err(Failure::Message(NO_SUCH_LINE_TO_MEASURE.to_owned()));
    }
    let first = number(skipped + 1.0);
    let text = if cut.first_line_exceeds_limit {
        format!(
            "[Line {first} is {}, exceeds {} limit. Use bash: sed -n '{first}p' {} | head -c {MAX_BYTES}]",
            format_size(selected.first_line_bytes()),
            format_size(MAX_BYTES),
            args.path
        )
    } else if let Some(cap) = cut.truncated_by {
        let last = skipped + 1.0 + cut.output_lines as f64 - 1.0;
        let (last, next) = (number(last), number(last + 1.0));
        let cause = if cap == Cap::Bytes { format!(" ({} limit)", format_size(MAX_BYTES)) } else { String::new() };
        format!("{}\n\n[Showing lines {first}-{last} of {total}{cause}. Use offset={next} to continue.]", cut.content)
    } else {
        // Not simply `end`: the way round rounds fractions as Pi's notice does.
        let reached = skipped + (end.min(total as f64) - skipped);
        if args.limit.is_none() || reached >= total as f64 {
            return Ok(ToolResult::text(cut.content));
        }
        let (left, next) = (number(total as f64 - reached), number(reached + 1.0));
        format!("{}\n\n[{left} more lines in file. Use offset={next} to continue.]", cut.content)
    };
    Ok(ToolResult { details: cut.truncated.then(|| json!({ "truncation": cut })), ..ToolResult::text(text) })
}
