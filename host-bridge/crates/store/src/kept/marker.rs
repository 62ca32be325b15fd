//! The file that lies beside a kept disk from a VM's boot until its guest has flushed the disk.
//!
//! One that is found at a start means that the last VM did not. Its VM locks it during the flush, so that the next VM
//! knows that the disk is about to be free.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

const NAME: &str = "dirty";

pub struct DirtyMarker {
    path: PathBuf,
    file: File,
}

impl DirtyMarker {
    /// The marker survives a power cut from here on.
    pub(super) fn create(disk_folder: &Path) -> io::Result<Self> {
        let path = disk_folder.join(NAME);
        let file = File::create(&path)?;
        File::open(disk_folder)?.sync_all()?;
        Ok(Self { path, file })
    }

    pub(super) fn exists_in(disk_folder: &Path) -> bool {
        disk_folder.join(NAME).exists()
    }

    pub(super) fn is_flushing(disk_folder: &Path) -> bool {
        let is_locked = |file: File| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        File::open(disk_folder.join(NAME)).is_ok_and(is_locked)
    }

    pub fn announce_flush(&self) {
        // A shared lock is held only for an instant, by a VM that waits for the disk.
        for _ in 0..10 {
            if self.file.try_lock().is_ok() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    pub fn end_flush(&self, has_succeeded: bool) {
        if has_succeeded {
            // If this fails, the next start only warns without need.
            fs::remove_file(&self.path).ok();
        }
        self.file.unlock().ok();
    }
}
