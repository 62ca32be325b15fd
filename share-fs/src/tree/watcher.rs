//! Collects the host's inotify events for the nodes that the guest knows, leaving out those that we caused.

use std::collections::{HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::nodes::Nodes;
use super::{NodeId, Tree};
use crate::host::ProcFds;
use crate::name::Name;

/// With more events than this waiting, comparing every known node is cheaper.
const MAX_PENDING: usize = 65_536;

/// File systems that other machines change behind inotify's back.
const REMOTE_FILE_SYSTEMS: [i64; 10] = [
    libc::NFS_SUPER_MAGIC,
    libc::SMB_SUPER_MAGIC,
    libc::AFS_SUPER_MAGIC,
    libc::FUSE_SUPER_MAGIC,
    libc::OCFS2_SUPER_MAGIC,
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB2
    0x0102_1997, // 9P
    0x00c3_6400, // Ceph
    0x0bd0_0bd0, // Lustre
];

pub(super) const ENTRY_EVENTS: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);
const NODE_EVENTS: ReadFlags = ReadFlags::MODIFY.union(ReadFlags::ATTRIB);

/// Why some changes are found by comparing files instead of by events, which is slower but as correct.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Degraded {
    /// The host has no inotify watch or instance left for us.
    NoWatchesLeft,
    /// A share lies on a network or FUSE file system.
    NetworkFileSystem,
    /// The host dropped events at least once.
    EventOverflow,
    /// The user asked for it.
    Strict,
}

/// What one of our own system calls is about to touch.
#[derive(Clone, Copy, Default)]
pub(super) struct Own<'a> {
    pub entries: &'a [(NodeId, &'a Name)],
    pub nodes: &'a [NodeId],
    pub closed: &'a [NodeId],
}

impl Own<'_> {
    fn explains(&self, nodes: &Nodes, watched: NodeId, name: Option<&Name>, event: ReadFlags) -> bool {
        if event.intersects(ENTRY_EVENTS) {
            return name.is_some_and(|name| self.entries.contains(&(watched, name)));
        }
        let subject = name.map_or(Some(watched), |name| nodes.child(watched, name));
        let candidates = if event.intersects(NODE_EVENTS) { self.nodes } else { self.closed };
        subject.is_some_and(|subject| candidates.contains(&subject))
    }
}

/// The events about one name, or about the watched node itself.
#[derive(Clone, Copy)]
pub(super) struct Events {
    pub first: ReadFlags,
    pub all: ReadFlags,
}

pub(super) struct Watcher {
    inotify: Option<OwnedFd>,
    budget: usize,
    /// Shares can overlap, so one watch can stand for several nodes.
    nodes_of_watch: HashMap<i32, Vec<NodeId>>,
    watch_of_node: HashMap<NodeId, i32>,
    is_remote: HashMap<u64, bool>,
    /// Nodes that need a watch and have none.
    pub polled: HashSet<NodeId>,
    pub pending: HashMap<(NodeId, Option<Name>), Events>,
    pub lost_events: bool,
    pub degraded: HashSet<Degraded>,
}

impl Watcher {
    pub fn new(budget: usize, strict: bool) -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            budget,
            nodes_of_watch: HashMap::new(),
            watch_of_node: HashMap::new(),
            is_remote: HashMap::new(),
            polled: HashSet::new(),
            pending: HashMap::new(),
            lost_events: false,
            degraded: strict.then_some(Degraded::Strict).into_iter().collect(),
        }
    }

    /// Follows the node from now on, by events or else by polling. Says whether that is new.
    pub fn watch(&mut self, id: NodeId, file: BorrowedFd<'_>, device: u64) -> bool {
        if self.watch_of_node.contains_key(&id) || self.polled.contains(&id) {
            return false;
        }
        match self.add_watch(file, device) {
            Ok(watch) => {
                self.nodes_of_watch.entry(watch).or_default().push(id);
                self.watch_of_node.insert(id, watch);
            }
            Err(reason) => {
                self.degraded.extend(reason);
                self.polled.insert(id);
            }
        }
        true
    }

    fn add_watch(&mut self, file: BorrowedFd<'_>, device: u64) -> Result<i32, Option<Degraded>> {
        let is_remote = || rustix::fs::fstatfs(file).is_ok_and(|stats| REMOTE_FILE_SYSTEMS.contains(&stats.f_type));
        if *self.is_remote.entry(device).or_insert_with(is_remote) {
            return Err(Some(Degraded::NetworkFileSystem));
        }
        let inotify = self.inotify.as_ref().filter(|_| self.nodes_of_watch.len() < self.budget);
        // CLOSE_WRITE is the only trace that a write through a mapping leaves.
        let wanted = WatchFlags::from_bits_retain((ENTRY_EVENTS | NODE_EVENTS | ReadFlags::CLOSE_WRITE).bits());
        let inotify = inotify.ok_or(Some(Degraded::NoWatchesLeft))?;
        inotify::add_watch(inotify, ProcFds::absolute_path(file), wanted | WatchFlags::EXCL_UNLINK)
            .map_err(|errno| (errno != Errno::ACCESS).then_some(Degraded::NoWatchesLeft))
    }

    pub fn unwatch(&mut self, id: NodeId) {
        self.polled.remove(&id);
        let Some(watch) = self.watch_of_node.remove(&id) else { return };
        let nodes = self.nodes_of_watch.entry(watch).or_default();
        nodes.retain(|other| *other != id);
        if nodes.is_empty() {
            self.nodes_of_watch.remove(&watch);
            // It fails when the watch has ended with its file.
            self.inotify.as_ref().map(|inotify| inotify::remove_watch(inotify, watch));
        }
    }

    /// Moves the waiting events to `pending`, except those that `own` explains.
    pub fn drain(&mut self, nodes: &Nodes, own: Own<'_>) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        // Bounded, so that a host program that never stops writing cannot hold the share up.
        for _ in 0..MAX_PENDING {
            let Ok(event) = reader.next() else { return };
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) || self.pending.len() >= MAX_PENDING {
                self.lost_events = true;
                self.degraded.insert(Degraded::EventOverflow);
                self.pending.clear();
            }
            if !flags.intersects(ENTRY_EVENTS | NODE_EVENTS | ReadFlags::CLOSE_WRITE) {
                continue;
            }
            let name = event.file_name().and_then(|name| Name::new(name.to_bytes()).ok());
            for &watched in self.nodes_of_watch.get(&event.wd()).into_iter().flatten() {
                if !own.explains(nodes, watched, name.as_ref(), flags) {
                    let unseen = Events { first: flags, all: flags };
                    self.pending.entry((watched, name.clone())).or_insert(unseen).all |= flags;
                }
            }
        }
        self.lost_events = true;
    }
}

impl Tree {
    /// Runs a change that the guest asked for, and so knows about. The kernel queues events before the system call
    /// returns, so those of ours are the matching ones between the two drains, whatever the file's times say.
    pub(super) fn as_own<T>(&mut self, own: Own<'_>, change: impl FnOnce(&mut Self) -> T) -> T {
        self.watcher.drain(&self.nodes, Own::default());
        self.poll_before_own_change(own);
        let result = change(self);
        self.watcher.drain(&self.nodes, own);
        self.restamp_after_own_change(own);
        result
    }
}
