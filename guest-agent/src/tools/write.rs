//! `write`: replaces a file's content in place, creating the file and its parents if need be.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use vmtool_protocol::tool::{ToolResult, WriteArgs};

use super::failure::reject_nul_in_path;
use super::file_lock::{LockedFile, check_resolvable};
use super::{Context, Failure};

pub fn run(context: &Context, args: &WriteArgs) -> Result<ToolResult, Failure> {
    let path = &context.target;
    reject_nul_in_path(path)?;
    // The parents usually exist, so they are looked at only after a failure.
    let file = LockedFile::create(path).or_else(|_| {
        check_resolvable(path)?;
        if let Some(parent) = path.parent() {
            create_folders(parent).map_err(|error| Failure::of_path_call(&error, "mkdir", parent))?;
        }
        LockedFile::create(path).map_err(|error| Failure::of_path_call(&error, "open", path))
    })?;
    context.check_cancelled()?;
    file.overwrite(args.content.as_bytes())?;
    Ok(ToolResult::text(format!("Successfully wrote to {}", args.path)))
}

/// `create_dir_all`, with Node's errors for a dangling link in the way.
fn create_folders(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists if folder.symlink_metadata().is_ok() => folder.metadata().err().unwrap_or(error),
        ErrorKind::AlreadyExists => io::Error::from_raw_os_error(libc::ENOTDIR),
        _ => error,
    })
}
