//! Serialises the `write` and `edit` calls on one file, even if they reach it through different links.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};

use super::error::ToolError;
use super::open::open_nonblocking;
use crate::mutex::lock;

/// A device and an inode number.
type FileId = (u64, u64);

/// The files that are locked.
static LOCKED: Mutex<Vec<FileId>> = Mutex::new(Vec::new());
/// Notified whenever a file is unlocked.
static RELEASED: Condvar = Condvar::new();

/// An open file that no other `write` or `edit` can change until this is dropped. Commands ignore the lock.
#[derive(Debug)]
pub struct LockedFile {
    file: File,
    id: FileId,
    is_regular: bool,
}

impl LockedFile {
    /// Opens or creates a file for writing. It is not truncated, because another call may still hold its lock.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::open_and_lock(File::options().write(true).create(true).truncate(false), path)
    }

    /// Opens an existing file for reading and writing.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_and_lock(File::options().read(true).write(true), path)
    }

    fn open_and_lock(options: &mut OpenOptions, path: &Path) -> io::Result<Self> {
        let file = open_nonblocking(options, path)?;
        let metadata = file.metadata()?;
        let id = (metadata.dev(), metadata.ino());
        let mut locked =
            RELEASED.wait_while(lock(&LOCKED), |locked| locked.contains(&id)).unwrap_or_else(PoisonError::into_inner);
        locked.push(id);
        Ok(Self { file, id, is_regular: metadata.is_file() })
    }

    /// Returns the whole content, or `None` if it is longer than `max_bytes`.
    pub fn read(&self, max_bytes: usize) -> Result<Option<Vec<u8>>, ToolError> {
        let size = self.file.metadata().map_err(|error| ToolError::syscall(&error, "fstat"))?.len();
        let Some(size) = usize::try_from(size).ok().filter(|&size| size <= max_bytes) else { return Ok(None) };
        let mut content = Vec::with_capacity(size + 1);
        // The file may have grown since, or may not report its size.
        let mut reader = (&self.file).take(max_bytes as u64 + 1);
        reader.read_to_end(&mut content).map_err(|error| ToolError::syscall(&error, "read"))?;
        Ok((content.len() <= max_bytes).then_some(content))
    }

    /// Replaces the content in place, so that the mode, the owner and hard links are preserved.
    pub fn overwrite(&self, content: &[u8]) -> Result<(), ToolError> {
        let outcome = if self.is_regular {
            self.file.write_all_at(content, 0).and_then(|()| self.file.set_len(content.len() as u64))
        } else {
            (&self.file).write_all(content)
        };
        outcome.map_err(|error| ToolError::syscall(&error, "write"))
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        lock(&LOCKED).retain(|id| *id != self.id);
        RELEASED.notify_all();
    }
}

/// Fails if `realpath` would, unless the file is merely missing. Pi does the same when it queues a change to a file.
pub fn check_resolvable(path: &Path) -> Result<(), ToolError> {
    match path.metadata() {
        Err(error) if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
            Err(ToolError::syscall_on_path(&error, "realpath", path))
        }
        _ => Ok(()),
    }
}
