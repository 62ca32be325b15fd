//! Requests that write cached data to the host's disk. The waiting is done while the server is unlocked.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, OFlags};

use super::watcher::OwnChange;
use super::{Content, NodeId, Tree};
use crate::Result;

/// What a sync must write to the disk.
#[derive(Clone, Copy)]
pub(crate) enum SyncScope {
    /// The content, as with `fdatasync`.
    Data,
    /// The content and all attributes, as with `fsync`.
    All,
    /// Everything on the file's file system, as with `syncfs`.
    FileSystem,
}

/// The syncs that one request takes.
#[derive(Default)]
pub(crate) struct Flush {
    files: Vec<(Arc<OwnedFd>, SyncScope)>,
    /// The node whose descriptor for writing is among the files.
    written: Option<NodeId>,
}

impl Flush {
    pub fn run(&self) -> Result<()> {
        self.files.iter().try_for_each(|(file, scope)| match scope {
            SyncScope::Data => fs::fdatasync(file),
            SyncScope::All => fs::fsync(file),
            SyncScope::FileSystem => fs::syncfs(file),
        })
    }
}

impl Tree {
    /// Returns what it takes to sync a node.
    pub fn start_sync(&mut self, id: NodeId, scope: SyncScope) -> Result<Flush> {
        self.scheduler.leave_device_thread()?;
        let node = self.nodes.get(id)?;
        let mut flush = Flush::default();
        let file = if node.identity.is_folder() {
            let mut upper = None;
            if let Some(overlay) = self.shares[node.share].used_overlay() {
                flush.files.extend(overlay.log_file()?.map(|log| (Arc::new(log.into()), SyncScope::Data)));
                upper = self.locate(id).ok().and_then(|found| Some(found.entry?.upper?.file));
            }
            let folder = upper.map_or_else(|| self.pinned(id).map(|pin| pin.file), Ok)?;
            Arc::new(self.proc_fds.reopen(folder, OFlags::RDONLY | OFlags::DIRECTORY)?)
        } else if let Some(writer) = self.descriptors.writer(id) {
            flush.written = Some(id);
            writer
        } else {
            let Content::File(file) = self.content(id)? else { return Ok(flush) };
            file
        };
        flush.files.push((file, scope));
        Ok(flush)
    }

    /// Returns what it takes to sync the host file systems that hold a writable share.
    pub fn start_sync_of_file_systems(&self) -> Result<Flush> {
        self.scheduler.leave_device_thread()?;
        let mut flush = Flush::default();
        let mut devices = HashSet::new();
        for open in self.shares.iter().filter(|open| !open.share.layers.iter().any(|layer| layer.is_read_only())) {
            let upper = open.used_overlay().map(|overlay| overlay.upper_root().as_fd());
            for root in open.fork().is_none().then(|| open.root.as_fd()).into_iter().chain(upper) {
                if devices.insert(open.stat(root)?.identity.device) {
                    let folder = self.proc_fds.reopen(root, OFlags::RDONLY | OFlags::DIRECTORY)?;
                    flush.files.push((folder.into(), SyncScope::FileSystem));
                }
            }
        }
        Ok(flush)
    }

    /// Closes the descriptors of `flush`. One may be the last that is open for writing, which raises an event.
    pub fn finish_sync(&mut self, flush: Flush) {
        if let Some(id) = flush.written {
            self.run_own_change(OwnChange { closed: &[id], ..OwnChange::default() }, |_| drop(flush));
        }
    }
}
