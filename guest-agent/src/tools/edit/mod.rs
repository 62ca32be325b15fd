//! The `edit` tool, which replaces unique passages of a file.
//!
//! Matching and the diff work on a normalised copy of the file, which is decoded lossily and has LF line endings and no
//! byte order mark. Before the file is written, its original line endings, mark and invalid bytes are restored.

mod diff;
mod fuzzy;
mod matching;
mod myers;
mod restore;
mod splice;

use std::borrow::Cow;
use std::io;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, accessat};
use vmtool_protocol::tool::{EditArgs, ToolResult};

use self::matching::with_lf_endings;
use self::splice::apply_splices;
use super::context::ToolContext;
use super::error::{ToolError, errno_name, is_access_error, reject_nul_in_path};
use super::file_lock::{LockedFile, check_resolvable};
use super::truncation::{MIB, format_size};
use super::utf8::BYTE_ORDER_MARK;

/// The size of the largest file that can be edited. Several copies of it are in memory at once.
const MAX_FILE_BYTES: usize = 32 * MIB;

pub fn run(context: &ToolContext, args: &EditArgs) -> Result<ToolResult, ToolError> {
    let EditArgs { path, edits } = args;
    if edits.is_empty() {
        let message = "Edit tool input is invalid. edits must contain at least one replacement.";
        return Err(ToolError::Message(message.to_owned()));
    }
    let file = open(&context.target, path)?;
    let bytes = file.read(MAX_FILE_BYTES)?.ok_or_else(|| {
        let limit = format_size(MAX_FILE_BYTES);
        ToolError::Message(format!(
            "Could not edit file: {path}. It exceeds the {limit} limit. Use bash, such as sed -i."
        ))
    })?;
    let decoded = String::from_utf8_lossy(&bytes);
    let mark_length = if decoded.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let (mark, body) = decoded.split_at(mark_length);
    let old = with_lf_endings(body);

    let matches = matching::locate(&old, args)?;
    let splices = matches.splices()?;
    let mut new = apply_splices(&old, 0..old.len(), &splices);
    if new == old {
        return Err(matching::no_change_error(args));
    }
    let details = diff::details(context, path, &old, &new, &splices)?;

    let had_carriage_returns = matches!(old, Cow::Owned(_));
    if had_carriage_returns {
        new = restore::line_endings(body, &splices);
    }
    new.insert_str(0, mark);
    let had_invalid_bytes = matches!(decoded, Cow::Owned(_));
    let content = if had_invalid_bytes {
        restore::invalid_bytes(&new, &bytes, matches.searched(), matches.found())
    } else {
        new.into_bytes()
    };
    context.check_cancelled()?;
    file.overwrite(&content)?;
    let text = format!("Successfully replaced {} block(s) in {path}.", edits.len());
    Ok(ToolResult { details: Some(details), ..ToolResult::text(text) })
}

/// Opens and locks the file. A failure gets the message of whichever call would have failed first in Pi.
fn open(target: &Path, path_as_written: &str) -> Result<LockedFile, ToolError> {
    reject_nul_in_path(target)?;
    let error = match LockedFile::open(target) {
        Ok(file) => return Ok(file),
        Err(error) => error,
    };
    check_resolvable(target)?;
    let inaccessible = |error: &io::Error| {
        ToolError::Message(format!("Could not edit file: {path_as_written}. Error code: {}.", errno_name(error)))
    };
    if is_access_error(&error) {
        Err(inaccessible(&error))
    } else if error.kind() == io::ErrorKind::IsADirectory {
        // Pi checks its access to a folder too, and fails only when it reads it.
        match accessat(CWD, target, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS) {
            Ok(()) => Err(ToolError::syscall(&error, "read")),
            Err(access_error) => Err(inaccessible(&access_error.into())),
        }
    } else {
        Err(ToolError::syscall_on_path(&error, "open", target))
    }
}
