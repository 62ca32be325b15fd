//! Listing a folder. Positions are the host's own, so a folder that changes while it is listed acts as it does there.

use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom};
use rustix::io::Errno;

use super::{Entry, Located, NodeId, Tree};
use crate::Result;
use crate::name::Name;

pub(crate) struct Listed<'a> {
    pub name: &'a [u8],
    pub inode: u64,
    pub kind: FileType,
    pub next_position: u64,
    pub entry: Option<Entry>,
}

impl Tree {
    /// Passes entries from `position` on to `add` while `room` lasts; `cost` gives the room that a name takes.
    pub fn list(
        &mut self,
        id: NodeId,
        position: u64,
        look_up: bool,
        mut room: usize,
        cost: impl Fn(usize) -> usize,
        mut add: impl FnMut(Listed<'_>),
    ) -> Result<()> {
        let folder = self.locate_folder(id)?;
        self.nodes.get_mut(id)?.listed = true;
        let mut offer = |tree: &mut Self, listed: Listed<'_>| {
            let Some(left) = room.checked_sub(cost(listed.name.len())) else { return false };
            if let Some(listed) = tree.describe(&folder, listed, look_up) {
                room = left;
                add(listed);
            }
            true
        };

        let layers = &self.shares[folder.share].share.layers;
        if let Some(names) = layers.iter().find_map(|layer| layer.fixed_listing(&folder.path)) {
            let names = [&b"."[..], b".."].into_iter().chain(names.iter().map(|name| name.as_bytes()));
            for (next_position, name) in (1..).zip(names).skip_while(|(next, _)| *next <= position) {
                let inode = folder.stat.identity.inode;
                if !offer(self, Listed { name, inode, kind: FileType::Unknown, next_position, entry: None }) {
                    break;
                }
            }
            return Ok(());
        }

        let opened = self.proc_fds.reopen(&folder.file, OFlags::RDONLY | OFlags::DIRECTORY)?;
        if position != 0 {
            fs::seek(&opened, SeekFrom::Start(position))?;
        }
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&opened, &mut buffer);
        while let Some(raw) = entries.next().transpose()? {
            let (name, next_position) = (raw.file_name().to_bytes(), raw.next_entry_cookie());
            if !offer(self, Listed { name, inode: raw.ino(), kind: raw.file_type(), next_position, entry: None }) {
                break;
            }
        }
        Ok(())
    }

    /// Completes an entry, or drops it if it is hidden or has just gone.
    fn describe<'a>(&mut self, folder: &Located, mut listed: Listed<'a>, look_up: bool) -> Option<Listed<'a>> {
        listed.inode = self.inode_number(folder.stat.identity.device, listed.inode);
        let Ok(name) = Name::new(listed.name) else { return Some(Listed { kind: FileType::Directory, ..listed }) };
        let has_layers = !self.shares[folder.share].share.layers.is_empty();
        let found = if look_up {
            self.lookup_in(folder, &name).map(|entry| (entry.attr.ino, entry.attr.mode, Some(entry)))
        } else if has_layers {
            self.shown_entry(folder, &name)
                .ok_or(Errno::NOENT)
                .map(|stat| (self.inode_number(stat.identity.device, stat.identity.inode), stat.mode, None))
        } else {
            return Some(listed);
        };
        match found {
            Ok((inode, mode, entry)) => Some(Listed { inode, kind: FileType::from_raw_mode(mode), entry, ..listed }),
            // A folder that can be read but not searched still has names.
            Err(errno) if errno != Errno::NOENT && !has_layers => Some(listed),
            Err(_) => None,
        }
    }

    pub(super) fn shown_entry(&self, folder: &Located, name: &Name) -> Option<crate::host::Stat> {
        let share = &self.shares[folder.share];
        let stat = share.stat_at(&folder.file, name.as_os_str()).ok()?;
        share.shows(&folder.path.join(name.as_os_str()), &stat).then_some(stat)
    }
}
