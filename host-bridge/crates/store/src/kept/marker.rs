//! The dirty marker: a file that exists beside a kept disk from a VM's boot until its guest has flushed the disk.
//!
//! If it exists when a VM starts, the previous VM did not flush the disk. The bridge locks the marker during the flush,
//! so that a VM that waits for the disk knows that it is about to be free.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use vmtool_trace::OrTrace;

const FILE_NAME: &str = "dirty";

/// The dirty marker of a disk that this process's VM is using.
pub struct DirtyMarker {
    path: PathBuf,
    file: File,
}

impl DirtyMarker {
    /// Creates the marker, and syncs its folder so that it survives a power failure.
    pub(super) fn create(disk_folder: &Path) -> io::Result<Self> {
        let path = disk_folder.join(FILE_NAME);
        let file = File::create(&path)?;
        File::open(disk_folder)?.sync_all()?;
        Ok(Self { path, file })
    }

    pub(super) fn exists_in(disk_folder: &Path) -> bool {
        disk_folder.join(FILE_NAME).exists()
    }

    /// Whether a VM is flushing the disk in `disk_folder` right now.
    pub(super) fn is_flushing(disk_folder: &Path) -> bool {
        let is_locked = |file: File| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        File::open(disk_folder.join(FILE_NAME)).is_ok_and(is_locked)
    }

    /// Locks the marker, to tell waiting VMs that the disk is being flushed. It gives up after about 10 ms.
    pub fn begin_flush(&self) {
        // `is_flushing` in another process may hold a shared lock, but only for an instant.
        for _ in 0..10 {
            if self.file.try_lock().is_ok() {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Unlocks the marker, and removes it if the flush has succeeded.
    pub fn end_flush(&self, has_succeeded: bool) {
        if has_succeeded {
            // If this fails, the next start merely gives a needless warning.
            fs::remove_file(&self.path).ok_or_trace("remove the disk's dirty marker");
        }
        self.file.unlock().ok_or_trace("unlock the disk's dirty marker");
    }
}
