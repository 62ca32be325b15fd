//! The shared folders, as the guest's requests act on them.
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
mod nodes;
mod stat_walk;
mod watcher;

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

pub use changes::{Change, ChangeKind, FileKind};
pub(crate) use entries::{Entry, NewEntry};
pub(crate) use listing::Listed;
pub(crate) use nodes::NodeId;
pub use stat_walk::ListAhead;
pub use watcher::Degraded;

use crate::guard::{Guard, Root};
use crate::host::{self, ProcFds, Stat};
use crate::journal::Recorder;
use crate::{Layer, Operation, Options, Result, Rules};
use descriptors::{Descriptors, Pin};
use nodes::Nodes;
use stat_walk::StatWalk;
use watcher::Watcher;

/// A folder could not be shared.
#[derive(Debug, thiserror::Error)]
#[error("cannot share {}", path.display())]
pub struct ShareError {
    path: PathBuf,
    #[source]
    source: std::io::Error,
}

/// A host folder and the rules over it.
pub struct Share {
    /// The folder's canonical path.
    pub path: PathBuf,
    /// Its rules.
    pub layers: Vec<Box<dyn Layer>>,
    /// Whether the server's guard, if it has one, watches over it.
    pub is_guarded: bool,
}

struct OpenShare {
    share: Share,
    root: OwnedFd,
    root_node: NodeId,
    /// On overlayfs a file gets a new birth time when it is first written.
    trust_birth_time: bool,
}

impl OpenShare {
    fn stat(&self, file: impl AsFd) -> Result<Stat> {
        self.stat_at(file, OsStr::new(""))
    }

    fn stat_at(&self, folder: impl AsFd, name: &OsStr) -> Result<Stat> {
        host::stat_at(folder, name, self.trust_birth_time)
    }

    fn shows(&self, path: &Path, stat: &Stat) -> bool {
        self.share.layers.iter().all(|layer| layer.shows(path, stat.mode))
    }

    fn permits(&self, operation: Operation<'_>) -> Result<()> {
        self.share.layers.iter().try_for_each(|layer| layer.permits(operation))
    }
}

/// A node, just found beneath its share.
struct Located {
    id: NodeId,
    share: usize,
    file: OwnedFd,
    path: PathBuf,
    stat: Stat,
}

pub(crate) struct Tree {
    shares: Vec<OpenShare>,
    nodes: Nodes,
    descriptors: Descriptors,
    watcher: Watcher,
    guard: Option<Guard>,
    journal: Option<Recorder>,
    link_survey: Option<copy_up::LinkSurvey>,
    stat_walk: StatWalk,
    proc_fds: ProcFds,
    /// Host devices in the order first seen; see `attributes`.
    devices: Vec<u64>,
}

impl Tree {
    pub fn new(shares: Vec<Share>, options: &Options) -> Result<Self, ShareError> {
        let failed = |path: &Path, errno: Errno| ShareError { path: path.to_owned(), source: errno.into() };
        let mut tree = Self {
            shares: Vec::new(),
            nodes: Nodes::default(),
            descriptors: Descriptors::new(options.descriptor_budget),
            watcher: Watcher::new(options.watch_budget, options.strict),
            guard: None,
            journal: None,
            link_survey: None,
            stat_walk: StatWalk::default(),
            proc_fds: ProcFds::open().map_err(|errno| failed(Path::new("/proc/self/fd"), errno))?,
            devices: Vec::new(),
        };
        for share in shares {
            let path = share.path.clone();
            tree.add_share(share).map_err(|errno| failed(&path, errno))?;
        }
        if let Some(rules) = &options.guard {
            let path = tree.shares.first().map(|first| first.share.path.clone()).unwrap_or_default();
            tree.guard = Some(tree.new_guard(rules.clone()).map_err(|source| ShareError { path, source })?);
        }
        Ok(tree)
    }

    fn new_guard(&self, rules: Rules) -> std::io::Result<Guard> {
        let root = |open: &OpenShare| {
            Ok(Root {
                path: open.share.path.clone(),
                folder: open.root.try_clone()?,
                is_writable: !open.share.layers.iter().any(|layer| layer.is_read_only()),
                trust_birth_time: open.trust_birth_time,
            })
        };
        let roots =
            self.shares.iter().filter(|open| open.share.is_guarded).map(root).collect::<std::io::Result<_>>()?;
        Guard::new(rules, roots, ProcFds::open()?).map_err(std::io::Error::other)
    }

    fn add_share(&mut self, share: Share) -> Result<()> {
        let root = rustix::fs::open(&share.path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        // Proves that this kernel has `openat2`, on which the confinement rests.
        host::open_beneath(root.as_fd(), Path::new(""))?;
        let trust_birth_time = rustix::fs::fstatfs(&root)?.f_type != libc::OVERLAYFS_SUPER_MAGIC;
        let stat = host::stat_at(&root, OsStr::new(""), trust_birth_time)?;
        let root_node = self.nodes.acquire(self.shares.len(), stat.identity, stat.stamp)?;
        self.nodes.get_mut(root_node)?.is_share_root = true;
        self.watcher.watch(root_node, root.as_fd(), stat.identity.device);
        self.inode_number(stat.identity.device, stat.identity.inode);
        self.shares.push(OpenShare { share, root, root_node, trust_birth_time });
        Ok(())
    }

    pub fn share_roots(&self) -> impl Iterator<Item = NodeId> {
        self.shares.iter().map(|share| share.root_node)
    }

    pub fn suggest_listing(&mut self) -> Option<ListAhead> {
        self.stat_walk.suggest()
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if self.descriptors.writer(id).is_some() {
            self.close_writers_of(&[id]);
        }
        let identity = self.nodes.get(id).map(|node| node.identity);
        if self.nodes.release(id, lookups) {
            self.journal.iter_mut().zip(identity).for_each(|(journal, identity)| journal.forget(identity));
            self.descriptors.unpin(id);
            self.watcher.unwatch(id);
        }
    }

    /// Finds a node beneath its share. `ESTALE` makes the guest look its path up again and retry.
    fn locate(&mut self, id: NodeId) -> Result<Located> {
        let node = self.nodes.get(id)?;
        let share = &self.shares[node.share];
        let try_path = |path: PathBuf| match host::open_beneath(share.root.as_fd(), &path) {
            Ok(file) => {
                let stat = share.stat(&file).ok().filter(|stat| stat.identity == node.identity)?;
                (node.is_share_root || share.shows(&path, &stat)).then_some(Ok(Located {
                    id,
                    share: node.share,
                    file,
                    path,
                    stat,
                }))
            }
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => None,
            Err(errno) => Some(Err(errno)),
        };
        if let Some(found) = self.nodes.paths(id).find_map(try_path) {
            return found;
        }
        // The host may have moved it, or a folder above it, to elsewhere in the share.
        let pin = self.descriptors.pinned(id).ok_or(Errno::STALE)?;
        let (now, root) = (self.proc_fds.whereabouts(&pin.file)?, self.proc_fds.whereabouts(&share.root)?);
        let moved = now.strip_prefix(root).ok().and_then(|path| try_path(path.to_owned()));
        let is_deleted = || share.stat(&pin.file).is_ok_and(|stat| stat.links == 0);
        moved
            .unwrap_or_else(|| Err(if node.identity.is_folder() && is_deleted() { Errno::NOENT } else { Errno::STALE }))
    }

    fn locate_folder(&mut self, id: NodeId) -> Result<Located> {
        if self.nodes.get(id)?.identity.is_folder() { self.locate(id) } else { Err(Errno::NOTDIR) }
    }

    /// A descriptor for looking at a node, which may have been deleted.
    fn pinned(&mut self, id: NodeId) -> Result<Pin> {
        if let Some(pin) = self.descriptors.pinned(id) {
            return Ok(pin);
        }
        let pin = Pin { file: Arc::new(self.locate(id)?.file), readable: false };
        self.descriptors.pin(id, pin.clone());
        Ok(pin)
    }

    /// A descriptor for changing a node, once the layers have agreed. The guard has yet to.
    fn modifiable(&mut self, id: NodeId) -> Result<Arc<OwnedFd>> {
        let share = self.nodes.get(id)?.share;
        match self.locate(id) {
            Ok(found) => self.shares[share].permits(Operation::Modify(&found.path)).map(|()| Arc::new(found.file)),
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
