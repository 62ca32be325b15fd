//! Turns the pending inotify events into the list of what the guest must refresh.
//!
//! An event only says where to look. What has changed is found by comparing the host's file with the node table.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::FileType;
use rustix::fs::inotify::ReadFlags;
use serde::{Deserialize, Serialize};

use super::watcher::{ENTRY_EVENTS, OwnChange, PendingEvents};
use super::{Degraded, LocatedNode, NodeId, Tree};
use crate::host::Stat;
use crate::name::Name;

/// The kinds of file that take different system calls to create or remove.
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
pub enum HostChangeKind {
    /// The name is gone, or refers to another file.
    Removed(FileKind),
    /// The name is new, or refers to another file.
    Created(FileKind),
    /// The cached attributes and content or listing may be out of date.
    Stale,
    /// The file was written.
    Written,
    /// Its mode, owner, times or link count changed.
    Attributes,
}

/// A change that the host has made to a share, which the guest must refresh.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostChange {
    /// The index of the share.
    pub share: usize,
    /// The path within the share. A folder's path sorts before those of its entries.
    pub path: Vec<u8>,
    /// What happened.
    pub kind: HostChangeKind,
    /// Whether the change contradicts something that the guest has cached, as opposed to only being new to it.
    pub contradicts: bool,
}

impl HostChange {
    fn new(share: usize, path: PathBuf, kind: HostChangeKind, contradicts: bool) -> Self {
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

    /// Implements [`crate::Server::take_changes`].
    pub fn take_changes(&mut self, poll: bool) -> Vec<HostChange> {
        if poll {
            if let Some(guard) = &mut self.guard {
                guard.invalidate();
            }
            // The index is large, so it is not kept from one call to the next.
            self.hard_link_index = None;
        }
        self.catch_up_with_overlays();
        if poll {
            self.review_held();
        }
        self.watcher.drain(&self.nodes, OwnChange::default());
        if std::mem::take(&mut self.watcher.lost_events) || (poll && self.is_strict()) {
            self.poll_all_folders();
        } else if poll {
            self.poll_unwatched();
        }
        self.review_secrets();

        let mut changes = self.report_pending();
        // A folder may just have entered or left a layer of an overlay, and with it anything below it.
        if std::mem::take(&mut self.watcher.lost_events) {
            self.poll_all_folders();
            changes.extend(self.report_pending());
        }
        changes.sort();
        changes.dedup();
        changes
    }

    /// Returns the changes that follow from the pending events.
    fn report_pending(&mut self) -> Vec<HostChange> {
        let mut pending: Vec<_> = self.watcher.pending.drain().collect();
        pending.sort_by(|a, b| a.0.cmp(&b.0));
        let mut changes = Vec::new();
        // Each group holds the events of one watched node.
        for group in pending.chunk_by(|a, b| a.0.0 == b.0.0) {
            let watched = group[0].0.0;
            match self.locate(watched) {
                Ok(found) => self.report_events(&found, group, &mut changes),
                Err(_) => self.retire_unreachable(watched),
            }
        }
        changes
    }

    /// Retires a node that no path leads to, and its children.
    /// The guest cannot refresh them, so it must not reuse what it has cached.
    fn retire_unreachable(&mut self, id: NodeId) {
        let children = self.nodes.get(id).into_iter().flat_map(|node| node.children.values().flatten().copied());
        for id in children.chain([id]).collect::<Vec<_>>() {
            self.nodes.retire(id);
        }
    }

    /// Adds the changes that follow from all pending events of one watched node.
    fn report_events(
        &mut self,
        watched: &LocatedNode,
        events: &[((NodeId, Option<Name>), PendingEvents)],
        changes: &mut Vec<HostChange>,
    ) {
        for ((_, name), events) in events {
            match name {
                None => self.report_node(watched.id, watched.path.clone(), &watched.stat, events.all, changes),
                Some(name) => self.report_entry(watched, name, *events, changes),
            }
        }
        if events.iter().any(|(_, events)| events.all.intersects(ENTRY_EVENTS)) {
            self.report_node(watched.id, watched.path.clone(), &watched.stat, ReadFlags::empty(), changes);
        }
    }

    /// Adds the changes that follow from the events about `name` in `folder`, and updates the node table.
    fn report_entry(
        &mut self,
        folder: &LocatedNode,
        name: &Name,
        events: PendingEvents,
        changes: &mut Vec<HostChange>,
    ) {
        let Ok(parent) = self.nodes.get(folder.id) else { return };
        let path = folder.path.join(name.as_os_str());
        let is_listed = parent.listed;
        // `Some(None)` means that the guest has cached the name as absent.
        let cached = parent.children.get(name).copied();
        if let Some(id) = cached.flatten().filter(|_| self.shares[folder.share].overlay.is_some())
            && let Ok(found) = self.shares[folder.share].find_in(folder, name)
        {
            self.follow(id, &path, &found);
        }
        let old = cached.flatten().and_then(|id| Some((id, self.nodes.get(id).ok()?.identity)));
        let current = self.shown_entry(folder, name);
        let is_same = old.zip(current).is_some_and(|((_, identity), stat)| identity == stat.identity);
        let mut report =
            |kind, contradicts| changes.push(HostChange::new(folder.share, path.clone(), kind, contradicts));

        let existed = !events.first.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        match old {
            Some((_, identity)) if !is_same => report(HostChangeKind::Removed(file_kind(identity.kind())), true),
            None if current.is_none() && existed && events.all.intersects(ENTRY_EVENTS) => {
                let is_folder = events.first.contains(ReadFlags::ISDIR);
                let mode = if is_folder { libc::S_IFDIR } else { libc::S_IFREG } | 0o755;
                // The guest must not learn of names that a layer hides.
                if self.shares[folder.share].share.layers.iter().all(|layer| layer.shows(&path, mode)) {
                    let contradicts = is_listed && cached.is_none();
                    report(HostChangeKind::Removed(file_kind(FileType::from_raw_mode(mode))), contradicts);
                }
            }
            _ => {}
        }
        let appeared = events.all.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        if let Some(stat) = current
            && (appeared || (cached.is_some() && !is_same))
        {
            let contradicts = !is_same && (is_listed || cached.is_some());
            report(HostChangeKind::Created(file_kind(stat.identity.kind())), contradicts);
        }
        if !is_same {
            self.note_replaced(folder.id, name, None);
            self.nodes.detach(folder.id, name);
        }

        let Some(stat) = current else { return };
        let kept_node = old.filter(|_| is_same).map(|(id, _)| id);
        match self.nodes.find(folder.share, stat.identity).or(kept_node) {
            Some(id) => self.report_node(id, path, &stat, events.all, changes),
            // The guest has nothing cached, but a program there may be watching the folder.
            None if events.all.contains(ReadFlags::MODIFY) => report(HostChangeKind::Written, false),
            None => {}
        }
    }

    /// Adds the changes to a known node's content and attributes, and takes its new stamp.
    fn report_node(
        &mut self,
        id: NodeId,
        path: PathBuf,
        stat: &Stat,
        events: ReadFlags,
        changes: &mut Vec<HostChange>,
    ) {
        let Ok(node) = self.nodes.get_mut(id) else { return };
        let is_folder = node.identity.is_folder();
        let is_rewritten = node.stamp.content_differs(&stat.stamp) && !is_folder;
        // The change time alone does not count. It moves when a package manager makes a hard link to its cache, which
        // changes nothing that a reader could see.
        let contradicts =
            is_rewritten || node.stamp.permissions != stat.stamp.permissions || events.contains(ReadFlags::MODIFY);
        let mut report = |kind| changes.push(HostChange::new(node.share, path.clone(), kind, contradicts));
        report(HostChangeKind::Stale);
        if events.contains(ReadFlags::MODIFY) || (is_rewritten && !events.contains(ReadFlags::ATTRIB)) {
            report(HostChangeKind::Written);
        } else if events.contains(ReadFlags::ATTRIB) {
            report(HostChangeKind::Attributes);
        }
        node.restamp(stat.stamp);
    }
}
