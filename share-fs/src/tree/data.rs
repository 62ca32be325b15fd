//! Requests that read a file's content. The guest opens no file handles, so the node says which file is meant.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};

use super::descriptors::PinnedFd;
use super::nodes::Storage;
use super::watcher::OwnChange;
use super::{NodeId, Tree};
use crate::files::errno_of;
use crate::guard::StandIn;
use crate::{Reply, Result, host};

/// Every page size is a multiple of this.
const MIN_PAGE_SIZE: u64 = 4096;

/// What the guest reads from a node.
pub(crate) enum Content {
    /// A readable descriptor of its file.
    File(Arc<OwnedFd>),
    StandIn(Arc<StandIn>),
}

impl Content {
    /// Copies up to `size` bytes, starting at `offset`, to position `at` of `reply`. Returns how many there were.
    pub fn read_into(&self, reply: &mut impl Reply, at: usize, offset: u64, size: usize) -> Result<usize> {
        match self {
            Self::File(file) => reply.read_from_file(at, file.as_fd(), offset, size, ReadWriteFlags::empty()),
            Self::StandIn(stand_in) => {
                let rest =
                    usize::try_from(offset).ok().and_then(|offset| stand_in.content.get(offset..)).unwrap_or_default();
                let part = &rest[..size.min(rest.len())];
                reply.write_at(at, part).map(|()| part.len())
            }
        }
        .map_err(errno_of)
    }
}

impl Tree {
    /// Returns the node's content for a READ, if the guard permits it.
    pub fn read(&mut self, id: NodeId) -> Result<Content> {
        self.stat_walk.note_read();
        self.note_index_read(id);
        self.content(id)
    }

    /// Like [`Content::read_into`], for the `content` of the node `id`. Returns `None` if that would be slow.
    pub fn read_quickly(
        &self,
        (id, content): (NodeId, &Content),
        (reply, at): (&mut impl Reply, usize),
        offset: u64,
        size: usize,
    ) -> Result<Option<usize>> {
        let Content::File(file) = content else { return content.read_into(reply, at, offset, size).map(Some) };
        match reply.read_from_file(at, file.as_fd(), offset, size, ReadWriteFlags::NOWAIT).map_err(errno_of) {
            Ok(count) => {
                // The guest takes a short read for the end of the file, but this one also stops at a page that is not cached.
                let end = offset + count as u64;
                let is_whole = count == size
                    || (count > 0 && !end.is_multiple_of(MIN_PAGE_SIZE))
                    || host::stat(file)?.stamp.size <= end;
                Ok(is_whole.then_some(count))
            }
            Err(Errno::AGAIN) => Ok(None),
            // Some file systems, such as tmpfs and overlayfs, cannot tell whether a read would wait.
            Err(Errno::OPNOTSUPP) => {
                let is_slow =
                    self.scheduler.is_slow(size as u64) || self.watcher.is_remote(self.nodes.get(id)?.identity.device);
                if is_slow { Ok(None) } else { content.read_into(reply, at, offset, size).map(Some) }
            }
            Err(errno) => Err(errno),
        }
    }

    pub fn seek(&mut self, id: NodeId, position: SeekFrom) -> Result<u64> {
        match (self.content(id)?, position) {
            (Content::File(file), _) => fs::seek(file, position),
            // A stand-in has no holes.
            (Content::StandIn(stand_in), SeekFrom::Data(at)) if at < stand_in.content.len() as u64 => Ok(at),
            (Content::StandIn(stand_in), SeekFrom::Hole(at)) if at < stand_in.content.len() as u64 => {
                Ok(stand_in.content.len() as u64)
            }
            (Content::StandIn(_), _) => Err(Errno::NXIO),
        }
    }

    /// Returns what the guest reads from the node, if the guard permits it.
    pub(super) fn content(&mut self, id: NodeId) -> Result<Content> {
        let pin = self.pinned(id)?;
        self.check_still_shown(id, &pin.file)?;
        if let Some(stand_in) = self.check_read(id)? {
            return Ok(Content::StandIn(stand_in));
        }
        if pin.readable {
            return Ok(Content::File(pin.file));
        }
        let file = self.open_regular(id, &pin.file, OFlags::RDONLY, libc::S_IRUSR)?;
        self.descriptors.pin(id, PinnedFd { file: file.clone(), readable: true });
        Ok(Content::File(file))
    }

    /// Checks that the layers still show a file whose content has changed. The host may have made it private first.
    fn check_still_shown(&mut self, id: NodeId, file: &OwnedFd) -> Result<()> {
        let node = self.nodes.get(id)?;
        let share = &self.shares[node.share];
        if !share.share.layers.iter().any(|layer| layer.hides_files()) {
            return Ok(());
        }
        let now = share.stat(file)?;
        if node.stamp.content_differs(&now.stamp) && now.links > 0 && !node.unlinked_by_guest {
            self.locate(id)?;
        }
        Ok(())
    }

    /// Reopens `named` with `flags` if it is a regular file.
    /// Opening anything else could block on a FIFO or reach a host device.
    ///
    /// `needed_bit` is the owner's permission bit that `flags` requires.
    pub(super) fn open_regular(
        &mut self,
        id: NodeId,
        named: &OwnedFd,
        flags: OFlags,
        needed_bit: u32,
    ) -> Result<Arc<OwnedFd>> {
        let node = self.nodes.get(id)?;
        match node.identity.kind() {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR),
            _ => return Err(Errno::INVAL),
        }
        match self.proc_fds.reopen(named, flags) {
            // A program may keep using a file that it made read-only while or after opening it, as git does. The server
            // sees no opens, so it lifts the mode for a moment.
            Err(Errno::ACCESS)
                if node.mode_set_by_guest
                    && (node.storage == Storage::Upper || self.shares[node.share].fork().is_none()) =>
            {
                let mode = self.shares[node.share].stat(named)?.mode;
                self.run_own_change(OwnChange { nodes: &[id], ..OwnChange::default() }, |tree| {
                    tree.proc_fds.chmod(named, mode | needed_bit)?;
                    let file = tree.proc_fds.reopen(named, flags);
                    tree.proc_fds.chmod(named, mode).and(file)
                })
            }
            other => other,
        }
        .map(Arc::new)
    }
}
