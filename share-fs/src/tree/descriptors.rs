//! A bounded cache of host descriptors.
//!
//! The guest never tells us that it opens a file. So we pin the files that it has lately seen, which keeps them
//! usable after someone deletes or replaces them, as an open file would be.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::NodeId;

#[derive(Clone)]
pub(super) struct Pin {
    pub file: Arc<OwnedFd>,
    /// Otherwise the descriptor only names the file.
    pub readable: bool,
}

pub(super) struct Descriptors {
    /// A quarter of the budget: each map below holds at most so many.
    quarter: usize,
    /// When `recent` is full it replaces `older`: least-recently-used eviction without a list.
    recent: HashMap<NodeId, Pin>,
    older: HashMap<NodeId, Pin>,
    /// Deleted files, which could never be opened again.
    deleted: HashMap<NodeId, Pin>,
    /// Held only briefly: the host cannot execute a file that is open for writing.
    writers: HashMap<NodeId, Arc<OwnedFd>>,
}

impl Descriptors {
    pub fn new(budget: usize) -> Self {
        let (recent, older, deleted, writers) = Default::default();
        Self { quarter: (budget / 4).max(1), recent, older, deleted, writers }
    }

    pub fn pinned(&mut self, id: NodeId) -> Option<Pin> {
        if let Some(pin) = self.recent.get(&id).or_else(|| self.deleted.get(&id)) {
            return Some(pin.clone());
        }
        let pin = self.older.remove(&id)?;
        self.pin(id, pin.clone());
        Some(pin)
    }

    pub fn pin(&mut self, id: NodeId, pin: Pin) {
        if let Some(held) = self.deleted.get_mut(&id) {
            *held = pin;
            return;
        }
        self.older.remove(&id);
        if self.recent.len() >= self.quarter {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(id, pin);
    }

    pub fn keep_deleted(&mut self, id: NodeId) {
        if self.deleted.len() < self.quarter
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
        self.writers.len() < self.quarter.min(64)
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
