//! Saves the remote versions of the paths that a download has skipped, for a remote workspace that is about to be deleted.
//!
//! They go into a tar archive, where no program takes them for a hook or a config.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tar::{EntryType, Header};
use vmtool_base::stored;
use vmtool_base::user::User;

use super::apply::FileHeader;
use super::listing::{self, FileState, RelativePath};
use super::plan::Change;
use super::wire::{self, Wire};
use super::{RemoteFolder, TransferReport};

/// Returns the folder that holds a workspace's archives.
pub fn folder(user: &User, workspace: &Path) -> PathBuf {
    user.state().join("unmerged").join(stored::file_name_for(workspace))
}

/// Returns a notice for each archive of a workspace that the user has not removed yet.
pub fn notices(user: &User, workspace: &Path) -> Vec<String> {
    let files = folder(user, workspace).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    files
        .filter(|file| file.extension().is_some_and(|extension| extension == "tar"))
        .map(|file| notice(&file))
        .collect()
}

/// Returns what the user is told about the archive `file`.
pub fn notice(file: &Path) -> String {
    format!(
        "a pod's versions of the files that could not be downloaded are in {}; unpack it in an empty folder, take what you need, and remove it",
        file.display()
    )
}

/// The paths to save. A folder stands for all that is in it.
pub struct SkippedPaths(BTreeSet<RelativePath>);

impl SkippedPaths {
    /// Returns `None` if the download has skipped nothing.
    pub fn of(report: &TransferReport) -> Option<Self> {
        // A part of a repository would be of no use.
        let paths = report.skipped.iter().map(|(path, _)| path.git_folder().unwrap_or_else(|| path.clone()));
        Some(Self(paths.collect())).filter(|paths| !paths.0.is_empty())
    }

    fn covers(&self, path: &RelativePath) -> bool {
        path.ancestors().filter_map(|folder| RelativePath::new(folder.to_owned())).any(|path| self.0.contains(&path))
    }
}

/// Acts as the local end of a download, and writes the remote versions of `paths` to `file`. Returns `false`, and writes
/// nothing, if the remote end has none of them.
pub fn save(paths: &SkippedPaths, file: &Path, (reader, writer): (impl Read, impl Write)) -> io::Result<bool> {
    let mut wire = Wire::new(reader, writer);
    wire.receive::<RemoteFolder>()?;
    wire.send_all(&paths.0)?;
    let listed: Vec<(RelativePath, FileState)> = wire.receive_all()?;
    let changes: Vec<_> = (listed.into_iter().filter(|(path, state)| state.is_transferable() && paths.covers(path)))
        .map(|(path, state)| Change { path, expected: None, wanted: Some(state) })
        .collect();
    wire.send_all(&changes)?;
    if changes.is_empty() {
        return Ok(false);
    }
    let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    stored::make_private_folder(folder)?;
    let partial = tempfile::NamedTempFile::new_in(folder)?;
    let mut archive = tar::Builder::new(BufWriter::new(partial.as_file()));
    for change in &changes {
        append(&mut archive, change, &mut wire)?;
    }
    archive.into_inner()?.flush()?;
    partial.as_file().sync_all()?;
    partial.persist(file).map_err(|failure| failure.error)?;
    Ok(true)
}

/// Adds one entry, and receives its content if it has any.
fn append(
    archive: &mut tar::Builder<impl Write>,
    Change { path, wanted, .. }: &Change,
    wire: &mut Wire<impl Read, impl Write>,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    header.set_uid(0);
    header.set_gid(0);
    header.set_mode(0o755);
    header.set_size(0);
    match wanted {
        Some(FileState::File { .. }) => {
            let FileHeader { size, mode } = wire.receive()?;
            header.set_size(size);
            header.set_mode(mode & 0o755 | 0o600);
            let mut content = wire.reader.by_ref().take(size);
            archive.append_data(&mut header, &**path, &mut content)?;
            if content.limit() > 0 { Err(wire::disconnected()) } else { Ok(()) }
        }
        Some(FileState::Link(target)) => {
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header, &**path, listing::decode(target))
        }
        _ => {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, &**path, io::empty())
        }
    }
}
