//! Finds the host's changes where inotify cannot, by comparing known nodes with their stamps.
//!
//! Each difference becomes the event that it would have caused, and is then reported like any other.

use rustix::fs::inotify::ReadFlags;

use super::watcher::{OwnChange, PendingEvents};
use super::{Degraded, NodeId, Tree};
use crate::host::Stat;
use crate::name::Name;

impl Tree {
    pub(super) fn is_strict(&self) -> bool {
        self.watcher.degraded.contains(&Degraded::Strict)
    }

    /// Polls every folder that the guest knows, and with it every known file.
    pub(super) fn poll_all_folders(&mut self) {
        let is_folder = |id: &NodeId| self.nodes.get(*id).is_ok_and(|node| node.identity.is_folder());
        let folders: Vec<_> = self.nodes.ids().filter(is_folder).collect();
        for id in folders {
            self.poll(id);
        }
    }

    /// Polls the nodes that could not get an inotify watch.
    pub(super) fn poll_unwatched(&mut self) {
        let unwatched: Vec<_> = self.watcher.polled.iter().copied().collect();
        for id in unwatched {
            self.poll(id);
        }
    }

    /// Compares a node with the host. For a folder, it also compares each name that the guest has cached.
    fn poll(&mut self, id: NodeId) {
        let Ok(found) = self.locate(id) else { return };
        let Ok(node) = self.nodes.get(id) else { return };
        let mut events = Vec::new();
        if let Some(flags) = self.event_for_difference(id, &found.stat) {
            events.push((None, flags));
        }
        for (name, cached) in &node.children {
            let cached = cached.and_then(|child| Some((child, self.nodes.get(child).ok()?.identity)));
            let flags = match (cached, self.shown_entry(&found, name)) {
                (None, None) => None,
                (Some((child, identity)), Some(now)) if identity == now.identity => {
                    self.event_for_difference(child, &now)
                }
                (_, Some(_)) => Some(ReadFlags::CREATE),
                (Some(_), None) => Some(ReadFlags::DELETE),
            };
            if let Some(flags) = flags {
                events.push((Some(name.clone()), flags));
            }
        }
        for (name, flags) in events {
            self.add_event(id, name, flags);
        }
    }

    pub(super) fn add_event(&mut self, id: NodeId, name: Option<Name>, flags: ReadFlags) {
        self.watcher.pending.entry((id, name)).or_insert(PendingEvents { first: flags, all: flags }).all |= flags;
    }

    /// Returns the event that would explain how a node differs from its stamp. An empty event only asks for a refresh.
    fn event_for_difference(&self, id: NodeId, now: &Stat) -> Option<ReadFlags> {
        let node = self.nodes.get(id).ok()?;
        if node.stamp == now.stamp {
            return node.stamp_is_racy.then(ReadFlags::empty);
        }
        Some(match (node.identity.is_folder(), node.stamp.content_differs(&now.stamp)) {
            (true, _) => ReadFlags::empty(),
            (false, true) => ReadFlags::MODIFY,
            (false, false) => ReadFlags::ATTRIB,
        })
    }

    /// Polls the nodes that `own` is about to restamp, since that would hide an earlier change by the host.
    pub(super) fn poll_before_own_change(&mut self, own: OwnChange<'_>) {
        if self.watcher.polled.is_empty() && !self.watcher.lost_events && !self.is_strict() {
            return;
        }
        for id in restamped_nodes(own) {
            if let Ok(now) = self.stat(id)
                && self.nodes.get(id).is_ok_and(|node| node.stamp != now.stamp)
                && let Some(flags) = self.event_for_difference(id, &now)
            {
                self.add_event(id, None, flags);
            }
        }
    }

    /// Takes the new stamps of the nodes that `own` has changed, and passes them to the guard and the journal.
    pub(super) fn restamp_after_own_change(&mut self, own: OwnChange<'_>) {
        for id in restamped_nodes(own) {
            if let Ok(now) = self.stat(id)
                && let Ok(node) = self.nodes.get_mut(id)
            {
                node.restamp(now.stamp);
                if let Some(guard) = &mut self.guard {
                    guard.note_own_change(&now);
                }
                if let Some(journal) = &mut self.journal {
                    journal.note_changed(&now);
                }
            }
        }
    }
}

/// Returns the nodes whose stamps `own` changes: the files themselves, and the folders of its entries.
fn restamped_nodes(own: OwnChange<'_>) -> impl Iterator<Item = NodeId> {
    own.nodes.iter().copied().chain(own.entries.iter().map(|(folder, _)| *folder))
}
