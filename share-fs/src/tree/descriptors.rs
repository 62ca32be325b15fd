//! A bounded cache of host descriptors.
//!
//! The guest never says that it opens a file. So the files that it has seen recently are pinned, which means that a
//! descriptor of each is kept. Like an open file, they then stay usable after someone deletes or replaces them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::NodeId;

/// The descriptor that pins a file.
#[derive(Clone)]
pub(super) struct PinnedFd {
    pub file: Arc<OwnedFd>,
    /// Whether it is open for reading. Otherwise it is an `O_PATH` descriptor.
    pub readable: bool,
}

/// The descriptors of pinned files, and of files that are being written.
pub(super) struct DescriptorCache {
    /// The most entries in each of the four maps, which is a quarter of the budget.
    map_capacity: usize,
    /// When `recent` is full it replaces `older`. That approximates least-recently-used eviction without a list.
    recent: HashMap<NodeId, PinnedFd>,
    older: HashMap<NodeId, PinnedFd>,
    /// Deleted files. They are not evicted, since they could never be opened again.
    deleted: HashMap<NodeId, PinnedFd>,
    /// Descriptors for writing.
    /// They are held only briefly, since the host cannot execute a file that is open for writing.
    writers: HashMap<NodeId, Arc<OwnedFd>>,
}

impl DescriptorCache {
    pub fn new(budget: usize) -> Self {
        Self {
            map_capacity: (budget / 4).max(1),
            recent: HashMap::new(),
            older: HashMap::new(),
            deleted: HashMap::new(),
            writers: HashMap::new(),
        }
    }

    /// Returns the node's descriptor if it has one, and marks it as recently used.
    pub fn pinned(&mut self, id: NodeId) -> Option<PinnedFd> {
        if let Some(pin) = self.recent.get(&id).or_else(|| self.deleted.get(&id)) {
            return Some(pin.clone());
        }
        let pin = self.older.remove(&id)?;
        self.pin(id, pin.clone());
        Some(pin)
    }

    pub fn pin(&mut self, id: NodeId, pin: PinnedFd) {
        if let Some(held) = self.deleted.get_mut(&id) {
            *held = pin;
            return;
        }
        self.older.remove(&id);
        if self.recent.len() >= self.map_capacity {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(id, pin);
    }

    /// Exempts a deleted file's descriptor from eviction, if there is room.
    pub fn keep_deleted(&mut self, id: NodeId) {
        if self.deleted.len() < self.map_capacity
            && let Some(pin) = self.recent.remove(&id).or_else(|| self.older.remove(&id))
        {
            self.deleted.insert(id, pin);
        }
    }

    pub fn unpin(&mut self, id: NodeId) {
        self.recent.remove(&id);
        self.older.remove(&id);
        self.deleted.remove(&id);
    }

    pub fn writer(&self, id: NodeId) -> Option<Arc<OwnedFd>> {
        self.writers.get(&id).cloned()
    }

    pub fn has_room_for_writer(&self) -> bool {
        self.writers.len() < self.map_capacity.min(64)
    }

    pub fn add_writer(&mut self, id: NodeId, file: Arc<OwnedFd>) {
        self.writers.insert(id, file);
    }

    pub fn written_nodes(&self) -> Vec<NodeId> {
        self.writers.keys().copied().collect()
    }

    pub fn close_writer(&mut self, id: NodeId) {
        self.writers.remove(&id);
    }
}
