//! Checks the guest's requests with the guard, which knows host paths but not nodes.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::nodes::Storage;
use super::{LocatedNode, NodeId, Tree};
use crate::guard::{Edit, Guard, Modification, OpenWriters, WriteCheck};
use crate::host::Stat;
use crate::{Operation, Result};

/// What the kernel appends to the path of a file whose name has been removed.
const DELETED: &[u8] = b" (deleted)";

impl Tree {
    pub fn guard(&mut self) -> Option<&mut Guard> {
        self.guard.as_mut()
    }

    /// Defers the request until the guard's first scan is done.
    pub fn wait_for_guard(&self) -> Result<()> {
        let scan = self.guard.as_ref().and_then(Guard::unfinished_scan);
        scan.map_or(Ok(()), |scan| self.scheduler.result_of(scan).map(drop))
    }

    /// Like [`Self::wait_for_guard`], for a request that shows the attributes of a file of the type that `kind` returns.
    /// Only those of a regular file depend on the guard, so a share can be mounted during the scan.
    pub(super) fn wait_for_guard_to_show(&self, kind: impl FnOnce() -> Option<FileType>) -> Result<()> {
        let is_scanning = self.guard.as_ref().and_then(Guard::unfinished_scan).is_some();
        if is_scanning && kind() == Some(FileType::RegularFile) { self.wait_for_guard() } else { Ok(()) }
    }

    /// Returns the guard, if there is one and it applies to this share.
    pub(super) fn guard_of(&mut self, share: usize) -> Option<&mut Guard> {
        self.guard.as_mut().filter(|_| self.shares[share].share.is_guarded)
    }

    /// Returns the absolute host path of `name` in `folder`.
    pub(super) fn host_path(&self, folder: &LocatedNode, name: &OsStr) -> PathBuf {
        self.shares[folder.share].share.path.join(&folder.path).join(name)
    }

    /// Checks `operation` with the share's layers.
    ///
    /// A refusal because of a hidden path is also recorded as a denial, so that the model is told the reason.
    pub(super) fn check_layers(&mut self, share: usize, operation: Operation<'_>) -> Result<()> {
        let verdict = self.shares[share].permits(operation);
        if verdict == Err(Errno::ACCESS) {
            let (Operation::Create(path)
            | Operation::Modify(path)
            | Operation::Remove(path)
            | Operation::Rename(path, _)
            | Operation::Link(path, _)) = operation;
            let path = self.shares[share].share.path.join(path);
            if let Some(guard) = self.guard_of(share) {
                guard.note_hidden(&path);
            }
        }
        verdict
    }

    /// Checks `edit` with the guard, if one applies to the share.
    pub(super) fn check_guard(&mut self, share: usize, edit: Edit<'_>) -> Result<()> {
        let Some(guard) = self.guard_of(share) else { return Ok(()) };
        // A write in flight is not checked again, so the edit must be judged after it has landed.
        match guard.check_edit(edit)? {
            OpenWriters::Keep => Ok(()),
            OpenWriters::Recheck => {
                self.close_writers();
                self.scheduler.wait_for_all_writes()
            }
            OpenWriters::RecheckFiles(inodes) => {
                self.close_writers();
                self.scheduler.wait_for_writes_to(|file| inodes.contains(&file.inode))
            }
        }
    }

    /// Returns a node's current host path and attributes. For a deleted file, it is the last path that it had.
    ///
    /// The path is found afresh, since the host may have renamed the file to a secret's name.
    fn present_path(&mut self, id: NodeId) -> Result<(PathBuf, Stat)> {
        let share = self.nodes.get(id)?.share;
        match self.locate(id) {
            Ok(found) => {
                let path = found.entry.and_then(|entry| entry.lower).map_or(found.path, |lower| lower.path);
                Ok((self.shares[share].share.path.join(path).components().collect(), found.stat))
            }
            Err(errno) => {
                let file = self.descriptors.pinned(id).ok_or(errno)?.file;
                Ok((self.last_path(share, &file, self.nodes.get(id)?.is_hidden)?, self.shares[share].stat(file)?))
            }
        }
    }

    /// Returns the host path that a deleted file had. Fails with `ESTALE` unless it was deleted inside the share.
    ///
    /// `is_hidden` says that only an overlay has deleted it, so that it may still have that path.
    fn last_path(&self, share: usize, file: &OwnedFd, is_hidden: bool) -> Result<PathBuf> {
        let last = self.proc_fds.current_path(file)?;
        let root = self.proc_fds.current_path(&self.shares[share].root)?;
        let last = last.as_os_str().as_bytes();
        let last =
            Path::new(OsStr::from_bytes(last.strip_suffix(DELETED).or(is_hidden.then_some(last)).ok_or(Errno::STALE)?));
        Ok(self.shares[share].share.path.join(last.strip_prefix(root).map_err(|_| Errno::STALE)?))
    }

    /// Returns a node's share, host path and attributes, or `None` if no guard applies to it.
    ///
    /// None does to an overlay's upper file. The guest has made that, or could read it when it was copied.
    pub(super) fn guarded_file(&mut self, id: NodeId) -> Result<Option<(usize, PathBuf, Stat)>> {
        let node = self.nodes.get(id)?;
        let share = node.share;
        let is_guests = node.storage == Storage::Upper || (node.storage == Storage::Snapshot && node.is_hidden);
        if is_guests || self.guard_of(share).is_none() {
            return Ok(None);
        }
        let (path, stat) = self.present_path(id)?;
        Ok(Some((share, path, stat)))
    }

    /// Returns how writes to the node must be checked. Call it before [`Self::check_modification`].
    pub(super) fn write_check(&mut self, id: NodeId) -> Result<WriteCheck> {
        if self.descriptors.writer(id).is_some() {
            return Ok(WriteCheck::Once);
        }
        match (self.guarded_file(id)?, &mut self.guard) {
            (Some((_, path, stat)), Some(guard)) => Ok(guard.write_check(&path, stat.identity)),
            _ => Ok(WriteCheck::Once),
        }
    }

    /// Checks a change of the node's content or attributes with the guard.
    pub(super) fn check_modification(&mut self, id: NodeId, how: Modification<'_>) -> Result<()> {
        let Some((share, path, stat)) = self.guarded_file(id)? else { return Ok(()) };
        self.check_guard(share, Edit::Modify { path: &path, stat: &stat, how })
    }
}
