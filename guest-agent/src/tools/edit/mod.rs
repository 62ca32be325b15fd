//! `edit`: replaces unique passages of a file.
//!
//! Matching and the diff work on a plain view of the file: decoded lossily, without its byte order mark, and with LF
//! line endings. `restore` then puts back what that view hid.

mod alignment;
mod diff;
mod loose;
mod matching;
mod restore;

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, accessat};
use vmtool_protocol::tool::{EditArgs, ToolResult};

use super::failure::{describe, is_access_error, reject_nul_in_path};
use super::file_lock::{LockedFile, check_resolvable};
use super::truncation::{MIB, format_size};
use super::utf8::BYTE_ORDER_MARK;
use super::{Context, Failure};

/// A few copies of the file are in memory at once.
const MAX_FILE_BYTES: usize = 32 * MIB;

/// New text for a range of some other text. Lists of these are in order and do not overlap.
#[derive(Debug, Clone)]
struct Splice {
    range: Range<usize>,
    text: String,
}

/// What becomes of the part `within` of `text`, which holds all of the `splices`.
fn apply(text: &str, within: Range<usize>, splices: &[Splice]) -> String {
    let mut result =
        String::with_capacity(within.len() + splices.iter().map(|splice| splice.text.len()).sum::<usize>());
    let mut position = within.start;
    for splice in splices {
        result.extend([&text[position..splice.range.start], &splice.text]);
        position = splice.range.end;
    }
    result + &text[position..within.end]
}

/// The lines that `range` touches, with their line breaks. An empty range touches the line that it is in.
fn whole_lines(text: &str, range: &Range<usize>) -> Range<usize> {
    let (bytes, last) = (text.as_bytes(), range.end.saturating_sub(1).max(range.start));
    let start = memchr::memrchr(b'\n', &bytes[..range.start]).map_or(0, |newline| newline + 1);
    start..memchr::memchr(b'\n', &bytes[last..]).map_or(text.len(), |newline| last + newline + 1)
}

fn with_lf_endings(text: &str) -> Cow<'_, str> {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n").into() } else { text.into() }
}

pub fn run(context: &Context, args: &EditArgs) -> Result<ToolResult, Failure> {
    let EditArgs { path, edits } = args;
    if edits.is_empty() {
        let message = "Edit tool input is invalid. edits must contain at least one replacement.";
        return Err(Failure::Message(message.to_owned()));
    }
    let file = open(&context.target, path)?;
    let bytes = file.read(MAX_FILE_BYTES)?.ok_or_else(|| {
        let limit = format_size(MAX_FILE_BYTES);
        Failure::Message(format!(
            "Could not edit file: {path}. It exceeds the {limit} limit. Use bash, such as sed -i."
        ))
    })?;
    let decoded = String::from_utf8_lossy(&bytes);
    let (mark, body) = decoded.split_at(if decoded.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 });
    let old = with_lf_endings(body);

    let matches = matching::locate(&old, args)?;
    let splices = matches.splices()?;
    let mut new = apply(&old, 0..old.len(), &splices);
    if new == old {
        return Err(matching::no_change(args));
    }
    let details = diff::details(context, path, &old, &new, &splices)?;

    if matches!(old, Cow::Owned(_)) {
        new = restore::line_endings(body, &splices);
    }
    new.insert_str(0, mark);
    let content = match &decoded {
        Cow::Borrowed(_) => new.into_bytes(),
        Cow::Owned(_) => restore::invalid_bytes(&new, &bytes, matches.searched(), matches.found()),
    };
    context.check_cancelled()?;
    file.overwrite(&content)?;
    let text = format!("Successfully replaced {} block(s) in {path}.", edits.len());
    Ok(ToolResult { details: Some(details), ..ToolResult::text(text) })
}

fn open(target: &Path, path_as_written: &str) -> Result<LockedFile, Failure> {
    reject_nul_in_path(target)?;
    let inaccessible = |error: &io::Error| {
        Failure::Message(format!("Could not edit file: {path_as_written}. Error code: {}.", describe(error).0))
    };
    LockedFile::open(target).or_else(|error| {
        check_resolvable(target)?;
        Err(if is_access_error(&error) {
            inaccessible(&error)
        } else if error.kind() == io::ErrorKind::IsADirectory {
            match accessat(CWD, target, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS) {
                Ok(()) => Failure::of_call(&error, "read"),
                Err(denial) => inaccessible(&denial.into()),
            }
        } else {
            Failure::of_path_call(&error, "open", target)
        })
    })
}
