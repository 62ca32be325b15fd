//! Requests that read or change a file's content.
//! The guest opens no file handles, so the node says which file is meant.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, FileType, OFlags, SeekFrom};
use rustix::io::Errno;

use super::descriptors::PinnedFd;
use super::nodes::Storage;
use super::watcher::OwnChange;
use super::{NodeId, Tree};
use crate::files::errno_of;
use crate::guard::{Modification, StandIn, WriteCheck};
use crate::{Reply, Request, Result, journal};

/// What a sync must write to the disk.
#[derive(Clone, Copy)]
pub(crate) enum SyncScope {
    /// The content, as with `fdatasync`.
    Data,
    /// The content and all attributes, as with `fsync`.
    All,
}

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
            Self::File(file) => reply.read_from_file(at, file.as_fd(), offset, size),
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

    /// Writes the next `size` bytes of `request` at `offset`. Without an offset, it appends them.
    pub fn write(&mut self, id: NodeId, offset: Option<u64>, size: usize, request: &mut impl Request) -> Result<usize> {
        if self.write_check(id)? != WriteCheck::Content {
            return self.change_content(id, offset, Modification::UnknownContent, |file| {
                request.write_to_file(file, offset, size)
            });
        }
        // The bytes are copied out of the guest's memory, where it could change them after the guard has checked them.
        let mut bytes = vec![0; size];
        request.read_exact(&mut bytes).map_err(errno_of)?;
        let how = Modification::Write { offset, bytes: &bytes };
        self.change_content(id, offset, how, |file| (&bytes[..]).write_to_file(file, offset, size))
    }

    /// Makes a change whose resulting bytes the guard cannot see, such as `fallocate`.
    ///
    /// If the guard checks this file's content, it fails with `EOPNOTSUPP`, which makes programs fall
    /// back to plain writes.
    fn change_without_data(
        &mut self,
        id: NodeId,
        from: u64,
        write: impl FnOnce(BorrowedFd<'_>) -> io::Result<usize>,
    ) -> Result<usize> {
        if self.write_check(id)? == WriteCheck::Content {
            return Err(Errno::OPNOTSUPP);
        }
        self.change_content(id, Some(from), Modification::UnknownContent, write)
    }

    /// Calls `write` once the guard has agreed and the journal has saved the file.
    ///
    /// `from` is the offset of the first byte that changes, or `None` for an append.
    fn change_content(
        &mut self,
        id: NodeId,
        from: Option<u64>,
        how: Modification<'_>,
        write: impl FnOnce(BorrowedFd<'_>) -> io::Result<usize>,
    ) -> Result<usize> {
        let file = self.writer(id, how)?;
        let node = self.nodes.get(id)?;
        if let Some(overlay) = self.shares[node.share].overlay.as_ref().filter(|_| node.storage == Storage::Upper) {
            overlay.note_own_change();
        }
        self.run_own_change(OwnChange { nodes: &[id], ..OwnChange::default() }, |tree| {
            tree.save_before_change(id, &file, Some(from.unwrap_or(journal::APPEND_OFFSET)))?;
            write(file.as_fd()).map_err(errno_of)
        })
    }

    /// Handles FALLOCATE.
    pub fn allocate(&mut self, id: NodeId, mode: u32, offset: u64, length: u64) -> Result<()> {
        let mode = FallocateFlags::from_bits(mode).ok_or(Errno::OPNOTSUPP)?;
        self.change_without_data(id, offset, |file| {
            fs::fallocate(file, mode, offset, length)?;
            Ok(0)
        })?;
        Ok(())
    }

    /// Handles COPY_FILE_RANGE. `from` and `to` are each a node and an offset.
    pub fn copy(&mut self, mut from: (NodeId, u64), mut to: (NodeId, u64), length: usize) -> Result<usize> {
        // This error makes the guest's kernel fall back to reading and writing.
        let Content::File(source) = self.content(from.0)? else { return Err(Errno::OPNOTSUPP) };
        self.change_without_data(to.0, to.1, |target| {
            Ok(fs::copy_file_range(source, Some(&mut from.1), target, Some(&mut to.1), length)?)
        })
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

    pub fn sync(&mut self, id: NodeId, scope: SyncScope) -> Result<()> {
        let node = self.nodes.get(id)?;
        let file = if node.identity.is_folder() {
            let mut upper = None;
            if let Some(overlay) = self.shares[node.share].used_overlay() {
                overlay.sync_log()?;
                upper = self.locate(id).ok().and_then(|found| Some(found.entry?.upper?.file));
            }
            let folder = upper.map_or_else(|| self.pinned(id).map(|pin| pin.file), Ok)?;
            Arc::new(self.proc_fds.reopen(folder, OFlags::RDONLY | OFlags::DIRECTORY)?)
        } else if let Some(writer) = self.descriptors.writer(id) {
            writer
        } else {
            let Content::File(file) = self.content(id)? else { return Ok(()) };
            file
        };
        match scope {
            SyncScope::Data => fs::fdatasync(file),
            SyncScope::All => fs::fsync(file),
        }
    }

    /// Syncs the host file systems that hold a writable share.
    pub fn sync_file_systems(&self) -> Result<()> {
        let mut synced = HashSet::new();
        for open in self.shares.iter().filter(|open| !open.share.layers.iter().any(|layer| layer.is_read_only())) {
            let upper = open.used_overlay().map(|overlay| overlay.upper_root().as_fd());
            for root in open.fork().is_none().then(|| open.root.as_fd()).into_iter().chain(upper) {
                if synced.insert(open.stat(root)?.identity.device) {
                    fs::syncfs(self.proc_fds.reopen(root, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
                }
            }
        }
        Ok(())
    }

    /// Closes all files that are open for writing.
    /// The host can then execute them, and its watchers see them as complete.
    pub fn close_writers(&mut self) {
        let written = self.descriptors.written_nodes();
        if !written.is_empty() {
            self.close_writers_of(&written);
        }
    }

    pub(super) fn close_writers_of(&mut self, ids: &[NodeId]) {
        self.run_own_change(OwnChange { closed: ids, ..OwnChange::default() }, |tree| {
            for id in ids {
                tree.descriptors.close_writer(*id);
            }
        });
    }

    pub(super) fn make_room_for_writer(&mut self) {
        if !self.descriptors.has_room_for_writer() {
            self.close_writers();
        }
    }

    /// Returns what the guest reads from the node, if the guard permits it.
    fn content(&mut self, id: NodeId) -> Result<Content> {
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

    /// Returns a descriptor for writing to the node's file, if the layers and the guard permit the change `how`.
    ///
    /// The descriptor is cached, and further writes go unchecked, only if the guard needs no more than one check.
    pub(super) fn writer(&mut self, id: NodeId, how: Modification<'_>) -> Result<Arc<OwnedFd>> {
        if let Some(file) = self.descriptors.writer(id) {
            return Ok(file);
        }
        self.make_room_for_writer();
        if self.nodes.get(id)?.identity.kind() == FileType::RegularFile
            && let Some(upper) = self.open_in_overlay(id)?
        {
            let file = self.open_regular(id, &upper, OFlags::WRONLY, libc::S_IWUSR)?;
            self.descriptors.add_writer(id, file.clone());
            return Ok(file);
        }
        let named = self.open_for_change(id)?;
        let write_check = self.write_check(id)?;
        self.check_modification(id, how)?;
        let mut file = self.open_regular(id, &named, OFlags::WRONLY, libc::S_IWUSR)?;
        if self.copy_up_if_linked_outside(id, &named)? {
            let copy = self.pinned(id)?.file;
            file = self.open_regular(id, &copy, OFlags::WRONLY, libc::S_IWUSR)?;
        }
        if write_check == WriteCheck::Once {
            self.descriptors.add_writer(id, file.clone());
        }
        Ok(file)
    }

    /// Reopens `named` with `flags` if it is a regular file.
    /// Opening anything else could block on a FIFO or reach a host device.
    ///
    /// `needed_bit` is the owner's permission bit that `flags` requires.
    fn open_regular(&mut self, id: NodeId, named: &OwnedFd, flags: OFlags, needed_bit: u32) -> Result<Arc<OwnedFd>> {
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
