//! Carries out the changes that a share's overlay takes: all of them in a fork, and otherwise those that are held.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::Errno;

use super::new_file::{eexist_to_estale, make};
use super::nodes::Storage;
use super::prepared_copy::Destination;
use super::storage::Found;
use super::watcher::OwnChange;
use super::{LocatedNode, NewFile, NodeEntry, NodeId, Tree};
use crate::guard::PathChange;
use crate::journal::{FoundFile, NameChange};
use crate::name::Name;
use crate::overlay::{Overlay, join};
use crate::{Operation, Result, git_objects};

/// What a request does to a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// It creates or changes a file there, or replaces one.
    Write,
    MakeFolder,
    /// It removes a file, or moves a file or a folder away.
    Remove,
    RemoveFolder,
}

impl Effect {
    fn is_removal(self) -> bool {
        matches!(self, Self::Remove | Self::RemoveFolder)
    }

    fn at(self, path: &Path) -> PathChange<'_> {
        let is_bare_folder = matches!(self, Self::MakeFolder | Self::RemoveFolder);
        PathChange { path, is_removal: self.is_removal(), is_bare_folder }
    }
}

/// A name in a folder that has been located.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub folder: &'a LocatedNode,
    pub name: &'a Name,
}

impl Place<'_> {
    pub fn path(&self) -> PathBuf {
        self.folder.path.join(self.name.as_os_str())
    }

    pub fn key(&self) -> (NodeId, &Name) {
        (self.folder.id, self.name)
    }
}

impl Tree {
    /// Returns the share's overlay, if it is the one to take a change of `path`.
    pub(super) fn overlay_for(&mut self, share: usize, path: &Path, effect: Effect) -> Result<Option<Overlay>> {
        let Some(overlay) = self.shares[share].overlay.clone() else { return Ok(None) };
        let on_host = join(&self.shares[share].share.path, path);
        let is_taken = overlay.spec().is_fork()
            || overlay.covers(path, effect.is_removal())?
            || self.guard_of(share).is_some_and(|guard| guard.holds(effect.at(&on_host)));
        Ok(is_taken.then_some(overlay))
    }

    /// Checks with the guard that `overlay` may take a change of `path`.
    pub(super) fn check_overlay(&mut self, overlay: &Overlay, share: usize, path: &Path, effect: Effect) -> Result<()> {
        let root = self.shares[share].share.path.clone();
        let Some(guard) = self.guard_of(share) else { return Ok(()) };
        let lower =
            overlay.find_optional(path)?.and_then(|entry| entry.lower).map(|it| (join(&root, &it.path), it.stat));
        guard.check_overlay_change(effect.at(&join(&root, path)), lower.as_ref().map(|(path, _)| &**path))?;
        match lower {
            Some((lower, stat)) if stat.identity.is_folder() && effect == Effect::Remove => {
                guard.check_overlay_move(&lower)
            }
            _ => Ok(()),
        }
    }

    /// Does all that has to precede a change of `path` in `overlay`. `replacement` is a file that is renamed to `path`.
    fn prepare_overlay(
        &mut self,
        overlay: &Overlay,
        share: usize,
        path: &Path,
        replacement: Option<&Path>,
    ) -> Result<()> {
        if !overlay.spec().is_fork() {
            self.overlay_notes.note_held(share, path);
        }
        if let Some(git_folder) = overlay.take_over_repository(path, replacement)? {
            self.adopt_all_copies(share, &git_folder);
        }
        Ok(())
    }

    /// Runs `change`, which changes names in the folders of `places`, and journals it as `name_change`.
    fn change_names<T>(
        &mut self,
        overlay: &Overlay,
        places: &[Place<'_>],
        nodes: &[NodeId],
        name_change: NameChange<'_>,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let entries: Vec<_> = places.iter().map(Place::key).collect();
        // A folder's attributes are found by its path, which the node table does not have until afterwards.
        let is_file = |id: &NodeId| self.nodes.get(*id).is_ok_and(|node| !node.identity.is_folder());
        let files: Vec<_> = nodes.iter().copied().filter(is_file).collect();
        self.run_own_change(OwnChange { entries: &entries, nodes: &files, ..OwnChange::default() }, |tree| {
            let Some(journal) = &mut tree.journal else { return change() };
            let folders = places.iter().map(|place| FoundFile::in_view(overlay, &place.folder.path));
            let folders = folders.collect::<Result<Vec<_>>>()?;
            let folders: Vec<_> = folders.iter().map(|folder| (&*folder.path, &folder.stat)).collect();
            journal.record_name_change(&folders, name_change, change)
        })
    }

    /// Like [`Self::create`]. The layers and the guard have been asked.
    pub(super) fn create_in_overlay(
        &mut self,
        overlay: &Overlay,
        place: Place<'_>,
        new: &NewFile<'_>,
    ) -> Result<NodeEntry> {
        let path = place.path();
        let _lock = overlay.lock_for_change()?;
        self.prepare_overlay(overlay, place.folder.share, &path, None)?;
        self.make_room_for_writer();
        let recorded = overlay.journal_root().join(&path);
        let is_folder = matches!(new, NewFile::Folder(_));
        let name_change = NameChange::Create { path: &recorded, is_folder, original_inode: None };
        let create = || overlay.create_at(&path, |folder, name| make(folder, name, new));
        let writer = self.change_names(overlay, &[place], &[], name_change, create).map_err(eexist_to_estale)?;
        let entry = self.lookup_in(place.folder, place.name)?;
        self.note_created(entry.id, writer.as_ref())?;
        self.nodes.get_mut(entry.id)?.mode_set_by_guest = true;
        if let Some(writer) = writer {
            self.descriptors.add_writer(entry.id, Arc::new(writer));
        }
        Ok(entry)
    }

    /// Like [`Self::link`]. The layers have been asked.
    pub(super) fn link_in_overlay(
        &mut self,
        overlay: &Overlay,
        source: &LocatedNode,
        place: Place<'_>,
    ) -> Result<NodeEntry> {
        let (share, path) = (source.share, place.path());
        if source.stat.identity.is_folder() {
            return Err(Errno::PERM);
        }
        let _lock = overlay.lock_for_change()?;
        self.check_overlay(overlay, share, &source.path, Effect::Write)?;
        self.check_overlay(overlay, share, &path, Effect::Write)?;
        self.prepare_overlay(overlay, share, &path, None)?;
        self.copy_up_path(overlay, share, &source.path)?;
        let original = FoundFile::in_view(overlay, &source.path)?;
        let recorded = overlay.journal_root().join(&path);
        let name_change = NameChange::Link { source: original.file_ref(), path: &recorded };
        let link = || overlay.link_at(original.file.as_fd(), &path);
        self.change_names(overlay, &[place], &[source.id], name_change, link).map_err(eexist_to_estale)?;
        self.lookup_in(place.folder, place.name)
    }

    /// Like [`Self::remove`]. The layers and the guard have been asked.
    pub(super) fn remove_in_overlay(&mut self, overlay: &Overlay, place: Place<'_>, flags: AtFlags) -> Result<()> {
        let path = place.path();
        let _lock = overlay.lock_for_change()?;
        self.prepare_overlay(overlay, place.folder.share, &path, None)?;
        let victim = self.pin_before_unlink(place.folder.id, place.name);
        let present = FoundFile::in_view(overlay, &path)?;
        let remove = || overlay.remove_at(&path, flags);
        self.change_names(overlay, &[place], victim.as_slice(), NameChange::Remove(present.file_ref()), remove)?;
        self.note_unlinked(place.folder.id, place.name);
        self.note_hidden(victim);
        Ok(())
    }

    /// Notes that the overlay has taken a name from this node, although its file may still have that name on the host.
    fn note_hidden(&mut self, id: Option<NodeId>) {
        if let Some(Ok(node)) = id.map(|id| self.nodes.get_mut(id)) {
            node.is_hidden = node.names.is_empty() && node.storage != Storage::Upper;
        }
    }

    /// Like [`Self::rename`]. The layers and the guard have been asked.
    pub(super) fn rename_in_overlay(
        &mut self,
        overlay: &Overlay,
        from: Place<'_>,
        to: Place<'_>,
        flags: RenameFlags,
    ) -> Result<()> {
        let (share, old_path, new_path) = (from.folder.share, from.path(), to.path());
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let _lock = overlay.lock_for_change()?;
        let source = overlay.find(&old_path)?;
        if let Some(target) = overlay.find_optional(&new_path)? {
            if flags.contains(RenameFlags::NOREPLACE) {
                return Err(Errno::EXIST);
            }
            if target.stat.identity == source.stat.identity {
                return Ok(());
            }
        }
        self.check_index_is_current(overlay, share, &new_path)?;
        self.prepare_overlay(overlay, share, &new_path, Some(&old_path))?;
        self.copy_up_path(overlay, share, &old_path)?;
        if is_exchange {
            self.copy_up_path(overlay, share, &new_path)?;
        }
        let victim = self.pin_before_unlink(to.folder.id, to.name);
        let moved: Vec<_> = self.nodes.child(from.folder.id, from.name).into_iter().chain(victim).collect();
        let old = FoundFile::in_view(overlay, &old_path)?;
        let new = FoundFile::in_view(overlay, &new_path).ok();
        let recorded = overlay.journal_root().join(&new_path);
        let target = new.as_ref().map(FoundFile::file_ref);
        let name_change = NameChange::Rename { source: old.file_ref(), to: &recorded, target, is_exchange };
        self.change_names(overlay, &[from, to], &moved, name_change, || {
            overlay.rename_at(&old_path, &new_path, flags)
        })?;
        self.note_renamed(from.key(), to.key(), victim.filter(|_| is_exchange));
        self.note_hidden(victim);
        self.overlay_notes.note_index_version(overlay, share, &new_path, &old.stat);
        for path in [&new_path].into_iter().chain(is_exchange.then_some(&old_path)) {
            match (self.node_at(share, path), self.shares[share].find(path)) {
                (Some(id), Ok(found)) if overlay.spec().is_fork() => drop(self.watch(id, path, &found)),
                _ => self.adopt_all_copies(share, path),
            }
        }
        Ok(())
    }

    /// Copies up the file at `path`, with all its hard links in the share, and has its node adopt the copy.
    fn copy_up_path(&mut self, overlay: &Overlay, share: usize, path: &Path) -> Result<()> {
        self.prepare_overlay(overlay, share, path, None)?;
        let original = overlay.find(path)?;
        let Some(lower) = original.only_lower() else { return Ok(()) };
        let id = self.nodes.find(share, lower.stat.identity);
        let has_other_names = lower.stat.links > 1 && !original.is_folder() && !lower.is_snapshot;
        let mut others = Vec::new();
        if has_other_names && overlay.spec().is_fork() {
            others.extend(id.into_iter().flat_map(|id| self.nodes.paths(id)));
            others.extend(self.indexed_names(share, &lower.stat)?.iter().map(|name| overlay.path_in_view(name)));
        }
        let mut prepared = None;
        if lower.stat.identity.kind() == FileType::RegularFile {
            let destination = (Destination::Overlay(share), overlay.temporary_folder());
            prepared = self.prepared_copy((&lower.file, &lower.stat), destination, Overlay::fill_copy)?;
        }
        let copy = overlay.copy_up_using(path, prepared.as_deref().zip(Some(&lower.stat)))?.into_file()?;
        for other in self.writable_names(share, &lower.stat, others) {
            // A name that the guard protects keeps the original.
            if overlay.git_folder_of(&other).is_none()
                && self.check_overlay(overlay, share, &other, Effect::Write).is_ok()
            {
                overlay.copy_up_as_link(&other, copy.as_fd())?;
            }
        }
        let Some(id) = id.filter(|_| !original.is_folder()) else { return Ok(()) };
        let found = self.shares[share].find(path)?;
        // The original may stay in view under another name, and two files must not have one inode number.
        if has_other_names {
            self.adopt(id, path, &found)
        } else {
            self.adopt_copy(id, path, &found)
        }
        for name in self.nodes.paths(id).filter(|name| name != path).collect::<Vec<_>>() {
            self.refresh_name(share, &name);
        }
        Ok(())
    }

    /// Returns the upper file of a node whose content or attributes are about to change, after copying it up.
    /// Returns `None` if no overlay takes the change.
    pub(super) fn open_in_overlay(&mut self, id: NodeId) -> Result<Option<Arc<OwnedFd>>> {
        let share = self.nodes.get(id)?.share;
        let Some(overlay) = self.shares[share].overlay.clone() else { return Ok(None) };
        let found = match self.locate(id) {
            Ok(found) => found,
            Err(errno) => return self.open_deleted_in_overlay(&overlay, id, errno),
        };
        if self.overlay_for(share, &found.path, Effect::Write)?.is_none() {
            return Ok(None);
        }
        self.shares[share].permits(Operation::Modify(&found.path))?;
        let _lock = overlay.lock_for_change()?;
        self.check_overlay(&overlay, share, &found.path, Effect::Write)?;
        self.copy_up_path(&overlay, share, &found.path)?;
        // Another process may have copied it up first.
        let found = self.locate(id)?;
        overlay.copy_up_for_attributes(&found.path).map(Some)
    }

    /// Like [`Self::open_in_overlay`], for a node that has no name in the view, for the reason `errno`.
    fn open_deleted_in_overlay(&mut self, overlay: &Overlay, id: NodeId, errno: Errno) -> Result<Option<Arc<OwnedFd>>> {
        let node = self.nodes.get(id)?;
        let (share, storage, is_hidden) = (node.share, node.storage, node.is_hidden);
        if storage == Storage::Host && !is_hidden && !overlay.spec().is_fork() {
            return Ok(None);
        }
        let file = self.descriptors.pinned(id).ok_or(errno)?.file;
        self.shares[share].permits(Operation::Modify(Path::new("")))?;
        let stat = self.shares[share].stat(&file)?;
        if storage == Storage::Upper && (stat.links == 0 || self.nodes.get(id)?.unlinked_by_guest) {
            overlay.note_own_change();
            return Ok(Some(file));
        }
        if stat.identity.is_folder() || (stat.links > 0 && !is_hidden) {
            return Err(errno);
        }
        if self.check_read(id)?.is_some() {
            return Err(Errno::ACCESS);
        }
        let file = Arc::new(overlay.copy_deleted(file.as_fd(), &stat)?);
        let copy = Found { stat: self.shares[share].stat(&file)?, file: file.clone(), entry: None };
        self.adopt_copy(id, Path::new(""), &copy);
        self.descriptors.keep_deleted(id);
        self.nodes.get_mut(id)?.storage = Storage::Upper;
        Ok(Some(file))
    }

    /// Returns whether a change of a node's attributes is left out in a fork. `is_times_only` says what it changes.
    ///
    /// The root folder keeps the user's. Git touches an object to protect it from `gc`, which is not worth a copy.
    pub(super) fn skips_attribute_change(&mut self, id: NodeId, is_times_only: bool) -> Result<bool> {
        let node = self.nodes.get(id)?;
        let share = node.share;
        let Some(overlay) = self.shares[share].fork().cloned() else { return Ok(false) };
        let Some(path) = self.nodes.paths(id).next() else { return Ok(false) };
        let is_shared_object = is_times_only
            && node.storage != Storage::Upper
            && node.identity.kind() == FileType::RegularFile
            && overlay.git_folder_of(&path).is_some()
            && git_objects::split(&path).is_some();
        if !node.is_share_root && !is_shared_object {
            return Ok(false);
        }
        self.shares[share].permits(Operation::Modify(&path))?;
        if is_shared_object {
            self.prepare_overlay(&overlay, share, &path, None)?;
        }
        Ok(true)
    }
}
