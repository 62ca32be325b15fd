//! Requests that change a file's content, and the descriptors through which they do.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, FileType, OFlags};
use rustix::io::Errno;

use super::nodes::Storage;
use super::watcher::OwnChange;
use super::{Content, NodeId, Tree};
use crate::files::errno_of;
use crate::guard::{Modification, WriteCheck};
use crate::scheduler::Hold;
use crate::{Request, Result, journal};

/// A change of a file's content.
pub(crate) enum ContentChange {
    /// Writes the next `size` bytes of the request at `offset`. Without an offset, it appends them.
    Write {
        offset: Option<u64>,
        size: usize,
    },
    Allocate {
        mode: FallocateFlags,
        offset: u64,
        length: u64,
    },
    /// Copies `length` bytes from the position `from` of `source` to the position `to`.
    Copy {
        source: Arc<OwnedFd>,
        from: u64,
        to: u64,
        length: usize,
    },
}

impl ContentChange {
    /// Returns the offset of the first byte that changes, and how many do.
    fn range(&self) -> (u64, u64) {
        match *self {
            Self::Write { offset, size } => (offset.unwrap_or(journal::APPEND_OFFSET), size as u64),
            Self::Allocate { offset, length, .. } => (offset, length),
            Self::Copy { to, length, .. } => (to, length as u64),
        }
    }

    /// Makes the change, and returns how many bytes it wrote.
    fn apply(&self, file: BorrowedFd<'_>, request: &mut impl Request) -> Result<usize> {
        match *self {
            Self::Write { offset, size } => request.write_to_file(file, offset, size).map_err(errno_of),
            Self::Allocate { mode, offset, length } => fs::fallocate(file, mode, offset, length).map(|()| 0),
            Self::Copy { ref source, mut from, mut to, length } => {
                fs::copy_file_range(source, Some(&mut from), file, Some(&mut to), length)
            }
        }
    }
}

/// A change that the guard has permitted and the journal has recorded, and that is made while the server is unlocked.
pub(crate) struct WriteInFlight {
    id: NodeId,
    share: usize,
    file: Arc<OwnedFd>,
    _hold: Hold,
}

impl WriteInFlight {
    pub fn apply(&self, change: &ContentChange, request: &mut impl Request) -> Result<usize> {
        change.apply(self.file.as_fd(), request)
    }
}

impl Tree {
    /// Writes the next `size` bytes of `request` at `offset`. Without an offset, it appends them.
    pub fn write(&mut self, id: NodeId, offset: Option<u64>, size: usize, request: &mut impl Request) -> Result<usize> {
        self.change_content(id, &ContentChange::Write { offset, size }, request)
    }

    /// Returns the descriptor from which COPY_FILE_RANGE reads the node, if the guard permits that.
    pub fn copy_source(&mut self, id: NodeId) -> Result<Arc<OwnedFd>> {
        match self.content(id)? {
            Content::File(file) => Ok(file),
            // This error makes the guest's kernel fall back to reading and writing.
            Content::StandIn(_) => Err(Errno::OPNOTSUPP),
        }
    }

    /// Makes `change` once the guard has agreed and the journal has saved the file.
    pub fn change_content(&mut self, id: NodeId, change: &ContentChange, request: &mut impl Request) -> Result<usize> {
        if self.write_check(id)? != WriteCheck::Content {
            return self
                .with_writer(id, change, Modification::UnknownContent, |file| change.apply(file.as_fd(), request));
        }
        // The guard cannot see the bytes of any other change. This error makes programs fall back to plain writes.
        let ContentChange::Write { offset, size } = *change else { return Err(Errno::OPNOTSUPP) };
        // The bytes are copied out of the guest's memory, where it could change them after the guard has checked them.
        let mut bytes = vec![0; size];
        io::Read::read_exact(request, &mut bytes).map_err(errno_of)?;
        let how = Modification::Write { offset, bytes: &bytes };
        self.with_writer(id, change, how, |file| change.apply(file.as_fd(), &mut &bytes[..]))
    }

    /// Does all that has to precede `change`, if that is large enough to be made outside the lock.
    ///
    /// Returns `None` otherwise, and for a file whose every write the guard must check.
    pub fn start_write(&mut self, id: NodeId, change: &ContentChange) -> Result<Option<WriteInFlight>> {
        if !self.scheduler.is_slow(change.range().1) || self.write_check(id)? != WriteCheck::Once {
            return Ok(None);
        }
        self.scheduler.admit_write()?;
        let file = self.with_writer(id, change, Modification::UnknownContent, |file| Ok(file.clone()))?;
        let node = self.nodes.get(id)?;
        self.watcher.being_written.push(id);
        Ok(Some(WriteInFlight { id, share: node.share, file, _hold: self.scheduler.start_write(node.identity) }))
    }

    /// Does all that has to follow a write in flight, whether or not it has succeeded.
    pub fn finish_write(&mut self, write: WriteInFlight) {
        let WriteInFlight { id, share, file, _hold } = write;
        // This is not left to the node, which the guest may have forgotten meanwhile.
        if let (Some(journal), Ok(now)) = (&mut self.journal, self.shares[share].stat(&file)) {
            journal.note_changed(&now);
        }
        drop(file);
        self.end_own_change(OwnChange { nodes: &[id], closed: &[id], ..OwnChange::default() });
        if let Some(index) = self.watcher.being_written.iter().position(|other| *other == id) {
            self.watcher.being_written.swap_remove(index);
        }
    }

    /// Calls `write` with a descriptor of the node, once the guard has agreed to `how` and the journal has saved what
    /// `change` destroys.
    fn with_writer<T>(
        &mut self,
        id: NodeId,
        change: &ContentChange,
        how: Modification<'_>,
        write: impl FnOnce(&Arc<OwnedFd>) -> Result<T>,
    ) -> Result<T> {
        let file = self.writer(id, how)?;
        let node = self.nodes.get(id)?;
        if let Some(overlay) = self.shares[node.share].overlay.as_ref().filter(|_| node.storage == Storage::Upper) {
            overlay.note_own_change();
        }
        self.run_own_change(OwnChange { nodes: &[id], ..OwnChange::default() }, |tree| {
            tree.save_before_change(id, &file, Some(change.range().0))?;
            write(&file)
        })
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
}
