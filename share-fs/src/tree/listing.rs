//! Lists a folder.
//!
//! Positions are the host's own, so a folder that changes while it is listed behaves as it does on the host.

use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom};
use rustix::io::Errno;

use super::overlay_listing::FIRST_POSITION;
use super::{LocatedNode, NodeEntry, NodeId, Tree};
use crate::Result;
use crate::name::Name;

/// One entry of a folder's listing.
pub(crate) struct ListingEntry<'a> {
    pub name: &'a [u8],
    pub inode: u64,
    pub kind: FileType,
    /// The position at which the listing continues after this entry.
    pub next_position: u64,
    /// The entry's node, if it was looked up.
    pub entry: Option<NodeEntry>,
}

impl Tree {
    /// Passes the folder's entries from `position` on to `add`, as long as they fit into `room` bytes.
    ///
    /// `cost` gives the bytes that an entry takes from the length of its name. With `look_up`, each entry is also
    /// looked up, as READDIRPLUS requires.
    pub fn list(
        &mut self,
        id: NodeId,
        position: u64,
        look_up: bool,
        mut room: usize,
        cost: impl Fn(usize) -> usize,
        mut add: impl FnMut(ListingEntry<'_>),
    ) -> Result<()> {
        let folder = self.locate_folder(id)?;
        self.nodes.get_mut(id)?.listed = true;
        // Returns false once the reply is full.
        let mut offer = |tree: &mut Self, listed: ListingEntry<'_>| {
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
                if !offer(self, ListingEntry { name, inode, kind: FileType::Unknown, next_position, entry: None }) {
                    break;
                }
            }
            return Ok(());
        }

        let overlay = self.shares[folder.share].overlay.clone();
        let node = self.nodes.get_mut(id)?;
        if position == 0 {
            node.has_overlay_listing = folder.entry.as_ref().is_some_and(|entry| entry.upper.is_some());
        }
        // In a fork, any folder may be copied up while it is listed.
        if let Some(overlay) = overlay.filter(|overlay| overlay.spec().is_fork() || node.has_overlay_listing) {
            let listing = self.listings.get(&overlay, id, &folder.path, position)?;
            let dots = [(FIRST_POSITION - 2, "."), (FIRST_POSITION - 1, "..")]
                .into_iter()
                .filter(|(next, _)| *next > position);
            let dots =
                dots.map(|(next, name)| (next, name.as_bytes(), folder.stat.identity.inode, FileType::Directory));
            let rest = listing[listing.partition_point(|(next, _)| *next <= position)..].iter();
            for (next_position, name, inode, kind) in
                dots.chain(rest.map(|(next, it)| (*next, it.name.as_bytes(), it.inode, it.kind)))
            {
                if !offer(self, ListingEntry { name, inode, kind, next_position, entry: None }) {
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
            let name = raw.file_name().to_bytes();
            let next_position = raw.next_entry_cookie();
            if !offer(self, ListingEntry { name, inode: raw.ino(), kind: raw.file_type(), next_position, entry: None })
            {
                break;
            }
        }
        Ok(())
    }

    /// Fills in an entry's inode number, type and node. Returns `None` if it is hidden or has just been removed.
    fn describe<'a>(
        &mut self,
        folder: &LocatedNode,
        mut listed: ListingEntry<'a>,
        look_up: bool,
    ) -> Option<ListingEntry<'a>> {
        listed.inode = self.inode_number(folder.stat.identity.device, listed.inode);
        // Only `.` and `..` are not valid names.
        let Ok(name) = Name::new(listed.name) else {
            return Some(ListingEntry { kind: FileType::Directory, ..listed });
        };
        let hides_files = self.shares[folder.share].share.layers.iter().any(|layer| layer.hides_files());
        let found = if look_up {
            self.lookup_in(folder, &name).map(|entry| (entry.attr.ino, entry.attr.mode, Some(entry)))
        } else if hides_files || folder.entry.is_some() {
            self.shown_entry(folder, &name)
                .ok_or(Errno::NOENT)
                .map(|stat| (self.inode_number(stat.identity.device, stat.identity.inode), stat.mode, None))
        } else {
            return Some(listed);
        };
        match found {
            Ok((inode, mode, entry)) => {
                Some(ListingEntry { inode, kind: FileType::from_raw_mode(mode), entry, ..listed })
            }
            // A folder that is readable but not searchable can be listed, although its entries cannot be looked up.
            Err(errno) if errno != Errno::NOENT && !hides_files => Some(listed),
            Err(_) => None,
        }
    }

    /// Returns the attributes of `name` in `folder`, if it exists and the layers show it.
    pub(super) fn shown_entry(&self, folder: &LocatedNode, name: &Name) -> Option<crate::host::Stat> {
        let share = &self.shares[folder.share];
        let stat = match share.used_overlay() {
            Some(_) => share.find_in(folder, name).ok()?.stat,
            None => share.stat_at(&folder.file, name.as_os_str()).ok()?,
        };
        share.shows(&folder.path.join(name.as_os_str()), &stat).then_some(stat)
    }
}
