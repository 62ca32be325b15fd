//! Updates the guest's root after the host has changed a toolchain, a system folder or a package cache.
//!
//! The root is an overlay, which does not notice changes in its lower layer. So the lower layer's caches are invalidated,
//! and then the overlay is made to look its names up again. A name that a running process is using keeps its old file
//! until that process has ended.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Result;
use rustix::mount::{MountFlags, mount_remount};
use vmtool_protocol::guest::StalePath;

use super::shares::Refresher;

/// Applies the host's changes to the guest's root.
pub struct RootRefresher {
    lower: Refresher,
    /// Whether processes were running at the last refresh, and so may have kept old names in the overlay's cache.
    has_old_names: AtomicBool,
}

impl RootRefresher {
    /// `lower` is for the file system that holds the root's lower layer.
    pub fn new(lower: Refresher) -> Self {
        Self { lower, has_old_names: AtomicBool::new(false) }
    }

    /// Invalidates `paths`. `is_idle` says whether every command has ended.
    pub fn refresh(&self, paths: &[StalePath], is_idle: bool) -> Result<()> {
        self.lower.invalidate(paths);
        self.forget_names(is_idle)
    }

    /// Whether [`Self::catch_up`] has anything to do.
    pub fn is_behind(&self) -> bool {
        self.has_old_names.load(Ordering::Relaxed)
    }

    /// Finishes an earlier refresh, as far as the processes that held it up have ended.
    pub fn catch_up(&self, is_idle: impl FnOnce() -> bool) -> Result<()> {
        if self.is_behind() { self.forget_names(is_idle()) } else { Ok(()) }
    }

    fn forget_names(&self, is_idle: bool) -> Result<()> {
        self.has_old_names.store(!is_idle, Ordering::Relaxed);
        // A remount drops the unused names of this one file system, and changes nothing else.
        mount_remount("/", MountFlags::NOATIME, c"")
    }
}
