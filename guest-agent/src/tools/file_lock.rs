//! Lets one `write` or `edit` at a time change a file, whichever of its names each one uses.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};

use super::Failure;

/// A device and an inode number.
type FileId = (u64, u64);

static LOCKED: Mutex<Vec<FileId>> = Mutex::new(Vec::new());
static RELEASED: Condvar = Condvar::new();

/// An open file that no other call of this process changes until it is dropped.
#[derive(Debug)]
pub struct LockedFile {
    file: File,
    id: FileId,
    is_regular: bool,
}

impl LockedFile {
    /// Opens or creates a file for writing. Its content stays for now: another call may still be at work on it.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::lock(File::options().write(true).create(true).truncate(false), path)
    }

    /// Opens an existing file for reading and writing.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::lock(File::options().read(true).write(true), path)
    }

    fn lock(options: &mut OpenOptions, path: &Path) -> io::Result<Self> {
        let file = super::open_without_waiting(options, path)?;
        let metadata = file.metadata()?;
        let id = (metadata.dev(), metadata.ino());
        let locked = LOCKED.lock().unwrap_or_else(PoisonError::into_inner);
        RELEASED.wait_while(locked, |locked| locked.contains(&id)).unwrap_or_else(PoisonError::into_inner).push(id);
        Ok(Self { file, id, is_regular: metadata.is_file() })
    }

    /// The whole content, unless there is more than `max_bytes` of it.
    pub fn read(&self, max_bytes: usize) -> Result<Option<Vec<u8>>, Failure> {
        let size = self.file.metadata().map_err(|error| Failure::of_call(&error, "fstat"))?.len();
        let Some(size) = usize::try_from(size).ok().filter(|&size| size <= max_bytes) else { return Ok(None) };
        let mut content = Vec::with_capacity(size + 1);
        let mut reader = (&self.file).take(max_bytes as u64 + 1);
        reader.read_to_end(&mut content).map_err(|error| Failure::of_call(&error, "read"))?;
        Ok((content.len() <= max_bytes).then_some(content))
    }

    /// Replaces the content in place, so that the mode, the owner and hard links stay.
    pub fn overwrite(&self, content: &[u8]) -> Result<(), Failure> {
        let outcome = if self.is_regular {
            self.file.write_all_at(content, 0).and_then(|()| self.file.set_len(content.len() as u64))
        } else {
            (&self.file).write_all(content)
        };
        outcome.map_err(|error| Failure::of_call(&error, "write"))
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        LOCKED.lock().unwrap_or_else(PoisonError::into_inner).retain(|id| *id != self.id);
        RELEASED.notify_all();
    }
}

/// Fails as Pi's own queue does, which asks for the real path of a file and forgives only its absence.
pub fn check_resolvable(path: &Path) -> Result<(), Failure> {
    match path.metadata() {
        Err(error) if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
            Err(Failure::of_path_call(&error, "realpath", path))
        }
        _ => Ok(()),
    }
}
