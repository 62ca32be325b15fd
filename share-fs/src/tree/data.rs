//! Requests that read or change a file's content. They carry no handle: the node says which file.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, FileType, OFlags, SeekFrom};
use rustix::io::Errno;

use super::descriptors::Pin;
use super::watcher::Own;
use super::{NodeId, Tree};
use crate::guard::{Modification, Oversight};
use crate::{Request, Result, journal};

impl Tree {
    pub fn read(&mut self, id: NodeId, read: impl FnOnce(BorrowedFd<'_>) -> io::Result<usize>) -> Result<usize> {
        self.stat_walk.note_read();
        read(self.reader(id)?.as_fd()).map_err(errno_of)
    }

    /// Writes the next `size` bytes of `request`, at the end if there is no `offset`.
    pub fn write(&mut self, id: NodeId, offset: Option<u64>, size: usize, request: &mut impl Request) -> Result<usize> {
        if self.oversight(id)? != Oversight::EachByte {
            return self
                .change_content(id, offset, Modification::Unseen, |file| request.write_to_file(file, offset, size));
        }
        // In its own memory, the guest could change them once they have been judged.
        let mut bytes = vec![0; size];
        request.read_exact(&mut bytes).map_err(errno_of)?;
        let how = Modification::Write { offset, bytes: &bytes };
        self.change_content(id, offset, how, |file| (&bytes[..]).write_to_file(file, offset, size))
    }

    /// `EOPNOTSUPP` makes a program fall back to plain writes, which can be judged.
    fn change_unseen(
        &mut self,
        id: NodeId,
        from: u64,
        write: impl FnOnce(BorrowedFd<'_>) -> io::Result<usize>,
    ) -> Result<usize> {
        if self.oversight(id)? == Oversight::EachByte {
            return Err(Errno::OPNOTSUPP);
        }
        self.change_content(id, Some(from), Modification::Unseen, write)
    }

    /// `from` is the first byte that changes; without one, the file only grows.
    fn change_content(
        &mut self,
        id: NodeId,
        from: Option<u64>,
        how: Modification<'_>,
        write: impl FnOnce(BorrowedFd<'_>) -> io::Result<usize>,
    ) -> Result<usize> {
        let file = self.writer(id, how)?;
        self.as_own(Own { nodes: &[id], ..Own::default() }, |tree| {
            tree.save_before_changing(id, &file, Some(from.unwrap_or(journal::THE_END)))?;
            write(file.as_fd()).map_err(errno_of)
        })
    }

    pub fn allocate(&mut self, id: NodeId, mode: u32, offset: u64, length: u64) -> Result<()> {
        let mode = FallocateFlags::from_bits(mode).ok_or(Errno::OPNOTSUPP)?;
        self.change_unseen(id, offset, |file| Ok(fs::fallocate(file, mode, offset, length).map(|()| 0)?)).map(drop)
    }

    pub fn copy(&mut self, mut from: (NodeId, u64), mut to: (NodeId, u64), length: usize) -> Result<usize> {
        let source = self.reader(from.0)?;
        self.change_unseen(to.0, to.1, |target| {
            Ok(fs::copy_file_range(source, Some(&mut from.1), target, Some(&mut to.1), length)?)
        })
    }

    pub fn seek(&mut self, id: NodeId, position: SeekFrom) -> Result<u64> {
        fs::seek(self.reader(id)?, position)
    }

    pub fn sync(&mut self, id: NodeId, data_only: bool) -> Result<()> {
        let file = if self.nodes.get(id)?.identity.is_folder() {
            let folder = self.pinned(id)?.file;
            Arc::new(self.proc_fds.reopen(folder, OFlags::RDONLY | OFlags::DIRECTORY)?)
        } else {
            self.descriptors.writer(id).map_or_else(|| self.reader(id), Ok)?
        };
        if data_only { fs::fdatasync(file) } else { fs::fsync(file) }
    }

    /// Syncs the host file systems that hold a writable share.
    pub fn sync_file_systems(&self) -> Result<()> {
        let mut synced = HashSet::new();
        for open in self.shares.iter().filter(|open| !open.share.layers.iter().any(|layer| layer.is_read_only())) {
            if synced.insert(open.stat(&open.root)?.identity.device) {
                fs::syncfs(self.proc_fds.reopen(&open.root, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
            }
        }
        Ok(())
    }

    /// Lets the host execute what the guest wrote, and tells the host's watchers that it is complete.
    pub fn close_writers(&mut self) {
        let written = self.descriptors.written_nodes();
        if !written.is_empty() {
            self.close_writers_of(&written);
        }
    }

    pub(super) fn close_writers_of(&mut self, ids: &[NodeId]) {
        self.as_own(Own { closed: ids, ..Own::default() }, |tree| {
            ids.iter().for_each(|id| tree.descriptors.close_writer(*id))
        });
    }

    pub(super) fn make_room_for_writer(&mut self) {
        if !self.descriptors.has_room_for_writer() {
            self.close_writers();
        }
    }

    fn reader(&mut self, id: NodeId) -> Result<Arc<OwnedFd>> {
        let pin = self.pinned(id)?;
        self.check_reading(id)?;
        if pin.readable {
            return Ok(pin.file);
        }
        let file = self.open_regular(id, &pin.file, OFlags::RDONLY, libc::S_IRUSR)?;
        self.descriptors.pin(id, Pin { file: file.clone(), readable: true });
        Ok(file)
    }

    pub(super) fn writer(&mut self, id: NodeId, how: Modification<'_>) -> Result<Arc<OwnedFd>> {
        if let Some(file) = self.descriptors.writer(id) {
            return Ok(file);
        }
        self.make_room_for_writer();
        let named = self.modifiable(id)?;
        let oversight = self.oversight(id)?;
        self.check_modifying(id, how)?;
        let mut file = self.open_regular(id, &named, OFlags::WRONLY, libc::S_IWUSR)?;
        if self.copy_up_if_linked_outside(id, &named)? {
            let copy = self.pinned(id)?.file;
            file = self.open_regular(id, &copy, OFlags::WRONLY, libc::S_IWUSR)?;
        }
        if oversight == Oversight::Once {
            self.descriptors.add_writer(id, file.clone());
        }
        Ok(file)
    }

    /// Opening anything else could block on a FIFO or reach a host device.
    fn open_regular(&mut self, id: NodeId, named: &OwnedFd, flags: OFlags, needed_bit: u32) -> Result<Arc<OwnedFd>> {
        let node = self.nodes.get(id)?;
        match node.identity.kind() {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR),
            _ => return Err(Errno::INVAL),
        }
        match self.proc_fds.reopen(named, flags) {
            // A program may go on using a file that it made read-only after, or while, opening it; git does.
            Err(Errno::ACCESS) if node.mode_set_by_guest => {
                let mode = self.shares[node.share].stat(named)?.mode;
                self.as_own(Own { nodes: &[id], ..Own::default() }, |tree| {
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

pub(super) fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}
