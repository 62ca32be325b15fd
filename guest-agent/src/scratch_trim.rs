//! Gives the host back the space of files that have been deleted from the scratch disk.
//!
//! That disk has no journal, so with the `discard` mount option every deletion would wait for the host. Instead, its free
//! blocks are discarded in the background, once enough of them have gathered.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use vmtool_trace::OrTrace;

use crate::sys;

/// How far the disk's use must fall below its peak before it is trimmed.
const MIN_FREED_BYTES: u64 = 32 << 20;

/// Watches the scratch disk's use.
pub struct ScratchTrimmer {
    /// The disk's root folder.
    root: Arc<File>,
    /// The most bytes that have been seen in use since the last trim began.
    peak_bytes: u64,
    last_trim: Option<JoinHandle<()>>,
}

impl ScratchTrimmer {
    pub fn new(root: Arc<File>) -> Self {
        Self { root, peak_bytes: 0, last_trim: None }
    }

    /// Starts a trim if enough has been deleted. Call this periodically, from a thread that is root.
    pub fn trim_if_due(&mut self) {
        let Some(usage) = rustix::fs::fstatvfs(&self.root).ok_or_trace("measure the scratch disk") else { return };
        let used_bytes = usage.f_blocks.saturating_sub(usage.f_bfree) * usage.f_frsize;
        self.peak_bytes = self.peak_bytes.max(used_bytes);
        if self.peak_bytes - used_bytes >= MIN_FREED_BYTES
            && self.last_trim.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.peak_bytes = used_bytes;
            let root = self.root.clone();
            let trim = move || {
                sys::trim(root.as_fd(), 0, u64::MAX).ok_or_trace("trim the scratch disk");
            };
            self.last_trim = thread::Builder::new().spawn(trim).ok_or_trace("start trimming the scratch disk");
        }
    }
}
