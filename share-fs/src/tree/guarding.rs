//! Checks the guest's requests with the guard, which knows host paths but not nodes.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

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
        match guard.check_edit(edit)? {
            OpenWriters::Keep => {}
            OpenWriters::Recheck => self.close_writers(),
        }
        Ok(())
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
