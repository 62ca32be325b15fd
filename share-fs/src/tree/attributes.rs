//! Requests that read or change a node's attributes.

use rustix::fs::{self, AtFlags, FileType, Gid, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::watcher::Own;
use super::{NodeId, Tree};
use crate::Result;
use crate::guard::Modification;
use crate::host::Stat;
use crate::wire::{self, set};

impl Tree {
    /// The guest sees one device. The first share's files keep their real inode numbers, which git stores in its
    /// index; those of other host devices are told apart in the top byte.
    pub(super) fn inode_number(&mut self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ (index as u64).rotate_right(8)
    }

    pub(super) fn attr(&mut self, stat: &Stat) -> wire::Attr {
        let is_adopted = self.journal.as_ref().is_some_and(|journal| journal.has_adopted(stat.identity));
        wire::Attr {
            ino: self.inode_number(stat.identity.device, stat.identity.inode),
            size: stat.stamp.size,
            blocks: stat.blocks,
            atime: stat.accessed.0,
            mtime: stat.stamp.modified.0,
            ctime: stat.stamp.changed.0,
            atime_nanos: stat.accessed.1,
            mtime_nanos: stat.stamp.modified.1,
            ctime_nanos: stat.stamp.changed.1,
            mode: stat.mode,
            nlink: stat.links.saturating_sub(is_adopted.into()),
            uid: stat.uid,
            gid: stat.gid,
            block_size: stat.block_size,
            ..wire::Attr::default()
        }
    }

    pub(super) fn stat(&mut self, id: NodeId) -> Result<Stat> {
        let file = self.pinned(id)?.file;
        self.shares[self.nodes.get(id)?.share].stat(file)
    }

    pub fn getattr(&mut self, id: NodeId) -> Result<wire::Attr> {
        let stat = self.stat(id)?;
        Ok(self.attr(&stat))
    }

    pub fn setattr(&mut self, id: NodeId, wanted: &wire::SetattrIn) -> Result<wire::Attr> {
        let has = |bit: u32| wanted.valid & bit != 0;
        let identity = self.nodes.get(id)?.identity;
        let mut file = self.modifiable(id)?;
        self.check_modifying(id, Modification::Attributes(has(set::MODE).then_some(wanted.mode)))?;
        let writer = has(set::SIZE).then(|| self.writer(id, Modification::Resize(wanted.size))).transpose()?;
        if has(set::MODE) {
            match identity.kind() {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                FileType::RegularFile => refuse_setuid_root(wanted.mode)?,
                _ => {}
            }
        }
        if has(set::MODE | set::UID | set::GID) {
            let now = self.stat(id)?;
            let differs = |bit, wanted: u32, now: u32| has(bit) && wanted != now && wanted != u32::MAX;
            let changes_access = differs(set::MODE, wanted.mode & 0o7777, now.stamp.permissions)
                || differs(set::UID, wanted.uid, now.uid)
                || differs(set::GID, wanted.gid, now.gid);
            // A copy would be ours to change, where the file itself is not.
            let is_ours = [0, now.uid].contains(&rustix::process::geteuid().as_raw());
            if changes_access && is_ours && writer.is_none() {
                self.copy_up_if_linked_outside(id, &file)?;
            }
        }
        if self.nodes.get(id)?.identity != identity {
            file = self.pinned(id)?.file;
        }
        self.as_own(Own { nodes: &[id], ..Own::default() }, |tree| {
            tree.save_before_changing(id, &file, has(set::SIZE).then_some(wanted.size))?;
            if has(set::UID | set::GID) {
                let id_of = |bit, raw| (has(bit) && raw != u32::MAX).then_some(raw);
                let (uid, gid) =
                    (id_of(set::UID, wanted.uid).map(Uid::from_raw), id_of(set::GID, wanted.gid).map(Gid::from_raw));
                fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
            }
            if has(set::MODE) {
                tree.proc_fds.chmod(&file, wanted.mode)?;
                tree.nodes.get_mut(id)?.mode_set_by_guest = true;
            }
            if let Some(writer) = &writer {
                fs::ftruncate(writer, wanted.size)?;
            }
            // Truncating has set the time already, and setting it again would need ownership.
            if has(set::ATIME) || (has(set::MTIME) && !(has(set::SIZE) && has(set::MTIME_NOW))) {
                let time = |given, now, seconds, nanos: u32| match (has(given), has(now)) {
                    (false, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                    (true, true) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                    (true, false) => Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
                };
                let times = Timestamps {
                    last_access: time(set::ATIME, set::ATIME_NOW, wanted.atime, wanted.atime_nanos),
                    last_modification: time(set::MTIME, set::MTIME_NOW, wanted.mtime, wanted.mtime_nanos),
                };
                fs::utimensat(&file, "", &times, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Ok(())
        })?;
        self.getattr(id)
    }

    pub fn readlink(&mut self, id: NodeId) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.pinned(id)?.file, "", Vec::new())?.into_bytes())
    }

    pub fn statfs(&mut self, id: NodeId) -> Result<wire::StatfsOut> {
        let stats = fs::fstatvfs(self.pinned(id)?.file)?;
        let narrow = |value: u64| u32::try_from(value).unwrap_or(u32::MAX);
        Ok(wire::StatfsOut {
            blocks: stats.f_blocks,
            free_blocks: stats.f_bfree,
            available_blocks: stats.f_bavail,
            files: stats.f_files,
            free_files: stats.f_ffree,
            block_size: narrow(stats.f_bsize),
            name_length: narrow(stats.f_namemax),
            fragment_size: narrow(stats.f_frsize),
            ..wire::StatfsOut::default()
        })
    }
}

/// When root runs vmtool, a set-id file from the guest would hand root to any user of the host.
pub(super) fn refuse_setuid_root(mode: u32) -> Result<()> {
    if mode & (libc::S_ISUID | libc::S_ISGID) != 0 && rustix::process::geteuid().is_root() {
        Err(Errno::PERM)
    } else {
        Ok(())
    }
}
