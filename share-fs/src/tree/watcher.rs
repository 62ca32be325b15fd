//! Collects the host's inotify events for the nodes that the guest knows, leaving out those that the server caused.

use std::collections::{HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vmtool_trace::OrTrace;

use super::nodes::NodeTable;
use super::{NodeId, Tree};
use crate::host::ProcFds;
use crate::name::Name;

/// With more events than this waiting, comparing every known node is cheaper.
const MAX_PENDING: usize = 65_536;

/// File systems that other machines can change without an inotify event.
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

/// The events that add a name to a folder or remove one.
pub(super) const ENTRY_EVENTS: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);
/// The events that change a file itself.
const NODE_EVENTS: ReadFlags = ReadFlags::MODIFY.union(ReadFlags::ATTRIB);

/// Why some changes are found by polling instead of by inotify, which is slower but just as correct.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Degraded {
    /// The host has no inotify watch or instance left for us.
    NoWatchesLeft,
    /// A share lies on a network or FUSE file system.
    NetworkFileSystem,
    /// The host dropped events at least once.
    EventOverflow,
    /// The user asked for polling with `--strict-sync`.
    Strict,
}

/// What one of the server's own system calls is about to touch, so that its events can be told from the host's.
#[derive(Clone, Copy, Default)]
pub(super) struct OwnChange<'a> {
    /// The names that it adds or removes, each with its folder.
    pub entries: &'a [(NodeId, &'a Name)],
    /// The nodes whose content or attributes it changes.
    pub nodes: &'a [NodeId],
    /// The nodes whose writable descriptors it closes.
    pub closed: &'a [NodeId],
}

impl OwnChange<'_> {
    /// Returns whether this change would cause `event`.
    fn explains(&self, nodes: &NodeTable, watched: NodeId, name: Option<&Name>, event: ReadFlags) -> bool {
        if event.intersects(ENTRY_EVENTS) {
            return name.is_some_and(|name| self.entries.contains(&(watched, name)));
        }
        let subject = name.map_or(Some(watched), |name| nodes.child(watched, name));
        let candidates = if event.intersects(NODE_EVENTS) { self.nodes } else { self.closed };
        subject.is_some_and(|subject| candidates.contains(&subject))
    }
}

/// The unreported events about one name, or about the watched node itself.
#[derive(Clone, Copy)]
pub(super) struct PendingEvents {
    /// The earliest event, which shows whether the name existed before.
    pub first: ReadFlags,
    /// The union of all events.
    pub all: ReadFlags,
}

/// The inotify instance, its watches, and the events that have yet to be reported.
pub(super) struct Watcher {
    inotify: Option<OwnedFd>,
    /// The most watches to take.
    budget: usize,
    /// Shares can overlap, so one watch can stand for several nodes.
    nodes_of_watch: HashMap<i32, Vec<NodeId>>,
    watch_of_node: HashMap<NodeId, i32>,
    is_remote_device: HashMap<u64, bool>,
    /// The nodes that need a watch but could not get one.
    pub polled: HashSet<NodeId>,
    /// Events by watched node and name. Without a name, they are about the node itself.
    pub pending: HashMap<(NodeId, Option<Name>), PendingEvents>,
    /// The node of each write in flight. Its events count as our own until that has ended.
    pub being_written: Vec<NodeId>,
    /// Whether events were dropped, so that everything must be polled once.
    pub lost_events: bool,
    pub degraded: HashSet<Degraded>,
}

impl Watcher {
    pub fn new(budget: usize, strict: bool) -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                .ok_or_trace("create an inotify instance"),
            budget,
            nodes_of_watch: HashMap::new(),
            watch_of_node: HashMap::new(),
            is_remote_device: HashMap::new(),
            polled: HashSet::new(),
            pending: HashMap::new(),
            being_written: Vec::new(),
            lost_events: false,
            degraded: strict.then_some(Degraded::Strict).into_iter().collect(),
        }
    }

    /// Returns whether `device` is known to hold a network or FUSE file system.
    pub fn is_remote(&self, device: u64) -> bool {
        self.is_remote_device.get(&device) == Some(&true)
    }

    /// Starts to follow a node, with inotify or else by polling. Returns false if it was followed already.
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
                if let Some(reason) = reason
                    && self.degraded.insert(reason)
                {
                    tracing::debug!("polling for the host's changes: {reason:?}");
                }
                self.polled.insert(id);
            }
        }
        true
    }

    /// Adds an inotify watch. The error has no reason if the file is merely unreadable, which is not reported.
    fn add_watch(&mut self, file: BorrowedFd<'_>, device: u64) -> Result<i32, Option<Degraded>> {
        let is_remote = || rustix::fs::fstatfs(file).is_ok_and(|stats| REMOTE_FILE_SYSTEMS.contains(&stats.f_type));
        if *self.is_remote_device.entry(device).or_insert_with(is_remote) {
            return Err(Some(Degraded::NetworkFileSystem));
        }
        let Some(inotify) = self.inotify.as_ref().filter(|_| self.nodes_of_watch.len() < self.budget) else {
            return Err(Some(Degraded::NoWatchesLeft));
        };
        // CLOSE_WRITE is the only trace that a write through a mapping leaves.
        let wanted = WatchFlags::from_bits_retain((ENTRY_EVENTS | NODE_EVENTS | ReadFlags::CLOSE_WRITE).bits());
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
            if let Some(inotify) = &self.inotify {
                // This routinely fails, as the kernel removes the watch of a deleted file by itself.
                inotify::remove_watch(inotify, watch).ok();
            }
        }
    }

    /// Moves the waiting events to `pending`, except those that `own` explains.
    pub fn drain(&mut self, nodes: &NodeTable, own: OwnChange<'_>) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        // The loop is bounded, so that a host program that never stops writing cannot stall the share.
        for _ in 0..MAX_PENDING {
            let Ok(event) = reader.next() else { return };
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) || self.pending.len() >= MAX_PENDING {
                tracing::debug!("too many inotify events, so every known file will be polled");
                self.lost_events = true;
                self.degraded.insert(Degraded::EventOverflow);
                self.pending.clear();
            }
            if !flags.intersects(ENTRY_EVENTS | NODE_EVENTS | ReadFlags::CLOSE_WRITE) {
                continue;
            }
            let name = event.file_name().and_then(|name| Name::new(name.to_bytes()).ok());
            for &watched in self.nodes_of_watch.get(&event.wd()).into_iter().flatten() {
                let in_flight = OwnChange { nodes: &self.being_written, ..OwnChange::default() };
                let is_own = own.explains(nodes, watched, name.as_ref(), flags)
                    || (flags == ReadFlags::MODIFY && in_flight.explains(nodes, watched, name.as_ref(), flags));
                if !is_own {
                    let unseen = PendingEvents { first: flags, all: flags };
                    self.pending.entry((watched, name.clone())).or_insert(unseen).all |= flags;
                }
            }
        }
        self.lost_events = true;
    }
}

impl Tree {
    /// Runs a change that the guest asked for, and discards its inotify events, since the guest knows of it already.
    ///
    /// The kernel queues events before the system call returns. So the change's events are the matching ones between
    /// the two drains, whatever the file's times say.
    pub(super) fn run_own_change<T>(&mut self, own: OwnChange<'_>, change: impl FnOnce(&mut Self) -> T) -> T {
        self.watcher.drain(&self.nodes, OwnChange::default());
        self.poll_before_own_change(own);
        let result = change(self);
        if !self.scheduler.is_deferred() {
            self.end_own_change(own);
        }
        result
    }

    /// Discards the events of a change that has just been made, and takes the new stamps.
    pub(super) fn end_own_change(&mut self, own: OwnChange<'_>) {
        self.watcher.drain(&self.nodes, own);
        self.restamp_after_own_change(own);
    }
}
