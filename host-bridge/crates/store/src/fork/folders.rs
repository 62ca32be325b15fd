//! The operations on a fork's folder as a whole: building, locking, measuring and deleting it.
//!
//! A fork appears and disappears by one rename. Before and after, its folder has a temporary name, and is locked by the
//! process that works on it. So an unlocked folder with such a name is what a killed process has left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmtool_base::stored;
use vmtool_share_fs::overlay::Overlay;
use vmtool_trace::OrTrace;

pub const OVERLAY: &str = "overlay";
pub const GIT_OVERLAY: &str = "git-overlay";
/// No fork's name starts with this.
const TEMPORARY_PREFIX: &str = ".tmp-";

/// A folder with a temporary name. It is deleted when this is dropped, unless it has been renamed.
pub struct Temporary {
    pub path: PathBuf,
    _lock: File,
}

impl Temporary {
    /// Creates an empty one in `parent`.
    pub fn new(parent: &Path) -> io::Result<Self> {
        // This keeps a sweep away until the new folder is locked.
        let _parent_lock = stored::lock_folder(parent)?;
        let path = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(parent)?.keep();
        Ok(Self { _lock: stored::lock_folder(&path)?, path })
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        delete(&self.path).ok_or_trace("delete a fork's temporary folder");
    }
}

/// Locks a fork's folder exclusively, or returns `None` if a process or a VM uses the fork.
pub fn lock_if_unused(folder: &Path) -> io::Result<Option<File>> {
    let opened = File::open(folder)?;
    match opened.try_lock() {
        Ok(()) if [OVERLAY, GIT_OVERLAY].iter().any(|name| Overlay::is_in_use(&folder.join(name))) => Ok(None),
        Ok(()) => Ok(Some(opened)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Gives a locked fork's folder a temporary name, and returns its new path. It needs no free space for a new folder.
pub fn retire(folder: &Path) -> io::Result<PathBuf> {
    let retired = folder.with_file_name(format!("{TEMPORARY_PREFIX}{}", folder.metadata()?.ino()));
    fs::rename(folder, &retired)?;
    Ok(retired)
}

/// Deletes a folder that has a temporary name.
pub fn delete(folder: &Path) -> io::Result<()> {
    for overlay in [OVERLAY, GIT_OVERLAY].map(|name| folder.join(name)) {
        if overlay.exists() {
            Overlay::remove(&overlay)?;
        }
    }
    stored::remove_folder(folder)
}

/// Deletes what killed processes have left in `parent`, and returns the bytes that this has freed.
pub fn sweep(parent: &Path) -> u64 {
    let Ok(entries) = fs::read_dir(parent) else { return 0 };
    let parent_lock = stored::lock_folder(parent).ok_or_trace("lock the folder of forks");
    let abandoned: Vec<_> = entries
        .flatten()
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()))
        .filter_map(|entry| Some((entry.path(), lock_if_unused(&entry.path()).ok()??)))
        .collect();
    drop(parent_lock);
    let free = |(folder, _lock): (PathBuf, File)| {
        let bytes = disk_usage(&folder);
        delete(&folder).ok_or_trace("delete an abandoned folder of a fork").map(|()| bytes)
    };
    abandoned.into_iter().filter_map(free).sum()
}

/// Returns the space that the readable part of `folder` takes. A file with several links counts in equal shares.
pub fn disk_usage(folder: &Path) -> u64 {
    const BLOCK_SIZE: u64 = 512;
    let mut bytes = 0u64;
    let mut pending = vec![folder.to_owned()];
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(stat) = entry.metadata() else { continue };
            let shares = if stat.is_dir() { 1 } else { stat.nlink().max(1) };
            bytes = bytes.saturating_add(stat.blocks().saturating_mul(BLOCK_SIZE) / shares);
            if stat.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    bytes
}

/// Copies a tree of folders and regular files that vmtool itself has written.
pub fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    stored::make_private_folder(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &copy)?;
        } else {
            fs::copy(entry.path(), copy)?;
        }
    }
    Ok(())
}
