//! Carries out the guest's requests on the shared folders.
//!
//! Nothing is changed through a remembered descriptor alone: a folder is found again from its share's root for
//! every request, with `openat2` refusing symlinks and `..`. So a request cannot land outside the share, whatever
//! the guest sends and however folders are moved or swapped meanwhile.

mod attributes;
mod changes;
mod copy_up;
mod data;
mod descriptors;
mod entries;
mod guarding;
mod journalling;
mod listing;
mod new_file;
mod nodes;
mod overlay_changes;
mod overlay_listing;
mod overlay_moves;
mod overlay_upkeep;
mod owners;
mod polling;
mod prepared_copy;
mod stand_ins;
mod stat_walk;
mod storage;
mod syncing;
mod watcher;
mod writing;

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

pub use changes::{FileKind, HostChange, HostChangeKind};
pub(crate) use data::Content;
pub(crate) use listing::ListingEntry;
pub(crate) use new_file::NewFile;
pub(crate) use nodes::NodeId;
pub use stat_walk::ListAhead;
pub(crate) use syncing::{Flush, SyncScope};
pub use watcher::Degraded;
pub(crate) use writing::{ContentChange, WriteInFlight};

use crate::guard::{Guard, ShareRoot};
use crate::host::{self, BirthTime, ProcFds, Stat};
use crate::journal::Recorder;
use crate::overlay::{Entry, Overlay, OverlaySpec};
use crate::scheduler::Scheduler;
use crate::task::{Task, TasksByFile};
use crate::{Layer, Operation, Options, Result, Rules, wire};
use descriptors::{DescriptorCache, PinnedFd};
use nodes::NodeTable;
use overlay_listing::Listings;
use overlay_upkeep::OverlayNotes;
use owners::GuestOwners;
use stand_ins::SecretNodes;
use stat_walk::StatWalk;
use storage::Found;
use watcher::Watcher;

/// A folder could not be shared.
#[derive(Debug, thiserror::Error)]
#[error("cannot share {}", path.display())]
pub struct ShareError {
    path: PathBuf,
    #[source]
    source: std::io::Error,
}

/// A host folder to serve, with its restrictions.
pub struct Share {
    /// The folder's canonical path.
    pub path: PathBuf,
    /// The layers that restrict it.
    pub layers: Vec<Box<dyn Layer>>,
    /// Whether the server's guard, if it has one, applies to it.
    pub is_guarded: bool,
    /// The overlay that takes all or some of its changes.
    pub overlay: Option<OverlaySpec>,
}

/// A share whose root folder has been opened.
struct OpenShare {
    share: Share,
    root: OwnedFd,
    root_node: NodeId,
    /// Birth times are ignored on overlayfs, where a file gets a new birth time when it is first written.
    birth_time: BirthTime,
    overlay: Option<Overlay>,
}

impl OpenShare {
    fn stat(&self, file: impl AsFd) -> Result<Stat> {
        self.stat_at(file, OsStr::new(""))
    }

    fn stat_at(&self, folder: impl AsFd, name: &OsStr) -> Result<Stat> {
        host::stat_at(folder, name, self.birth_time)
    }

    fn shows(&self, path: &Path, stat: &Stat) -> bool {
        self.share.layers.iter().all(|layer| layer.shows(path, stat.mode))
    }

    fn permits(&self, operation: Operation<'_>) -> Result<()> {
        self.share.layers.iter().try_for_each(|layer| layer.permits(operation))
    }
}

/// The result of a lookup: a node to which the guest holds one more reference, and its attributes.
pub(crate) struct NodeEntry {
    pub id: NodeId,
    pub attr: wire::Attr,
}

/// A node that has just been found beneath its share.
struct LocatedNode {
    id: NodeId,
    share: usize,
    /// As in [`Found`].
    file: Arc<OwnedFd>,
    /// The path relative to the share.
    path: PathBuf,
    stat: Stat,
    entry: Option<Box<Entry>>,
}

/// The shares, and all that the server remembers about their files.
pub(crate) struct Tree {
    shares: Vec<OpenShare>,
    nodes: NodeTable,
    owners: GuestOwners,
    descriptors: DescriptorCache,
    watcher: Watcher,
    guard: Option<Guard>,
    secret_nodes: SecretNodes,
    journal: Option<Recorder>,
    pub scheduler: Scheduler,
    hard_link_index: Option<Arc<Task<copy_up::HardLinkWalk>>>,
    /// The latest walk, for as long as a request waits for it.
    hard_link_walk: Weak<Task<copy_up::HardLinkWalk>>,
    prepared_copies: TasksByFile<prepared_copy::PrepareCopy>,
    stat_walk: StatWalk,
    overlay_notes: OverlayNotes,
    listings: Listings,
    proc_fds: ProcFds,
    /// The host's devices in the order in which they were first seen. See [`Self::inode_number`].
    devices: Vec<u64>,
}

impl Tree {
    pub fn new(shares: Vec<Share>, options: &Options) -> Result<Self, ShareError> {
        let failed = |path: &Path, errno: Errno| ShareError { path: path.to_owned(), source: errno.into() };
        let mut tree = Self {
            shares: Vec::new(),
            nodes: NodeTable::default(),
            owners: GuestOwners::default(),
            descriptors: DescriptorCache::new(options.descriptor_budget),
            watcher: Watcher::new(options.watch_budget, options.strict),
            guard: None,
            secret_nodes: SecretNodes::default(),
            journal: None,
            scheduler: Scheduler::default(),
            hard_link_index: None,
            hard_link_walk: Weak::new(),
            prepared_copies: TasksByFile::default(),
            stat_walk: StatWalk::default(),
            overlay_notes: OverlayNotes::default(),
            listings: Listings::default(),
            proc_fds: ProcFds::open().map_err(|errno| failed(Path::new("/proc/self/fd"), errno))?,
            devices: Vec::new(),
        };
        for share in shares {
            let path = share.path.clone();
            tree.add_share(share).map_err(|source| ShareError { path, source })?;
        }
        if let Some(rules) = &options.guard {
            let path = tree.shares.first().map(|first| first.share.path.clone()).unwrap_or_default();
            tree.guard = Some(tree.new_guard(rules.clone()).map_err(|source| ShareError { path, source })?);
        }
        Ok(tree)
    }

    fn new_guard(&self, rules: Rules) -> std::io::Result<Guard> {
        let root = |open: &OpenShare| {
            Ok(ShareRoot {
                path: open.share.path.clone(),
                folder: open.root.try_clone()?,
                is_writable: !open.share.layers.iter().any(|layer| layer.is_read_only()),
                birth_time: open.birth_time,
            })
        };
        let roots =
            self.shares.iter().filter(|open| open.share.is_guarded).map(root).collect::<std::io::Result<_>>()?;
        Guard::new(rules, roots, ProcFds::open()?).map_err(std::io::Error::other)
    }

    fn add_share(&mut self, share: Share) -> std::io::Result<()> {
        let root = rustix::fs::open(&share.path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        // This fails early on a kernel without `openat2`, on which the confinement depends.
        host::open_beneath(root.as_fd(), Path::new(""))?;
        let is_overlay = rustix::fs::fstatfs(&root)?.f_type == libc::OVERLAYFS_SUPER_MAGIC;
        let birth_time = if is_overlay { BirthTime::Ignore } else { BirthTime::Use };
        let stat = host::stat_at(&root, OsStr::new(""), birth_time)?;
        let root_node = self.nodes.acquire(self.shares.len(), stat.identity, stat.stamp)?;
        self.nodes.get_mut(root_node)?.is_share_root = true;
        self.watcher.watch(root_node, root.as_fd(), stat.identity.device);
        // This registers the share's device, so that the first share's files keep their inode numbers.
        self.inode_number(stat.identity.device, stat.identity.inode);
        tracing::debug!("serving {:?} as share {}", share.path, self.shares.len());
        let overlay =
            share.overlay.as_ref().map(|spec| Overlay::open_with(&share.path, spec, birth_time)).transpose()?;
        self.shares.push(OpenShare { share, root, root_node, birth_time, overlay });
        Ok(())
    }

    /// Returns the root node of each share, in order.
    pub fn share_roots(&self) -> impl Iterator<Item = NodeId> {
        self.shares.iter().map(|share| share.root_node)
    }

    pub fn suggest_listing(&mut self) -> Option<ListAhead> {
        self.stat_walk.suggest()
    }

    /// Drops `lookups` of the guest's references to a node, and frees the node with the last one.
    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if self.descriptors.writer(id).is_some() {
            self.close_writers_of(&[id]);
        }
        let identity = self.nodes.get(id).map(|node| node.identity);
        let is_deleted = self.nodes.get(id).is_ok_and(|node| node.unlinked_by_guest && node.names.is_empty());
        if self.nodes.release(id, lookups) {
            if is_deleted && let Ok(identity) = identity {
                self.owners.remove(identity);
            }
            if let (Some(journal), Ok(identity)) = (&mut self.journal, identity) {
                journal.forget(identity);
            }
            self.secret_nodes.forget(id);
            self.descriptors.unpin(id);
            self.watcher.unwatch(id);
        }
    }

    /// Finds a node beneath its share. If it is gone, `ESTALE` makes the guest look its path up again and retry.
    fn locate(&mut self, id: NodeId) -> Result<LocatedNode> {
        for path in self.nodes.paths(id).collect::<Vec<_>>() {
            if let Some(found) = self.locate_at(id, path)? {
                return Ok(found);
            }
        }
        // The host may have moved it, or a folder above it, to elsewhere in the share.
        let share = self.nodes.get(id)?.share;
        let pin = self.descriptors.pinned(id).ok_or(Errno::STALE)?;
        let now = self.proc_fds.current_path(&pin.file)?;
        let root = self.proc_fds.current_path(&self.shares[share].root)?;
        if let Ok(path) = now.strip_prefix(root)
            && let Some(found) = self.locate_at(id, path.to_owned())?
        {
            return Ok(found);
        }
        let node = self.nodes.get(id)?;
        let is_deleted = node.is_hidden || self.shares[share].stat(&pin.file).is_ok_and(|stat| stat.links == 0);
        Err(if is_deleted && node.identity.is_folder() { Errno::NOENT } else { Errno::STALE })
    }

    /// Returns `None` if `path` does not lead to the node's file, or if the layers hide it there.
    fn locate_at(&mut self, id: NodeId, path: PathBuf) -> Result<Option<LocatedNode>> {
        let node = self.nodes.get(id)?;
        let share = node.share;
        let found = match self.shares[share].find(&path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            found => found?,
        };
        let is_shown = node.is_share_root || self.shares[share].shows(&path, &found.stat);
        let is_match = is_shown && self.follow(id, &path, &found);
        let Found { file, stat, entry } = found;
        Ok(is_match.then_some(LocatedNode { id, share, file, path, stat, entry }))
    }

    fn locate_folder(&mut self, id: NodeId) -> Result<LocatedNode> {
        if self.nodes.get(id)?.identity.is_folder() { self.locate(id) } else { Err(Errno::NOTDIR) }
    }

    /// Returns a descriptor for inspecting a node, which may have been deleted, and pins it.
    fn pinned(&mut self, id: NodeId) -> Result<PinnedFd> {
        if let Some(pin) = self.descriptors.pinned(id) {
            return Ok(pin);
        }
        let pin = PinnedFd { file: self.locate(id)?.file, readable: false };
        self.descriptors.pin(id, pin.clone());
        Ok(pin)
    }

    /// Returns a descriptor for changing a node, if the layers permit that. The caller must still check with the guard.
    fn open_for_change(&mut self, id: NodeId) -> Result<Arc<OwnedFd>> {
        let share = self.nodes.get(id)?.share;
        // A fork's overlay takes every change that is possible at all.
        if self.shares[share].fork().is_some() {
            return Err(Errno::INVAL);
        }
        match self.locate(id) {
            Ok(found) => self.shares[share].permits(Operation::Modify(&found.path)).map(|()| found.file),
            Err(errno) => {
                // A deleted file stays writable, but not one that the host has moved out of the share.
                let file = self.descriptors.pinned(id).ok_or(errno)?.file;
                if !self.nodes.get(id)?.unlinked_by_guest && self.shares[share].stat(&file)?.links > 0 {
                    return Err(errno);
                }
                self.shares[share].permits(Operation::Modify(Path::new(""))).map(|()| file)
            }
        }
    }
}
