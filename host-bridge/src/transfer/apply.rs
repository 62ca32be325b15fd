//! Carries out the planned changes. One end sends the content of each file, in order, and the other puts it in place.

use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use vmtool_base::text;
use vmtool_store::host_call::PARTIAL_FILE;

use super::endpoint::Endpoint;
use super::listing::{self, FileState, RelativePath};
use super::plan::{Change, ChangeOutcome};
use super::wire::{self, Wire};

/// The message that comes before a file's bytes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct FileHeader {
    pub size: u64,
    pub mode: u32,
}

fn has_content(change: &Change) -> bool {
    matches!(change.wanted, Some(FileState::File { .. }))
}

/// Sends the content of each file in `changes`. One that has changed or gone since it was listed is still sent, padded or
/// empty, and the receiver refuses it because its digest differs.
pub fn send_contents(
    endpoint: &mut Endpoint<'_>,
    changes: &[Change],
    wire: &mut Wire<impl Read, impl Write>,
) -> io::Result<()> {
    for change in changes.iter().filter(|change| has_content(change)) {
        match endpoint.folder.open_file(&change.path).and_then(|file| Ok((file.metadata()?, file))) {
            Ok((stat, file)) => {
                wire.queue(&FileHeader { size: stat.len(), mode: stat.mode() })?;
                io::copy(&mut file.chain(io::repeat(0)).take(stat.len()), &mut wire.writer)?;
            }
            Err(_) => wire.queue(&FileHeader::default())?,
        }
    }
    wire.writer.flush()
}

/// Receives the contents and makes the changes. It adds an outcome for each change, up to the point at which it fails.
pub fn receive(
    endpoint: &mut Endpoint<'_>,
    changes: &[Change],
    wire: &mut Wire<impl Read, impl Write>,
    outcomes: &mut Vec<ChangeOutcome>,
) -> io::Result<()> {
    // Once a git object is missing, nothing else in a git directory is changed, since it could refer to that object.
    let mut lacks_git_objects = false;
    for change in changes {
        let header: FileHeader = if has_content(change) { wire.receive()? } else { FileHeader::default() };
        let disk = rustix::fs::statvfs(endpoint.settings.workspace())?;
        if header.size > disk.f_bavail.saturating_mul(disk.f_frsize) {
            let path = text::excerpt(&change.path.to_string_lossy());
            return Err(io::Error::other(format!(
                "there is no room for {path}; free some disk space, or ignore that file"
            )));
        }
        let mut content = wire.reader.by_ref().take(header.size);
        let outcome = if lacks_git_objects && change.path.git_folder().is_some() {
            ChangeOutcome::Refused("git's objects did not all arrive".to_owned())
        } else {
            apply(endpoint, change, header.mode, &mut content)
                .unwrap_or_else(|error| ChangeOutcome::Refused(endpoint.explain(&error)))
        };
        // There usually is none: it is left only if the change was not made.
        endpoint.folder.remove(PARTIAL_FILE.as_ref()).ok();
        io::copy(&mut content, &mut io::sink())?;
        if content.limit() > 0 {
            return Err(wire::disconnected());
        }
        lacks_git_objects |= outcome != ChangeOutcome::Done && change.path.is_git_object();
        outcomes.push(outcome);
    }
    Ok(())
}

/// Makes one change. A file or a symlink is first made under a temporary name, so that it appears whole or not at all.
fn apply(endpoint: &mut Endpoint<'_>, change: &Change, mode: u32, content: impl Read) -> io::Result<ChangeOutcome> {
    let Change { path, expected, wanted } = change;
    let partial = Path::new(PARTIAL_FILE);
    match wanted {
        Some(FileState::File { executable, .. }) => {
            endpoint.folder.make_file(partial, with_executable(mode | 0o400, *executable), content)?;
            if endpoint.state_of(partial, path)? != *wanted {
                return Ok(ChangeOutcome::Refused("it changed while it was being sent; try again".to_owned()));
            }
            // A file that is replaced keeps its permissions, except for a change of whether it is executable.
            if let (Some(FileState::File { executable: was_executable, .. }), Some(old_mode)) =
                (expected, endpoint.folder.mode(path)?)
            {
                let mode = if was_executable == executable { old_mode } else { with_executable(old_mode, *executable) };
                endpoint.folder.set_permissions(partial, mode)?;
            }
        }
        Some(FileState::Link(target)) => endpoint.folder.make_link(partial, &listing::decode(target))?,
        _ => {}
    }
    // This check comes as late as it can, because the user may be editing the file.
    let present = endpoint.state_of(path, path)?;
    if present != *expected {
        return Ok(if present == *wanted { ChangeOutcome::Done } else { ChangeOutcome::Conflict });
    }
    let is_folder = |state: &Option<FileState>| *state == Some(FileState::Folder);
    if present.is_some() && (wanted.is_none() || is_folder(wanted) || is_folder(&present)) {
        match endpoint.folder.remove(path) {
            // The folder stays, because the receiver has files of its own in it.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                return Ok(if wanted.is_none() { ChangeOutcome::Done } else { ChangeOutcome::Conflict });
            }
            removed => removed?,
        }
    }
    match put_in_place(endpoint, path, wanted.as_ref()) {
        Ok(()) => Ok(ChangeOutcome::Done),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(ChangeOutcome::Conflict),
        Err(error) => Err(error),
    }
}

/// Creates the wanted folder at `path`, or moves the partial file there.
fn put_in_place(endpoint: &mut Endpoint<'_>, path: &RelativePath, wanted: Option<&FileState>) -> io::Result<()> {
    match wanted {
        None => Ok(()),
        Some(FileState::Folder) => endpoint.folder.make_folders(path),
        Some(_) => {
            endpoint.folder.make_folders(path.parent().unwrap_or(path))?;
            endpoint.folder.rename(PARTIAL_FILE.as_ref(), path)
        }
    }
}

/// Returns `mode` with execute permission for the owner and for all who can read, or else for nobody.
fn with_executable(mode: u32, is_executable: bool) -> u32 {
    if is_executable { mode | 0o100 | (mode & 0o044) >> 2 } else { mode & !0o111 }
}
