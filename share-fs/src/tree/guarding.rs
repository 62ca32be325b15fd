//! Puts the guest's requests to the guard, in its terms.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::{Located, NodeId, Tree};
use crate::guard::{Edit, Guard, Modification, Oversight};
use crate::host::Stat;
use crate::{Operation, Result};

/// What the kernel appends to the path of a file whose name has been removed.
const DELETED: &[u8] = b" (deleted)";

impl Tree {
    pub fn guard(&mut self) -> Option<&mut Guard> {
        self.guard.as_mut()
    }

    pub(super) fn guard_of(&mut self, share: usize) -> Option<&mut Guard> {
        self.guard.as_mut().filter(|_| self.shares[share].share.is_guarded)
    }

    pub(super) fn host_path(&self, folder: &Located, name: &OsStr) -> PathBuf {
        self.shares[folder.share].share.path.join(&folder.path).join(name)
    }

    /// The model should hear why a hidden path cannot be made or uncovered, too.
    pub(super) fn ask_layers(&mut self, share: usize, operation: Operation<'_>) -> Result<()> {
        let verdict = self.shares[share].permits(operation);
        if verdict == Err(Errno::ACCESS) {
            let (Operation::Create(path)
            | Operation::Modify(path)
            | Operation::Remove(path)
            | Operation::Rename(path, _)
            | Operation::Link(path, _)) = operation;
            let path = self.shares[share].share.path.join(path);
            self.guard_of(share).into_iter().for_each(|guard| guard.note_hidden(&path));
        }
        verdict
    }

    pub(super) fn ask_guard(&mut self, share: usize, edit: Edit<'_>) -> Result<()> {
        if self.guard_of(share).map(|guard| guard.permits(edit)).transpose()? == Some(true) {
            // Each write has to ask again.
            self.close_writers();
        }
        Ok(())
    }

    /// The host path of a node as it is now, since the host may have given a file that the guest holds a secret's
    /// name. For a deleted file it is the last one.
    fn present_path(&mut self, id: NodeId) -> Result<(PathBuf, Stat)> {
        let share = self.nodes.get(id)?.share;
        match self.locate(id) {
            Ok(found) => Ok((self.shares[share].share.path.join(found.path).components().collect(), found.stat)),
            Err(errno) => {
                let file = self.descriptors.pinned(id).ok_or(errno)?.file;
                Ok((self.last_path(share, &file)?, self.shares[share].stat(file)?))
            }
        }
    }

    fn last_path(&self, share: usize, file: &OwnedFd) -> Result<PathBuf> {
        let (last, root) = (self.proc_fds.whereabouts(file)?, self.proc_fds.whereabouts(&self.shares[share].root)?);
        let last = Path::new(OsStr::from_bytes(last.as_os_str().as_bytes().strip_suffix(DELETED).ok_or(Errno::STALE)?));
        Ok(self.shares[share].share.path.join(last.strip_prefix(root).map_err(|_| Errno::STALE)?))
    }

    /// `None` if no guard watches over the node.
    fn guarded_place(&mut self, id: NodeId) -> Result<Option<(usize, PathBuf, Stat)>> {
        let share = self.nodes.get(id)?.share;
        let place = self.guard_of(share).is_some().then(|| self.present_path(id)).transpose()?;
        Ok(place.map(|(path, stat)| (share, path, stat)))
    }

    /// How closely writes to the node are watched. Must be asked before leave for one is.
    pub(super) fn oversight(&mut self, id: NodeId) -> Result<Oversight> {
        if self.descriptors.writer(id).is_some() {
            return Ok(Oversight::Once);
        }
        let place = self.guarded_place(id)?.zip(self.guard.as_mut());
        Ok(place.map_or(Oversight::Once, |((_, path, stat), guard)| guard.oversight(&path, stat.identity)))
    }

    pub(super) fn check_modifying(&mut self, id: NodeId, how: Modification<'_>) -> Result<()> {
        let Some((share, path, stat)) = self.guarded_place(id)? else { return Ok(()) };
        self.ask_guard(share, Edit::Modify { path: &path, stat: &stat, how })
    }

    pub(super) fn check_reading(&mut self, id: NodeId) -> Result<()> {
        let place = self.guarded_place(id)?.zip(self.guard.as_mut());
        place.map_or(Ok(()), |((_, path, stat), guard)| guard.permits_reading(&path, &stat))
    }
}
