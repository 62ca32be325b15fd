//! The slow parts of saving a file's content, which run while the server is unlocked.
//!
//! The file may change meanwhile. So a result is used only if the file still has the stamp that it had at the start, and
//! if the guest has not changed it since.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, AtFlags};
use vmtool_trace::OrTrace;

use crate::Result;
use crate::files::{self, errno_of};
use crate::host::{Identity, Stamp};
use crate::journal::writer::create_in;
use crate::task::{Job, TasksByFile};

/// The tasks of the requests that are waiting for the journal.
#[derive(Default)]
pub(super) struct ContentTasks {
    pub checksums: TasksByFile<Checksum>,
    pub copies: TasksByFile<SaveCopy>,
    pub link_replacements: TasksByFile<ReplaceLink>,
}

impl ContentTasks {
    /// Gives up what was read of a file, because it has changed.
    pub fn forget_file(&mut self, file: Identity) {
        self.checksums.remove(file);
        self.copies.remove(file);
    }

    /// Gives up the copies in the folder of a step that has ended.
    pub fn forget_step(&mut self) {
        self.copies = TasksByFile::default();
    }
}

/// Computes the checksum of a file that is about to be hard-linked into the journal.
pub(super) struct Checksum {
    pub source: Arc<File>,
    pub stamp: Stamp,
}

impl Job for Checksum {
    type Output = Result<u32>;

    fn run(&self) -> Result<u32> {
        files::checksum(&self.source, self.stamp.size).map_err(errno_of)
    }
}

/// Copies a file into a step's folder, and returns the copy's checksum. The copy is removed again unless it is kept.
pub(super) struct SaveCopy {
    pub source: Arc<File>,
    pub stamp: Stamp,
    /// The space that the copy is counted as.
    pub space: u64,
    pub folder: Arc<OwnedFd>,
    /// The number that is the copy's name.
    pub number: u64,
    pub copy: File,
    pub is_synced: bool,
    pub is_kept: AtomicBool,
}

impl Job for SaveCopy {
    type Output = Result<u32>;

    fn run(&self) -> Result<u32> {
        files::copy(&self.source, &self.copy, self.stamp.size, || ()).map_err(errno_of)?;
        if self.is_synced {
            fs::fsync(&self.copy)?;
        }
        files::checksum(&self.copy, self.stamp.size).map_err(errno_of)
    }
}

impl Drop for SaveCopy {
    fn drop(&mut self) {
        if !self.is_kept.load(Ordering::Relaxed) {
            fs::unlinkat(&self.folder, self.number.to_string(), AtFlags::empty()).ok_or_trace("remove an unused copy");
        }
    }
}

/// Replaces the journal's hard link to a deleted file with a copy. Every change of that file waits for it.
pub(super) struct ReplaceLink {
    pub source: File,
    pub size: u64,
    /// The step's folder, open for reading.
    pub folder: File,
    /// The number that is the link's name.
    pub number: u64,
}

impl Job for ReplaceLink {
    type Output = Result<()>;

    fn run(&self) -> Result<()> {
        let temporary = format!("copy-{}", self.number);
        // This exists only if an earlier attempt failed.
        fs::unlinkat(&self.folder, &temporary, AtFlags::empty()).ok();
        let copy = create_in(&self.folder, &temporary).map_err(errno_of)?;
        files::copy(&self.source, &copy, self.size, || ()).map_err(errno_of)?;
        fs::fsync(copy)?;
        fs::renameat(&self.folder, temporary, &self.folder, self.number.to_string())?;
        fs::fsync(&self.folder)
    }
}
