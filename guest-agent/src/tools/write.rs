//! `write`: replaces a file's content in place, creating the file and its parents if need be.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use rustix::io::Errno;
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
        create_folders(path.parent().unwrap_or(path))?;
        LockedFile::create(path).map_err(|error| Failure::of_path_call(&error, "open", path))
    })?;
    context.check_cancelled()?;
    file.overwrite(args.content.as_bytes())?;
    Ok(ToolResult::text(format!("Successfully wrote to {}", args.path)))
}

/// Unlike `create_dir_all`, this names the folder at which it failed, with the error that Node gives for it.
fn create_folders(parent: &Path) -> Result<(), Failure> {
    let is_absent = |folder: &Path| folder.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let absent = parent.ancestors().take_while(|folder| is_absent(folder)).count();
    let outermost_last: Vec<_> = parent.ancestors().take(absent + 1).collect();
    for &folder in outermost_last.iter().rev() {
        let Err(error) = fs::create_dir(folder) else { continue };
        let error = match folder.metadata() {
            Ok(metadata) if metadata.is_dir() => continue,
            Err(_) if error.kind() == ErrorKind::AlreadyExists && folder != parent => Errno::NOTDIR.into(),
            Err(dangling) if error.kind() == ErrorKind::AlreadyExists => dangling,
            _ => error,
        };
        return Err(Failure::of_path_call(&error, "mkdir", folder));
    }
    Ok(())
}
