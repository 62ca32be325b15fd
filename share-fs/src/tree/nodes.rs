//! The table of what the guest has cached: its nodes, their names, and the names that it knows to be absent.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use crate::Result;
use crate::host::{Identity, Stamp};
use crate::name::Name;

/// The number by which FUSE requests refer to a file.
pub(crate) type NodeId = u64;

/// Limits the table, so that a guest that never sends FORGET cannot exhaust the host's memory.
const MAX_NAMES: usize = 4_000_000;
const MAX_ABSENT_NAMES: usize = 100_000;
/// Limits the components of a path.
/// It also ends the walk around a cycle, which renames on the host can leave in the table.
const MAX_DEPTH: usize = 4096;
/// Two writes this close together can leave the same times on a file.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Where a node's file is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Storage {
    /// In the share's folder.
    Host,
    /// In the upper tree of the share's overlay.
    Upper,
    /// In both, which only a folder can be.
    Merged,
    /// In the overlay's snapshot of a git folder.
    Snapshot,
}

/// A file that the guest has looked up.
pub(super) struct Node {
    pub share: usize,
    pub identity: Identity,
    /// The identity whose inode number the guest sees, if the file is an overlay's copy of that one.
    pub first_identity: Option<Identity>,
    pub storage: Storage,
    /// Whether an overlay has removed its last known name, while the file itself stays on the host.
    pub is_hidden: bool,
    /// Whether the positions in this folder's current listing are an overlay's, and not the host's.
    pub has_overlay_listing: bool,
    /// The file's attributes when the guest was last brought up to date.
    pub stamp: Stamp,
    /// Whether the stamp was taken so soon after a change that a second change might not alter it.
    pub stamp_is_racy: bool,
    /// How many references the guest holds.
    lookups: u64,
    /// The parent and name of each known hard link, newest last. Empty for a share's root and for a deleted file.
    pub names: Vec<(NodeId, Name)>,
    pub is_share_root: bool,
    /// Whether the guest chose its mode. If so, it may hold the file open with rights that the mode does not give.
    pub mode_set_by_guest: bool,
    /// Whether the guest has removed its last known name.
    pub unlinked_by_guest: bool,
    /// Whether the guest has listed this folder.
    pub listed: bool,
    /// The names that the guest has looked up in this folder. `None` marks a name that it caches as absent.
    pub children: HashMap<Name, Option<NodeId>>,
}

impl Node {
    /// Stores a new stamp, and notes whether it is racy.
    pub fn restamp(&mut self, stamp: Stamp) {
        let changed = Duration::new(stamp.ctime.0.max(0).unsigned_abs(), stamp.ctime.1);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.stamp_is_racy = now.abs_diff(changed) < CLOCK_TICK;
        self.stamp = stamp;
    }
}

/// All nodes, by id and by the file that they stand for.
#[derive(Default)]
pub(super) struct NodeTable {
    by_id: HashMap<NodeId, Node>,
    by_identity: HashMap<(usize, Identity), NodeId>,
    /// How many ids have been issued.
    issued: u64,
    /// How many existing names, and how many absent ones, the table holds.
    names: usize,
    absent_names: usize,
}

impl NodeTable {
    /// Lower ids are reserved for the root folder and the replay's placeholders.
    const FIRST_ID: NodeId = 16;

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.by_id.get(&id).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.by_id.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.by_id.keys().copied()
    }

    pub fn find(&self, share: usize, identity: Identity) -> Option<NodeId> {
        self.by_identity.get(&(share, identity)).copied()
    }

    pub fn child(&self, parent: NodeId, name: &Name) -> Option<NodeId> {
        *self.by_id.get(&parent)?.children.get(name)?
    }

    /// Counts one more reference by the guest to the file, giving it an id if it has none.
    pub fn acquire(&mut self, share: usize, identity: Identity, stamp: Stamp) -> Result<NodeId> {
        if self.names >= MAX_NAMES || self.by_id.len() >= MAX_NAMES {
            return Err(Errno::NFILE);
        }
        let id = *self.by_identity.entry((share, identity)).or_insert_with(|| {
            self.issued += 1;
            Self::FIRST_ID + self.issued
        });
        let node = self.by_id.entry(id).or_insert_with(|| Node {
            share,
            identity,
            first_identity: None,
            storage: Storage::Host,
            is_hidden: false,
            has_overlay_listing: false,
            stamp,
            stamp_is_racy: false,
            lookups: 0,
            names: Vec::with_capacity(1),
            is_share_root: false,
            mode_set_by_guest: false,
            unlinked_by_guest: false,
            listed: false,
            children: HashMap::new(),
        });
        if node.lookups == 0 {
            node.restamp(stamp);
        }
        node.lookups = node.lookups.saturating_add(1);
        Ok(id)
    }

    /// Drops `lookups` references. Returns whether they were the last, so that the node has been removed.
    pub fn release(&mut self, id: NodeId, lookups: u64) -> bool {
        let Some(node) = self.by_id.get_mut(&id).filter(|node| !node.is_share_root) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        let names = node.names.clone();
        let child_names: Vec<_> = node.children.keys().map(|name| (id, name.clone())).collect();
        for (parent, name) in names.iter().chain(&child_names) {
            self.detach(*parent, name);
        }
        self.retire(id);
        self.by_id.remove(&id);
        true
    }

    /// Makes the next lookup of this file issue a new id, for which the guest has nothing cached.
    pub fn retire(&mut self, id: NodeId) {
        if let Some(key) = self.by_id.get(&id).map(|node| (node.share, node.identity))
            && self.by_identity.get(&key) == Some(&id)
        {
            self.by_identity.remove(&key);
        }
    }

    /// Points a node at the copy that has replaced its file. The guest keeps using the same id.
    pub fn set_identity(&mut self, id: NodeId, identity: Identity) {
        self.retire(id);
        if let Some(node) = self.by_id.get_mut(&id) {
            node.identity = identity;
            self.by_identity.insert((node.share, identity), id);
        }
    }

    /// Records that `name` in `parent` is the node `id`.
    pub fn attach(&mut self, parent: NodeId, name: &Name, id: NodeId) {
        if self.child(parent, name) == Some(id) {
            return;
        }
        self.detach(parent, name);
        if parent != id
            && let [Some(folder), Some(node)] = self.by_id.get_disjoint_mut([&parent, &id])
        {
            folder.children.insert(name.clone(), Some(id));
            node.names.push((parent, name.clone()));
            self.names += 1;
        }
    }

    /// Removes a name from the table, and returns the node that it had.
    pub fn detach(&mut self, parent: NodeId, name: &Name) -> Option<NodeId> {
        let Some(id) = self.by_id.get_mut(&parent)?.children.remove(name)? else {
            self.absent_names -= 1;
            return None;
        };
        self.names -= 1;
        self.by_id.get_mut(&id)?.names.retain(|(folder, own)| (*folder, own) != (parent, name));
        Some(id)
    }

    /// Records that a name is absent.
    /// Returns false if the table is full, and then the guest must not cache the absence.
    pub fn note_absent(&mut self, parent: NodeId, name: &Name) -> bool {
        self.detach(parent, name);
        let Some(folder) = self.by_id.get_mut(&parent).filter(|_| self.absent_names < MAX_ABSENT_NAMES) else {
            return false;
        };
        folder.children.insert(name.clone(), None);
        self.absent_names += 1;
        true
    }

    /// Returns the last known path of each of the node's names, relative to its share, newest first.
    pub fn paths(&self, id: NodeId) -> impl Iterator<Item = PathBuf> {
        let node = self.by_id.get(&id);
        let root = node.filter(|node| node.is_share_root).map(|_| PathBuf::new());
        let names = node.into_iter().flat_map(|node| node.names.iter().rev());
        root.into_iter().chain(names.filter_map(|(parent, name)| self.path_of_entry(*parent, name)))
    }

    fn path_of_entry<'a>(&'a self, mut parent: NodeId, name: &'a Name) -> Option<PathBuf> {
        let mut upwards = vec![name.as_os_str()];
        while upwards.len() < MAX_DEPTH {
            let folder = self.by_id.get(&parent)?;
            if folder.is_share_root {
                return Some(upwards.into_iter().rev().collect());
            }
            let (grandparent, name) = folder.names.last()?;
            upwards.push(name.as_os_str());
            parent = *grandparent;
        }
        None
    }
}
