//! Requests that look up, add, move or remove a name in a folder.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::descriptors::Pin;
use super::journalling::Inspected;
use super::watcher::Own;
use super::{Located, NodeId, Tree};
use crate::guard::{Edit, Oversight};
use crate::host::ProcFds;
use crate::journal::{Intent, Subject};
use crate::name::Name;
use crate::{Operation, Result, host, wire};

/// A node that the guest now holds one more reference to.
pub(crate) struct Entry {
    pub id: NodeId,
    pub attr: wire::Attr,
}

pub(crate) enum NewEntry<'a> {
    /// A regular file, FIFO or socket, as the mode says.
    Node(u32),
    Folder(u32),
    Symlink(&'a OsStr),
}

impl Tree {
    pub fn lookup(&mut self, parent: NodeId, name: &Name) -> Result<Entry> {
        let folder = self.locate_folder(parent)?;
        let entry = self.lookup_in(&folder, name)?;
        if FileType::from_raw_mode(entry.attr.mode) == FileType::RegularFile && !self.nodes.get(parent)?.listed {
            self.stat_walk.note_lookup(folder.share, &folder.path);
        }
        Ok(entry)
    }

    /// Says whether the guest may cache that the name is absent.
    pub fn note_absent(&mut self, parent: NodeId, name: &Name) -> bool {
        self.note_replaced(parent, name, None);
        self.nodes.note_absent(parent, name)
    }

    pub(super) fn lookup_in(&mut self, folder: &Located, name: &Name) -> Result<Entry> {
        let file = host::open_beneath(folder.file.as_fd(), Path::new(name.as_os_str()))?;
        let share = &self.shares[folder.share];
        let mut stat = share.stat(&file)?;
        if !share.shows(&folder.path.join(name.as_os_str()), &stat) {
            return Err(Errno::NOENT);
        }
        let id = self.nodes.acquire(folder.share, stat.identity, stat.stamp)?;
        // A file with several names can be written through one in a folder that we do not watch.
        let needs_watch =
            stat.identity.is_folder() || (stat.identity.kind() == FileType::RegularFile && stat.links > 1);
        if needs_watch && self.watcher.watch(id, file.as_fd(), stat.identity.device) {
            // Only what is read after the watch began is sure to be followed by an event.
            stat = share.stat(&file).unwrap_or(stat);
        }
        if stat.identity.kind() == FileType::Symlink || (stat.links > 1 && !stat.identity.is_folder()) {
            let path = self.host_path(folder, name.as_os_str());
            if let Some(guard) = self.guard_of(folder.share) {
                guard.note_link(&path);
            }
        }
        self.note_replaced(folder.id, name, Some(id));
        self.nodes.attach(folder.id, name, id);
        if self.descriptors.pinned(id).is_none() {
            self.descriptors.pin(id, Pin { file: Arc::new(file), readable: false });
        }
        Ok(Entry { id, attr: self.attr(&stat) })
    }

    /// If a name has left its old node, the guest may still have that node open.
    pub(super) fn note_replaced(&mut self, parent: NodeId, name: &Name, now: Option<NodeId>) {
        if let Some(old) = self.nodes.child(parent, name).filter(|old| Some(*old) != now) {
            self.descriptors.keep_deleted(old);
        }
    }

    pub fn create(&mut self, parent: NodeId, name: &Name, new: NewEntry<'_>) -> Result<Entry> {
        let folder = self.locate_folder(parent)?;
        self.ask_layers(folder.share, Operation::Create(&folder.path.join(name.as_os_str())))?;
        let path = self.host_path(&folder, name.as_os_str());
        let (kind, target) = match new {
            NewEntry::Node(mode) => (FileType::from_raw_mode(mode), OsStr::new("")),
            NewEntry::Folder(_) => (FileType::Directory, OsStr::new("")),
            NewEntry::Symlink(target) => (FileType::Symlink, target),
        };
        self.ask_guard(folder.share, Edit::Create { path: &path, kind, target })?;
        self.make_room_for_writer();
        let own = Own { entries: &[(parent, name)], ..Own::default() };
        let intent = Some(Intent::Create { path: &path, is_folder: kind == FileType::Directory, was: None });
        let made =
            self.as_own(own, |tree| tree.journalled(&[&folder], intent, |_| make(&folder, name.as_os_str(), &new)));
        let writer = made.map_err(taken_means_stale)?;
        let entry = self.lookup_in(&folder, name)?;
        self.note_created(entry.id, writer.as_ref())?;
        self.nodes.get_mut(entry.id)?.mode_set_by_guest = true;
        // Not by name: the host could have replaced the new file already.
        let stat = match &writer {
            Some(writer) => self.shares[folder.share].stat(writer)?,
            None if kind == FileType::Symlink && entry.attr.mode & libc::S_IFMT == libc::S_IFLNK => {
                self.stat(entry.id)?
            }
            None => return Ok(entry),
        };
        let asks_each_time = self.guard_of(folder.share).is_some_and(|guard| {
            guard.note_created(&path, &stat);
            guard.oversight(&path, stat.identity) != Oversight::Once
        });
        if let Some(writer) = writer.filter(|_| !asks_each_time)
            && stat.identity == self.nodes.get(entry.id)?.identity
        {
            self.descriptors.add_writer(entry.id, Arc::new(writer));
        }
        Ok(entry)
    }

    pub fn link(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<Entry> {
        let (source, folder) = (self.locate(id)?, self.locate_folder(parent)?);
        if source.share != folder.share {
            return Err(Errno::XDEV);
        }
        self.ask_layers(folder.share, Operation::Link(&source.path, &folder.path.join(name.as_os_str())))?;
        let (from, to) =
            (self.shares[source.share].share.path.join(&source.path), self.host_path(&folder, name.as_os_str()));
        self.ask_guard(folder.share, Edit::Link { from: &from, to: &to })?;
        let own = Own { entries: &[(parent, name)], nodes: &[id], ..Own::default() };
        let intent =
            Intent::Link { source: Subject { path: &from, file: source.file.as_fd(), stat: &source.stat }, path: &to };
        let link = |proc_fds: &ProcFds| proc_fds.link(&source.file, &folder.file, name.as_os_str());
        self.as_own(own, |tree| tree.journalled(&[&folder], Some(intent), link)).map_err(taken_means_stale)?;
        self.lookup_in(&folder, name)
    }

    pub fn remove(&mut self, parent: NodeId, name: &Name, flags: AtFlags) -> Result<()> {
        let folder = self.locate_folder(parent)?;
        self.ask_layers(folder.share, Operation::Remove(&folder.path.join(name.as_os_str())))?;
        self.ask_guard(folder.share, Edit::Remove(&self.host_path(&folder, name.as_os_str())))?;
        let victim = self.pin_before_unlink(parent, name);
        let own = Own { entries: &[(parent, name)], nodes: victim.as_slice(), ..Own::default() };
        let present = self.inspect(&folder, name.as_os_str())?;
        let intent = present.as_ref().map(|present| Intent::Remove(present.subject()));
        self.as_own(own, |tree| {
            tree.journalled(&[&folder], intent, |_| fs::unlinkat(&folder.file, name.as_os_str(), flags))
        })?;
        self.note_unlinked(parent, name);
        Ok(())
    }

    pub fn rename(&mut self, from: (NodeId, &Name), to: (NodeId, &Name), flags: RenameFlags) -> Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (source, target) = (self.locate_folder(from.0)?, self.locate_folder(to.0)?);
        if source.share != target.share {
            return Err(Errno::XDEV);
        }
        let (old_name, new_name) = (from.1.as_os_str(), to.1.as_os_str());
        self.ask_layers(source.share, Operation::Rename(&source.path.join(old_name), &target.path.join(new_name)))?;
        let (old_path, new_path) = (self.host_path(&source, old_name), self.host_path(&target, new_name));
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        self.ask_guard(source.share, Edit::Rename { from: &old_path, to: &new_path, is_exchange })?;
        let victim = self.pin_before_unlink(to.0, to.1);
        let moved: Vec<_> = self.nodes.child(from.0, from.1).into_iter().chain(victim).collect();
        let own = Own { entries: &[from, to], nodes: &moved, ..Own::default() };
        let present = (self.inspect(&source, old_name)?, self.inspect(&target, new_name)?);
        let [old, new] = [&present.0, &present.1].map(|present| present.as_ref().map(Inspected::subject));
        // Between two names of one file, a rename does nothing.
        let old = old.filter(|old| new.is_none_or(|new| new.stat.identity != old.stat.identity));
        let intent = old.map(|old| Intent::Rename { source: old, to: &new_path, target: new, is_exchange });
        let rename = |_: &ProcFds| fs::renameat_with(&source.file, old_name, &target.file, new_name, flags);
        self.as_own(own, |tree| tree.journalled(&[&source, &target], intent, rename))?;

        let moved = self.nodes.detach(from.0, from.1);
        match victim {
            Some(other) if is_exchange => self.nodes.attach(from.0, from.1, other),
            _ => self.note_unlinked(to.0, to.1),
        }
        if let Some(moved) = moved {
            self.nodes.attach(to.0, to.1, moved);
        }
        Ok(())
    }

    fn pin_before_unlink(&mut self, parent: NodeId, name: &Name) -> Option<NodeId> {
        let id = self.nodes.child(parent, name)?;
        // If it cannot be pinned, it is already gone.
        self.pinned(id).ok();
        Some(id)
    }

    fn note_unlinked(&mut self, parent: NodeId, name: &Name) {
        if let Some(id) = self.nodes.detach(parent, name)
            && let Ok(node) = self.nodes.get_mut(id)
            && node.names.is_empty()
        {
            node.unlinked_by_guest = true;
            self.descriptors.keep_deleted(id);
        }
    }
}

/// Returns a descriptor for writing if it made a regular file.
fn make(folder: &Located, name: &OsStr, new: &NewEntry<'_>) -> Result<Option<OwnedFd>> {
    match *new {
        NewEntry::Folder(mode) => fs::mkdirat(&folder.file, name, Mode::from_raw_mode(mode))?,
        NewEntry::Symlink(target) => fs::symlinkat(target, &folder.file, name)?,
        NewEntry::Node(mode) => match FileType::from_raw_mode(mode) {
            FileType::RegularFile => {
                super::attributes::refuse_setuid_root(mode)?;
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                return fs::openat(&folder.file, name, flags, Mode::from_raw_mode(mode)).map(Some);
            }
            kind @ (FileType::Fifo | FileType::Socket) => {
                fs::mknodat(&folder.file, name, kind, Mode::from_raw_mode(mode), 0)?;
            }
            _ => return Err(Errno::PERM),
        },
    }
    Ok(None)
}

/// The guest asks only for names that it believes free. `ESTALE` has it look again, and then either open what the
/// host has just made or report `EEXIST` itself, as the caller's flags require.
fn taken_means_stale(errno: Errno) -> Errno {
    if errno == Errno::EXIST { Errno::STALE } else { errno }
}
