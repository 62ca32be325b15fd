//! Requests that look up, add, move or remove a name in a folder.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, RenameFlags};
use rustix::io::Errno;

use super::descriptors::PinnedFd;
use super::new_file::{NewFile, eexist_to_estale, make};
use super::nodes::Storage;
use super::overlay_changes::{Effect, Place};
use super::watcher::OwnChange;
use super::{LocatedNode, NodeEntry, NodeId, Tree};
use crate::guard::{Edit, WriteCheck};
use crate::host::{ProcFds, Stat};
use crate::journal::{FileRef, FoundFile, NameChange};
use crate::name::Name;
use crate::{Operation, Result};

impl Tree {
    /// Looks up `name` in the folder `parent`, and counts one more reference by the guest to its node.
    pub fn lookup(&mut self, parent: NodeId, name: &Name) -> Result<NodeEntry> {
        let folder = self.locate_folder(parent)?;
        self.wait_for_guard_to_show(|| Some(self.shown_entry(&folder, name)?.identity.kind()))?;
        let entry = self.lookup_in(&folder, name)?;
        if FileType::from_raw_mode(entry.attr.mode) == FileType::RegularFile && !self.nodes.get(parent)?.listed {
            self.stat_walk.note_lookup(folder.share, &folder.path);
        }
        Ok(entry)
    }

    /// Records that `name` does not exist. Returns whether the guest may cache that.
    pub fn note_absent(&mut self, parent: NodeId, name: &Name) -> bool {
        self.note_replaced(parent, name, None);
        self.nodes.note_absent(parent, name)
    }

    /// Like [`Self::lookup`], for a folder that has been located already.
    pub(super) fn lookup_in(&mut self, folder: &LocatedNode, name: &Name) -> Result<NodeEntry> {
        let (id, stat) = self.acquire_in(folder, name)?;
        let stat = self.shown_stat(id, stat);
        Ok(NodeEntry { id, attr: self.attr(id, &stat) })
    }

    /// Counts one more reference by the guest to the node of `name` in `folder`. Returns it and its file's attributes.
    fn acquire_in(&mut self, folder: &LocatedNode, name: &Name) -> Result<(NodeId, Stat)> {
        let share = &self.shares[folder.share];
        let path = folder.path.join(name.as_os_str());
        if !share.share.layers.iter().all(|layer| layer.may_show(&path)) {
            return Err(Errno::NOENT);
        }
        let found = share.find_in(folder, name)?;
        let mut stat = found.stat;
        if !share.shows(&path, &stat) {
            return Err(Errno::NOENT);
        }
        if let Some(known) = self.nodes.child(folder.id, name) {
            self.follow(known, &path, &found);
        }
        let id = self.nodes.acquire(folder.share, stat.identity, stat.stamp)?;
        let node = self.nodes.get_mut(id)?;
        (node.storage, node.is_hidden) = (found.storage(), false);
        if self.watch(id, &path, &found) {
            // A change before the watch began raised no event, so the attributes are read again.
            let share = &self.shares[folder.share];
            let again = if found.storage() == Storage::Host {
                share.stat(&found.file)
            } else {
                share.find(&path).map(|it| it.stat)
            };
            stat = again.ok().filter(|again| again.identity == stat.identity).unwrap_or(stat);
        }
        if stat.identity.kind() == FileType::Symlink || (stat.links > 1 && !stat.identity.is_folder()) {
            let lower = found.entry.as_ref().and_then(|entry| entry.lower.as_ref()).map_or(&path, |lower| &lower.path);
            let path = self.shares[folder.share].share.path.join(lower);
            if let Some(guard) = self.guard_of(folder.share) {
                guard.note_link(&path);
            }
        }
        self.note_replaced(folder.id, name, Some(id));
        self.nodes.attach(folder.id, name, id);
        if self.descriptors.pinned(id).is_none() {
            self.descriptors.pin(id, PinnedFd { file: found.file, readable: false });
        }
        Ok((id, stat))
    }

    /// Keeps the descriptor of the node that `name` had, unless that is `now`.
    /// The guest may still have the old file open.
    pub(super) fn note_replaced(&mut self, parent: NodeId, name: &Name, now: Option<NodeId>) {
        if let Some(old) = self.nodes.child(parent, name).filter(|old| Some(*old) != now) {
            self.descriptors.keep_deleted(old);
        }
    }

    /// Creates a file, folder or symlink, if the layers and the guard permit it.
    pub fn create(&mut self, parent: NodeId, name: &Name, new: NewFile<'_>) -> Result<NodeEntry> {
        let folder = self.locate_folder(parent)?;
        self.check_layers(folder.share, Operation::Create(&folder.path.join(name.as_os_str())))?;
        let path = self.host_path(&folder, name.as_os_str());
        let (kind, target) = match new {
            NewFile::Node(mode) => (FileType::from_raw_mode(mode), OsStr::new("")),
            NewFile::Folder(_) => (FileType::Directory, OsStr::new("")),
            NewFile::Symlink(target) => (FileType::Symlink, target),
        };
        let place = Place { folder: &folder, name };
        let effect = if kind == FileType::Directory { Effect::MakeFolder } else { Effect::Write };
        let overlay = self.overlay_for(folder.share, &place.path(), effect)?;
        match &overlay {
            Some(overlay) => self.check_overlay(overlay, folder.share, &place.path(), effect)?,
            None => self.check_guard(folder.share, Edit::Create { path: &path, kind, target })?,
        }
        if kind == FileType::Symlink {
            for layer in &self.shares[folder.share].share.layers {
                layer.note_symlink(&folder.path.join(name.as_os_str()), target.as_ref());
            }
        }
        if let Some(overlay) = &overlay {
            return self.create_in_overlay(overlay, place, &new);
        }
        self.make_room_for_writer();
        let own = OwnChange { entries: &[(parent, name)], ..OwnChange::default() };
        let name_change =
            Some(NameChange::Create { path: &path, is_folder: kind == FileType::Directory, original_inode: None });
        let made = self.run_own_change(own, |tree| {
            tree.with_journal(&[&folder], name_change, |_| make(folder.file.as_fd(), name.as_os_str(), &new))
        });
        let writer = made.map_err(eexist_to_estale)?;
        // The guard is not asked for a stand-in, since it has yet to learn that the file is the guest's own.
        let (id, stat) = self.acquire_in(&folder, name)?;
        let entry = NodeEntry { id, attr: self.attr(id, &stat) };
        self.note_created(entry.id, writer.as_ref())?;
        self.nodes.get_mut(entry.id)?.mode_set_by_guest = true;
        // The descriptor is preferred to the name, since the host could have replaced the new file already.
        let stat = match &writer {
            Some(writer) => self.shares[folder.share].stat(writer)?,
            None if kind == FileType::Symlink && entry.attr.mode & libc::S_IFMT == libc::S_IFLNK => {
                self.stat(entry.id)?
            }
            None => return Ok(entry),
        };
        let mut write_check = WriteCheck::Once;
        if let Some(guard) = self.guard_of(folder.share) {
            guard.note_created(&path, &stat);
            write_check = guard.write_check(&path, stat.identity);
        }
        if let Some(writer) = writer
            && write_check == WriteCheck::Once
            && stat.identity == self.nodes.get(entry.id)?.identity
        {
            self.descriptors.add_writer(entry.id, Arc::new(writer));
        }
        Ok(entry)
    }

    /// Creates a hard link to the node `id` as `name` in `parent`.
    pub fn link(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<NodeEntry> {
        let source = self.locate(id)?;
        let folder = self.locate_folder(parent)?;
        if source.share != folder.share {
            return Err(Errno::XDEV);
        }
        self.check_layers(folder.share, Operation::Link(&source.path, &folder.path.join(name.as_os_str())))?;
        let place = Place { folder: &folder, name };
        let of_source = self.overlay_for(source.share, &source.path, Effect::Write)?;
        match (of_source, self.overlay_for(folder.share, &place.path(), Effect::Write)?) {
            (Some(overlay), Some(_)) => return self.link_in_overlay(&overlay, &source, place),
            (None, None) => {}
            _ => return Err(Errno::XDEV),
        }
        let from = self.shares[source.share].share.path.join(&source.path);
        let to = self.host_path(&folder, name.as_os_str());
        self.check_guard(folder.share, Edit::Link { from: &from, to: &to })?;
        let own = OwnChange { entries: &[(parent, name)], nodes: &[id], ..OwnChange::default() };
        let name_change = NameChange::Link {
            source: FileRef { path: &from, file: source.file.as_fd(), stat: &source.stat, origin: None },
            path: &to,
        };
        let link = |proc_fds: &ProcFds| proc_fds.link(&source.file, &folder.file, name.as_os_str());
        self.run_own_change(own, |tree| tree.with_journal(&[&folder], Some(name_change), link))
            .map_err(eexist_to_estale)?;
        self.lookup_in(&folder, name)
    }

    /// Handles UNLINK and, with `AT_REMOVEDIR` in `flags`, RMDIR.
    pub fn remove(&mut self, parent: NodeId, name: &Name, flags: AtFlags) -> Result<()> {
        let folder = self.locate_folder(parent)?;
        self.check_layers(folder.share, Operation::Remove(&folder.path.join(name.as_os_str())))?;
        let place = Place { folder: &folder, name };
        let effect = if flags.contains(AtFlags::REMOVEDIR) { Effect::RemoveFolder } else { Effect::Remove };
        if let Some(overlay) = self.overlay_for(folder.share, &place.path(), effect)? {
            self.check_overlay(&overlay, folder.share, &place.path(), effect)?;
            return self.remove_in_overlay(&overlay, place, flags);
        }
        self.check_guard(folder.share, Edit::Remove(&self.host_path(&folder, name.as_os_str())))?;
        let victim = self.pin_before_unlink(parent, name);
        let own = OwnChange { entries: &[(parent, name)], nodes: victim.as_slice(), ..OwnChange::default() };
        let present = self.find_for_journal(&folder, name.as_os_str())?;
        let name_change = present.as_ref().map(|present| NameChange::Remove(present.file_ref()));
        self.run_own_change(own, |tree| {
            tree.with_journal(&[&folder], name_change, |_| fs::unlinkat(&folder.file, name.as_os_str(), flags))
        })?;
        self.note_unlinked(parent, name);
        Ok(())
    }

    /// Handles RENAME and RENAME2. `from` and `to` are each a folder and a name.
    pub fn rename(&mut self, from: (NodeId, &Name), to: (NodeId, &Name), flags: RenameFlags) -> Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let source = self.locate_folder(from.0)?;
        let target = self.locate_folder(to.0)?;
        if source.share != target.share {
            return Err(Errno::XDEV);
        }
        let old_name = from.1.as_os_str();
        let new_name = to.1.as_os_str();
        self.check_layers(source.share, Operation::Rename(&source.path.join(old_name), &target.path.join(new_name)))?;
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let places = (Place { folder: &source, name: from.1 }, Place { folder: &target, name: to.1 });
        // The target loses its file as well, so a folder there must hold nothing.
        let of_source = self.overlay_for(source.share, &places.0.path(), Effect::Remove)?;
        match (of_source, self.overlay_for(target.share, &places.1.path(), Effect::Remove)?) {
            (Some(overlay), Some(_)) => {
                self.check_overlay(&overlay, source.share, &places.0.path(), Effect::Remove)?;
                self.check_overlay(&overlay, target.share, &places.1.path(), Effect::Write)?;
                if is_exchange {
                    self.check_overlay(&overlay, source.share, &places.0.path(), Effect::Write)?;
                    self.check_overlay(&overlay, target.share, &places.1.path(), Effect::Remove)?;
                }
                return self.rename_in_overlay(&overlay, places.0, places.1, flags);
            }
            (Some(overlay), None) => return self.rename_across(&overlay, places, false, flags),
            (None, Some(overlay)) => return self.rename_across(&overlay, places, true, flags),
            (None, None) => {}
        }
        let old_path = self.host_path(&source, old_name);
        let new_path = self.host_path(&target, new_name);
        self.check_guard(source.share, Edit::Rename { from: &old_path, to: &new_path, is_exchange })?;
        let victim = self.pin_before_unlink(to.0, to.1);
        let moved: Vec<_> = self.nodes.child(from.0, from.1).into_iter().chain(victim).collect();
        let own = OwnChange { entries: &[from, to], nodes: &moved, ..OwnChange::default() };
        let old_file = self.find_for_journal(&source, old_name)?;
        let new_file = self.find_for_journal(&target, new_name)?;
        let old = old_file.as_ref().map(FoundFile::file_ref);
        let new = new_file.as_ref().map(FoundFile::file_ref);
        // A rename between two hard links of one file does nothing, and so gets no record.
        let old = old.filter(|old| new.is_none_or(|new| new.stat.identity != old.stat.identity));
        let name_change = old.map(|old| NameChange::Rename { source: old, to: &new_path, target: new, is_exchange });
        let rename = |_: &ProcFds| fs::renameat_with(&source.file, old_name, &target.file, new_name, flags);
        self.run_own_change(own, |tree| tree.with_journal(&[&source, &target], name_change, rename))?;
        self.note_renamed(from, to, victim.filter(|_| is_exchange));
        Ok(())
    }

    /// Updates the node table after a rename. `exchanged` is the node that has moved the other way, if one has.
    pub(super) fn note_renamed(&mut self, from: (NodeId, &Name), to: (NodeId, &Name), exchanged: Option<NodeId>) {
        let moved = self.nodes.detach(from.0, from.1);
        match exchanged {
            Some(other) => self.nodes.attach(from.0, from.1, other),
            None => self.note_unlinked(to.0, to.1),
        }
        if let Some(moved) = moved {
            self.nodes.attach(to.0, to.1, moved);
        }
    }

    /// Pins the node that is about to lose `name`, since the guest may have it open, and returns it.
    pub(super) fn pin_before_unlink(&mut self, parent: NodeId, name: &Name) -> Option<NodeId> {
        let id = self.nodes.child(parent, name)?;
        // Pinning fails only if the file is gone already, and then there is nothing to keep.
        self.pinned(id).ok();
        Some(id)
    }

    /// Updates the node table after the guest has removed `name`.
    pub(super) fn note_unlinked(&mut self, parent: NodeId, name: &Name) {
        if let Some(id) = self.nodes.detach(parent, name)
            && let Ok(node) = self.nodes.get_mut(id)
            && node.names.is_empty()
        {
            node.unlinked_by_guest = true;
            self.descriptors.keep_deleted(id);
        }
    }
}
