//! Finds a share's files, through its overlay if it has one, and keeps nodes attached to them as they move between layers.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::inotify::ReadFlags;
use rustix::io::Errno;

use super::descriptors::PinnedFd;
use super::nodes::Storage;
use super::{LocatedNode, NodeId, OpenShare, Tree};
use crate::Result;
use crate::host::{self, Stat};
use crate::name::Name;
use crate::overlay::{Entry, Overlay};

/// A file that has just been found in a share.
pub(super) struct Found {
    /// An `O_PATH` descriptor. For a folder that is in both layers of an overlay, it is the lower one.
    pub file: Arc<OwnedFd>,
    pub stat: Stat,
    /// What the overlay has there, unless it was not consulted because it is empty.
    pub entry: Option<Box<Entry>>,
}

impl Found {
    fn in_view(entry: Entry) -> Result<Self> {
        let file = entry.lower.as_ref().map(|lower| &lower.file).or(entry.upper.as_ref().map(|upper| &upper.file));
        Ok(Self { file: file.ok_or(Errno::NOENT)?.clone(), stat: entry.stat, entry: Some(entry.into()) })
    }

    pub fn storage(&self) -> Storage {
        match self.entry.as_deref() {
            Some(Entry { lower: None, .. }) => Storage::Upper,
            Some(Entry { lower: Some(lower), .. }) if lower.is_snapshot => Storage::Snapshot,
            Some(Entry { upper: Some(_), .. }) => Storage::Merged,
            _ => Storage::Host,
        }
    }
}

impl OpenShare {
    /// Returns the overlay, unless there is none or its view equals the share's folder.
    pub(super) fn used_overlay(&self) -> Option<&Overlay> {
        self.overlay.as_ref().filter(|overlay| !overlay.is_empty())
    }

    pub(super) fn fork(&self) -> Option<&Overlay> {
        self.overlay.as_ref().filter(|overlay| overlay.spec().is_fork())
    }

    /// Finds the file at `path`, whether or not the layers show it.
    pub(super) fn find(&self, path: &Path) -> Result<Found> {
        match self.used_overlay() {
            Some(overlay) => self.unless_hidden(path, overlay.find(path)?),
            None => self.on_host(host::open_beneath(self.root.as_fd(), path)?),
        }
    }

    /// Like [`Self::find`], for `name` in a folder that has been located already.
    pub(super) fn find_in(&self, folder: &LocatedNode, name: &Name) -> Result<Found> {
        let Some(overlay) = self.used_overlay() else {
            return self.on_host(host::open_beneath(folder.file.as_fd(), Path::new(name.as_os_str()))?);
        };
        let path = folder.path.join(name.as_os_str());
        // The folder may have been copied up since it was located, but only by a change of ours.
        let has_no_upper = folder.entry.as_ref().is_some_and(|it| it.upper.is_none()) && !overlay.has_own_changes();
        self.unless_hidden(&path, if has_no_upper { overlay.find_below_lower(&path) } else { overlay.find(&path) }?)
    }

    fn on_host(&self, file: OwnedFd) -> Result<Found> {
        Ok(Found { stat: self.stat(&file)?, file: file.into(), entry: None })
    }

    /// Fails if the view shows a lower file from elsewhere, and the layers hide it there.
    fn unless_hidden(&self, path: &Path, entry: Entry) -> Result<Found> {
        match &entry.lower {
            Some(lower) if lower.path != path && !self.shows(&lower.path, &lower.stat) => Err(Errno::NOENT),
            _ => Found::in_view(entry),
        }
    }
}

impl Tree {
    /// Returns whether `found`, which is at `path`, is the file of the node `id`.
    ///
    /// It may have another identity than the node, if it has entered or left a layer of the overlay. The node then
    /// adopts it, so that the guest's open files and working folders stay valid.
    pub(super) fn follow(&mut self, id: NodeId, path: &Path, found: &Found) -> bool {
        let Ok(node) = self.nodes.get_mut(id) else { return false };
        let (identity, storage, share) = (node.identity, node.storage, node.share);
        if identity == found.stat.identity {
            node.storage = found.storage();
            return true;
        }
        let Some(overlay) = &self.shares[share].overlay else { return false };
        let is_same = match found.storage() {
            _ if identity.kind != found.stat.identity.kind => false,
            now if identity.is_folder() => storage != Storage::Host || now != Storage::Host,
            now => storage != Storage::Upper && now == Storage::Upper && overlay.has_replaced(path, identity.inode),
        };
        if !is_same || self.nodes.paths(id).next().is_none_or(|newest| newest != path) {
            return false;
        }
        self.adopt(id, path, found);
        if identity.is_folder() {
            // Anything below it may be different now.
            self.watcher.lost_events = true;
        } else {
            self.add_event(id, None, ReadFlags::MODIFY);
        }
        true
    }

    /// Points a node at `found`, which has taken the place of its file at `path`.
    pub(super) fn adopt(&mut self, id: NodeId, path: &Path, found: &Found) {
        self.descriptors.close_writer(id);
        self.replace_file(id, found.stat.identity);
        self.secret_nodes.forget(id);
        self.descriptors.unpin(id);
        self.descriptors.pin(id, PinnedFd { file: found.file.clone(), readable: false });
        self.watcher.unwatch(id);
        if let Ok(node) = self.nodes.get_mut(id) {
            node.storage = found.storage();
            node.first_identity = None;
        }
        self.watch(id, path, found);
    }

    /// Like [`Self::adopt`], for a copy of the node's file. The guest keeps seeing the inode number of the original,
    /// since programs such as SQLite and `rm -r` stop if it changes under them.
    pub(super) fn adopt_copy(&mut self, id: NodeId, path: &Path, found: &Found) {
        let first = self.nodes.get(id).ok().map(|node| node.first_identity.unwrap_or(node.identity));
        self.adopt(id, path, found);
        if let Ok(node) = self.nodes.get_mut(id) {
            node.first_identity = first;
        }
    }

    /// Starts to follow the host's changes to a node, if it needs that. Returns whether a watch has just begun.
    pub(super) fn watch(&mut self, id: NodeId, path: &Path, found: &Found) -> bool {
        let Stat { identity, links, .. } = found.stat;
        // A file with several hard links needs its own watch, since it can be written through an unwatched folder.
        let needs_watch = matches!(found.storage(), Storage::Host | Storage::Merged)
            && (identity.is_folder() || (identity.kind() == rustix::fs::FileType::RegularFile && links > 1));
        let is_new = needs_watch && self.watcher.watch(id, found.file.as_fd(), identity.device);
        // No watch would report that the host has replaced a folder which the view shows somewhere else.
        let overlay = self.nodes.get(id).ok().and_then(|node| self.shares[node.share].fork());
        if identity.is_folder() && overlay.is_some_and(|overlay| overlay.is_redirected(path)) {
            self.watcher.polled.insert(id);
        }
        is_new
    }

    /// Returns the node that the guest has for `path`.
    pub(super) fn node_at(&self, share: usize, path: &Path) -> Option<NodeId> {
        let mut names = path.iter().map(|name| Name::new(name.as_encoded_bytes()).ok());
        names.try_fold(self.shares[share].root_node, |folder, name| self.nodes.child(folder, &name?))
    }

    /// Makes the guest look up `path` again.
    pub(super) fn refresh_name(&mut self, share: usize, path: &Path) {
        let folder = path.parent().and_then(|parent| self.node_at(share, parent));
        if let Some((folder, Ok(name))) = folder.zip(path.file_name().map(|name| Name::new(name.as_encoded_bytes()))) {
            self.add_event(folder, Some(name), ReadFlags::CREATE);
        }
    }

    /// Has the nodes at and below `path` adopt the copies that the overlay has just made of their files.
    pub(super) fn adopt_all_copies(&mut self, share: usize, path: &Path) {
        let mut pending = Vec::from_iter(self.node_at(share, path).map(|id| (id, path.to_owned())));
        let mut left = self.nodes.len();
        while let Some((id, path)) = pending.pop().filter(|_| left > 0) {
            left -= 1;
            let Ok(node) = self.nodes.get(id) else { continue };
            let children =
                node.children.iter().filter_map(|(name, child)| Some(((*child)?, path.join(name.as_os_str()))));
            pending.extend(children);
            let (identity, stamp) = (node.identity, node.stamp);
            match self.shares[share].find(&path) {
                Ok(found) if found.stat.identity == identity => drop(self.follow(id, &path, &found)),
                Ok(found) if identity.is_folder() && found.stat.identity.is_folder() => {
                    self.adopt_copy(id, &path, &found)
                }
                Ok(found) if identity.kind == found.stat.identity.kind && !stamp.content_differs(&found.stat.stamp) => {
                    self.adopt(id, &path, &found);
                }
                // The host has changed it since the guest last looked.
                _ => self.refresh_name(share, &path),
            }
        }
    }
}
