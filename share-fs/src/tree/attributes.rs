//! Requests that read or change a node's attributes.

use rustix::fs::{self, AtFlags, FileType, Timespec, Timestamps};
use rustix::io::Errno;

use super::watcher::OwnChange;
use super::{NodeId, Tree};
use crate::Result;
use crate::guard::Modification;
use crate::host::Stat;
use crate::wire::{self, fattr};

impl Tree {
    /// Returns the inode number that the guest sees, which must be unique because all shares are one device to it.
    ///
    /// Files on the first share's device keep their real numbers, which git stores in its index. Those on other host
    /// devices are told apart by the top byte.
    pub(super) fn inode_number(&mut self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ (index as u64).rotate_right(8)
    }

    /// Converts the attributes of a node's file to those that the guest sees.
    pub(super) fn attr(&mut self, id: NodeId, stat: &Stat) -> wire::Attr {
        let node = self.nodes.get(id).ok();
        let numbered = node.and_then(|node| node.first_identity).unwrap_or(stat.identity);
        let links = if node.is_some_and(|node| node.is_hidden) { 0 } else { stat.links };
        // The journal's own hard link to a deleted file is not counted.
        let has_journal_link = self.journal.as_ref().is_some_and(|journal| journal.holds_link_to(stat.identity));
        let owned = node.map_or(stat.identity, |node| node.identity);
        let mut attr = wire::Attr {
            ino: self.inode_number(numbered.device, numbered.inode),
            size: stat.stamp.size,
            blocks: stat.blocks,
            atime: stat.atime.0,
            mtime: stat.stamp.mtime.0,
            ctime: stat.stamp.ctime.0,
            atimensec: stat.atime.1,
            mtimensec: stat.stamp.mtime.1,
            ctimensec: stat.stamp.ctime.1,
            mode: stat.mode,
            nlink: links.saturating_sub(has_journal_link.into()),
            uid: stat.uid,
            gid: stat.gid,
            blksize: stat.block_size,
            ..wire::Attr::default()
        };
        self.owners.apply(owned, &mut attr);
        attr
    }

    pub(super) fn stat(&mut self, id: NodeId) -> Result<Stat> {
        let node = self.nodes.get(id)?;
        // A folder's attributes can come from both layers of an overlay.
        if node.identity.is_folder()
            && self.shares[node.share].used_overlay().is_some()
            && let Ok(found) = self.locate(id)
        {
            return Ok(found.stat);
        }
        let file = self.pinned(id)?.file;
        self.shares[self.nodes.get(id)?.share].stat(file)
    }

    pub fn getattr(&mut self, id: NodeId) -> Result<wire::Attr> {
        let stat = self.stat(id)?;
        self.wait_for_guard_to_show(|| Some(stat.identity.kind()))?;
        let stat = self.shown_stat(id, stat);
        Ok(self.attr(id, &stat))
    }

    /// Changes a node's owner, mode, size and times, as far as `request` asks for it, and returns the new attributes.
    pub fn setattr(&mut self, id: NodeId, request: &wire::SetattrIn) -> Result<wire::Attr> {
        let has = |bit: u32| request.valid & bit != 0;
        if self.skips_attribute_change(id, !has(fattr::MODE | fattr::UID | fattr::GID | fattr::SIZE))? {
            return self.getattr(id);
        }
        let upper = self.open_in_overlay(id)?;
        let is_in_overlay = upper.is_some();
        let identity = self.nodes.get(id)?.identity;
        let mut file = upper.map_or_else(|| self.open_for_change(id), Ok)?;
        if !is_in_overlay {
            self.check_modification(id, Modification::Attributes(has(fattr::MODE).then_some(request.mode)))?;
        }
        let new_size = has(fattr::SIZE).then_some(request.size);
        let writer = match new_size {
            Some(size) => Some(self.writer(id, Modification::Resize(size))?),
            None => None,
        };
        if has(fattr::MODE) {
            match identity.kind() {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                FileType::RegularFile => refuse_setuid_root(request.mode)?,
                _ => {}
            }
        }
        if has(fattr::MODE | fattr::UID | fattr::GID) && !is_in_overlay {
            let current = self.stat(id)?;
            let differs = |bit, new: u32, old: u32| has(bit) && new != old && new != u32::MAX;
            let changes_access = differs(fattr::MODE, request.mode & 0o7777, current.stamp.permissions)
                || differs(fattr::UID, request.uid, current.uid)
                || differs(fattr::GID, request.gid, current.gid);
            // Another user's file is not copied, since we would own the copy and the change would wrongly succeed.
            let is_ours = [0, current.uid].contains(&rustix::process::geteuid().as_raw());
            if changes_access && is_ours && writer.is_none() {
                self.copy_up_if_linked_outside(id, &file)?;
            }
        }
        // A copy-up has replaced the file.
        if self.nodes.get(id)?.identity != identity {
            file = self.pinned(id)?.file;
        }
        self.run_own_change(OwnChange { nodes: &[id], ..OwnChange::default() }, |tree| {
            tree.save_before_change(id, &file, new_size)?;
            if has(fattr::UID | fattr::GID) {
                let id_of = |bit, raw| (has(bit) && raw != u32::MAX).then_some(raw);
                tree.chown(id, &file, id_of(fattr::UID, request.uid), id_of(fattr::GID, request.gid))?;
            }
            if has(fattr::MODE) {
                tree.proc_fds.chmod(&file, request.mode)?;
                tree.nodes.get_mut(id)?.mode_set_by_guest = true;
            }
            if let Some(writer) = &writer {
                fs::ftruncate(writer, request.size)?;
            }
            // Truncating has set the modification time already, and setting it again would need ownership.
            let is_set_by_truncate = has(fattr::SIZE) && has(fattr::MTIME_NOW);
            if has(fattr::ATIME) || (has(fattr::MTIME) && !is_set_by_truncate) {
                fs::utimensat(&file, "", &requested_times(request), AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Ok(())
        })?;
        self.getattr(id)
    }

    pub fn readlink(&mut self, id: NodeId) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.pinned(id)?.file, "", Vec::new())?.into_bytes())
    }

    pub fn statfs(&mut self, id: NodeId) -> Result<wire::StatfsOut> {
        let stats = match self.shares[self.nodes.get(id)?.share].fork() {
            Some(overlay) => fs::fstatvfs(overlay.upper_root())?,
            None => fs::fstatvfs(self.pinned(id)?.file)?,
        };
        let narrow = |value: u64| u32::try_from(value).unwrap_or(u32::MAX);
        Ok(wire::StatfsOut {
            blocks: stats.f_blocks,
            bfree: stats.f_bfree,
            bavail: stats.f_bavail,
            files: stats.f_files,
            ffree: stats.f_ffree,
            bsize: narrow(stats.f_bsize),
            namelen: narrow(stats.f_namemax),
            frsize: narrow(stats.f_frsize),
            ..wire::StatfsOut::default()
        })
    }
}

/// Converts the times in a SETATTR request to the argument of `utimensat`.
fn requested_times(request: &wire::SetattrIn) -> Timestamps {
    let has = |bit: u32| request.valid & bit != 0;
    let time = |set_bit, now_bit, seconds, nanos: u32| match (has(set_bit), has(now_bit)) {
        (false, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        (true, true) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        (true, false) => Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
    };
    Timestamps {
        last_access: time(fattr::ATIME, fattr::ATIME_NOW, request.atime, request.atimensec),
        last_modification: time(fattr::MTIME, fattr::MTIME_NOW, request.mtime, request.mtimensec),
    }
}

/// Refuses a set-id mode when root runs vmtool, since such a file would give root to any user of the host.
pub(super) fn refuse_setuid_root(mode: u32) -> Result<()> {
    if mode & (libc::S_ISUID | libc::S_ISGID) != 0 && rustix::process::geteuid().is_root() {
        Err(Errno::PERM)
    } else {
        Ok(())
    }
}
