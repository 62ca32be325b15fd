//! The `write` tool, which replaces a file's content in place. It creates the file and its parents if they are missing.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use rustix::io::Errno;
use vmtool_protocol::tool::{ToolResult, WriteArgs};

use super::context::ToolContext;
use super::error::{ToolError, reject_nul_in_path};
use super::file_lock::{LockedFile, check_resolvable};

pub fn run(context: &ToolContext, args: &WriteArgs) -> Result<ToolResult, ToolError> {
    let path = &context.target;
    reject_nul_in_path(path)?;
    let file = match LockedFile::create(path) {
        Ok(file) => file,
        // The parents usually exist, so they are checked only after a failure.
        Err(_) => {
            check_resolvable(path)?;
            create_folders(path.parent().unwrap_or(path))?;
            LockedFile::create(path).map_err(|error| ToolError::syscall_on_path(&error, "open", path))?
        }
    };
    context.check_cancelled()?;
    file.overwrite(args.content.as_bytes())?;
    Ok(ToolResult::text(format!("Successfully wrote to {}", args.path)))
}

/// Creates `parent` and its missing ancestors.
///
/// Unlike `create_dir_all`, this reports the folder at which it failed, with the error that Node gives for it.
fn create_folders(parent: &Path) -> Result<(), ToolError> {
    let is_absent = |folder: &Path| folder.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let absent_count = parent.ancestors().take_while(|folder| is_absent(folder)).count();
    // The first ancestor that exists is included, to report it if it is not a folder.
    let innermost_first: Vec<_> = parent.ancestors().take(absent_count + 1).collect();
    for &folder in innermost_first.iter().rev() {
        let Err(error) = fs::create_dir(folder) else { continue };
        let error = match folder.metadata() {
            Ok(metadata) if metadata.is_dir() => continue,
            // A name that exists but cannot be followed is a broken symlink. Node's error depends on where it is.
            Err(_) if error.kind() == ErrorKind::AlreadyExists && folder != parent => Errno::NOTDIR.into(),
            Err(stat_error) if error.kind() == ErrorKind::AlreadyExists => stat_error,
            _ => error,
        };
        return Err(ToolError::syscall_on_path(&error, "mkdir", folder));
    }
    Ok(())
}
