//! Works out what the guest must refresh after the host changed a share.
//!
//! Events say where to look. Where there are none to be had, known nodes are compared with their stamps, and each
//! difference becomes the event that it would have caused.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::FileType;
use rustix::fs::inotify::ReadFlags;
use serde::{Deserialize, Serialize};

use super::watcher::{ENTRY_EVENTS, Events, Own};
use super::{Degraded, Located, NodeId, Tree};
use crate::host::{Stamp, Stat};
use crate::name::Name;

/// The kinds of file that take different calls to create or remove.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum FileKind {
    File,
    Folder,
    Symlink,
    Other,
}

/// What happened at a path. Changes of one path are to be applied in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ChangeKind {
    /// The name is gone, or names another file now.
    Removed(FileKind),
    /// The name is new, or names another file now.
    Created(FileKind),
    /// The cached attributes and content or listing may be out of date.
    Stale,
    /// The file was written.
    Written,
    /// Its mode, owner, times or link count changed.
    Attributes,
}

/// One thing for the guest to refresh.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Change {
    /// The index of the share.
    pub share: usize,
    /// The path within it. A folder's sorts before those of its entries.
    pub path: Vec<u8>,
    /// What happened.
    pub kind: ChangeKind,
    /// Whether this contradicts something that the guest was told, as opposed to only being news.
    pub contradicts: bool,
}

impl Change {
    fn new(share: usize, path: PathBuf, kind: ChangeKind, contradicts: bool) -> Self {
        Self { share, path: path.into_os_string().into_vec(), kind, contradicts }
    }
}

fn file_kind(kind: FileType) -> FileKind {
    match kind {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Folder,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

impl Tree {
    pub fn degraded(&self) -> impl Iterator<Item = Degraded> {
        self.watcher.degraded.iter().copied()
    }

    pub fn take_changes(&mut self, poll: bool) -> Vec<Change> {
        if let Some(guard) = self.guard.as_mut().filter(|_| poll) {
            guard.expire();
        }
        // It is large, so it is not kept from one call to the next.
        self.link_survey.take_if(|_| poll);
        self.watcher.drain(&self.nodes, Own::default());
        let everything = std::mem::take(&mut self.watcher.lost_events) || (poll && self.is_strict());
        let suspects: Vec<_> = match (everything, poll) {
            (true, _) => {
                self.nodes.ids().filter(|id| self.nodes.get(*id).is_ok_and(|node| node.identity.is_folder())).collect()
            }
            (false, true) => self.watcher.polled.iter().copied().collect(),
            (false, false) => Vec::new(),
        };
        for id in suspects {
            self.poll(id);
        }

        let mut pending: Vec<_> = self.watcher.pending.drain().collect();
        pending.sort_by(|a, b| a.0.cmp(&b.0));
        let mut changes = Vec::new();
        for group in pending.chunk_by(|a, b| a.0.0 == b.0.0) {
            let watched = group[0].0.0;
            match self.locate(watched) {
                Ok(found) => self.resolve(&found, group, &mut changes),
                Err(_) => self.retire_unreachable(watched),
            }
        }
        changes.sort();
        changes.dedup();
        changes
    }

    /// With no path to refresh it by, make sure that the guest's cache of it is never used again.
    fn retire_unreachable(&mut self, id: NodeId) {
        let children = self.nodes.get(id).into_iter().flat_map(|node| node.children.values().flatten().copied());
        for id in children.chain([id]).collect::<Vec<_>>() {
            self.nodes.retire(id);
        }
    }

    fn resolve(&mut self, watched: &Located, events: &[((NodeId, Option<Name>), Events)], changes: &mut Vec<Change>) {
        for ((_, name), events) in events {
            match name {
                None => self.resolve_node(watched.id, watched.path.clone(), &watched.stat, events.all, changes),
                Some(name) => self.resolve_entry(watched, name, *events, changes),
            }
        }
        if events.iter().any(|(_, events)| events.all.intersects(ENTRY_EVENTS)) {
            self.resolve_node(watched.id, watched.path.clone(), &watched.stat, ReadFlags::empty(), changes);
        }
    }

    fn resolve_entry(&mut self, folder: &Located, name: &Name, events: Events, changes: &mut Vec<Change>) {
        let Ok(parent) = self.nodes.get(folder.id) else { return };
        let path = folder.path.join(name.as_os_str());
        let (listed, told) = (parent.listed, parent.children.get(name).copied());
        let old = told.flatten().and_then(|id| Some((id, self.nodes.get(id).ok()?.identity)));
        let now = self.shown_entry(folder, name);
        let is_same = old.zip(now).is_some_and(|((_, identity), stat)| identity == stat.identity);
        let mut report = |kind, contradicts| changes.push(Change::new(folder.share, path.clone(), kind, contradicts));

        let existed = !events.first.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        match old {
            Some((_, identity)) if !is_same => report(ChangeKind::Removed(file_kind(identity.kind())), true),
            None if now.is_none() && existed && events.all.intersects(ENTRY_EVENTS) => {
                let is_folder = events.first.contains(ReadFlags::ISDIR);
                let mode = if is_folder { libc::S_IFDIR } else { libc::S_IFREG } | 0o755;
                // The guest must not learn of names that a layer hides.
                if self.shares[folder.share].share.layers.iter().all(|layer| layer.shows(&path, mode)) {
                    report(ChangeKind::Removed(file_kind(FileType::from_raw_mode(mode))), listed && told.is_none());
                }
            }
            _ => {}
        }
        let appeared = events.all.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        if let Some(stat) = now.filter(|_| appeared || (told.is_some() && !is_same)) {
            report(ChangeKind::Created(file_kind(stat.identity.kind())), !is_same && (listed || told.is_some()));
        }
        if !is_same {
            self.note_replaced(folder.id, name, None);
            self.nodes.detach(folder.id, name);
        }

        let Some(stat) = now else { return };
        match self.nodes.find(folder.share, stat.identity).or(old.filter(|_| is_same).map(|(id, _)| id)) {
            Some(id) => self.resolve_node(id, path, &stat, events.all, changes),
            // Nothing is cached, but a watcher of the folder wants to know.
            None if events.all.contains(ReadFlags::MODIFY) => report(ChangeKind::Written, false),
            None => {}
        }
    }

    fn resolve_node(&mut self, id: NodeId, path: PathBuf, stat: &Stat, events: ReadFlags, changes: &mut Vec<Change>) {
        let Ok(node) = self.nodes.get_mut(id) else { return };
        let is_folder = node.identity.is_folder();
        let is_rewritten = content_differs(node.stamp, stat.stamp) && !is_folder;
        // A new hard link, as package managers make to their caches, changes nothing that a reader could see.
        let contradicts =
            is_rewritten || node.stamp.permissions != stat.stamp.permissions || events.contains(ReadFlags::MODIFY);
        let mut report = |kind| changes.push(Change::new(node.share, path.clone(), kind, contradicts));
        report(ChangeKind::Stale);
        if events.contains(ReadFlags::MODIFY) || (is_rewritten && !events.contains(ReadFlags::ATTRIB)) {
            report(ChangeKind::Written);
        } else if events.contains(ReadFlags::ATTRIB) {
            report(ChangeKind::Attributes);
        }
        node.restamp(stat.stamp);
    }

    fn is_strict(&self) -> bool {
        self.watcher.degraded.contains(&Degraded::Strict)
    }

    /// Compares a node, and all that the guest knows of a folder's entries, with the host.
    fn poll(&mut self, id: NodeId) {
        let Ok(found) = self.locate(id) else { return };
        let Ok(node) = self.nodes.get(id) else { return };
        let mut events = Vec::new();
        events.extend(self.difference(id, &found.stat).map(|flags| (None, flags)));
        for (name, told) in &node.children {
            let told = told.and_then(|child| Some((child, self.nodes.get(child).ok()?.identity)));
            let flags = match (told, self.shown_entry(&found, name)) {
                (None, None) => None,
                (Some((child, identity)), Some(now)) if identity == now.identity => self.difference(child, &now),
                (_, Some(_)) => Some(ReadFlags::CREATE),
                (Some(_), None) => Some(ReadFlags::DELETE),
            };
            events.extend(flags.map(|flags| (Some(name.clone()), flags)));
        }
        for (name, flags) in events {
            self.add_event(id, name, flags);
        }
    }

    fn add_event(&mut self, id: NodeId, name: Option<Name>, flags: ReadFlags) {
        self.watcher.pending.entry((id, name)).or_insert(Events { first: flags, all: flags }).all |= flags;
    }

    /// The event that would explain how the node differs from its stamp. An empty one only asks for a refresh.
    fn difference(&self, id: NodeId, now: &Stat) -> Option<ReadFlags> {
        let node = self.nodes.get(id).ok()?;
        if node.stamp == now.stamp {
            return node.stamp_is_racy.then(ReadFlags::empty);
        }
        Some(match (node.identity.is_folder(), content_differs(node.stamp, now.stamp)) {
            (true, _) => ReadFlags::empty(),
            (false, true) => ReadFlags::MODIFY,
            (false, false) => ReadFlags::ATTRIB,
        })
    }

    /// Our own change is about to move these stamps, which would cover up an earlier one by the host.
    pub(super) fn poll_before_own_change(&mut self, own: Own<'_>) {
        if self.watcher.polled.is_empty() && !self.watcher.lost_events && !self.is_strict() {
            return;
        }
        for id in stamped_by(own) {
            if let Ok(now) = self.stat(id)
                && self.nodes.get(id).is_ok_and(|node| node.stamp != now.stamp)
                && let Some(flags) = self.difference(id, &now)
            {
                self.add_event(id, None, flags);
            }
        }
    }

    pub(super) fn restamp_after_own_change(&mut self, own: Own<'_>) {
        for id in stamped_by(own) {
            if let Ok(now) = self.stat(id)
                && let Ok(node) = self.nodes.get_mut(id)
            {
                node.restamp(now.stamp);
                if let Some(guard) = &mut self.guard {
                    guard.note_own_change(&now);
                }
                self.journal.iter_mut().for_each(|journal| journal.note_changed(&now));
            }
        }
    }
}

fn stamped_by(own: Own<'_>) -> impl Iterator<Item = NodeId> {
    own.nodes.iter().copied().chain(own.entries.iter().map(|(folder, _)| *folder))
}

fn content_differs(old: Stamp, new: Stamp) -> bool {
    (old.size, old.modified) != (new.size, new.modified)
}
