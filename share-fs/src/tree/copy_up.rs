//! Gives a share its own copy of a file that has a hard link outside it, before the guest changes that file.
//!
//! pnpm and uv link a project's packages to a store that all projects use, and `cp -al` links a backup to its original.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use vmtool_trace::OrTrace;

use super::descriptors::PinnedFd;
use super::prepared_copy::Destination;
use super::watcher::OwnChange;
use super::{NodeId, Tree};
use crate::files;
use crate::files::errno_of;
use crate::hard_links::names_by_inode;
use crate::host::{self, ProcFds, Stat, Timestamp};
use crate::journal::xattrs;
use crate::name::Name;
use crate::task::{Job, Task};
use crate::{Operation, Result};

/// Finds the paths of a share's files by inode number.
/// The result stays valid for each file that has not been linked or renamed since.
pub(super) struct HardLinkWalk {
    root: PathBuf,
    /// When the walk began. A file with a later change time may have other names.
    started: Timestamp,
}

impl Job for HardLinkWalk {
    type Output = HashMap<u64, Vec<PathBuf>>;

    fn run(&self) -> Self::Output {
        tracing::debug!("walking {:?} to find hard links", self.root);
        names_by_inode(std::slice::from_ref(&self.root))
    }
}

impl Tree {
    /// Replaces the node's file with a copy if it has a hard link outside the share. Returns whether it did.
    ///
    /// The file's names inside the share stay hard links of each other.
    pub(super) fn copy_up_if_linked_outside(&mut self, id: NodeId, file: &OwnedFd) -> Result<bool> {
        let share = self.nodes.get(id)?.share;
        let stat = self.shares[share].stat(file)?;
        let has_journal_link = self.journal.as_ref().is_some_and(|journal| journal.holds_link_to(stat.identity));
        let links = stat.links.saturating_sub(has_journal_link.into()) as usize;
        let is_only_name = links == 0 || (links == 1 && !self.nodes.get(id)?.unlinked_by_guest);
        if is_only_name || stat.identity.kind() != FileType::RegularFile {
            return Ok(false);
        }
        let mut names = self.writable_names(share, &stat, self.nodes.paths(id));
        if names.len() < links {
            let indexed = self.indexed_names(share, &stat)?;
            names.extend(self.writable_names(share, &stat, indexed));
        }
        match names.len() {
            // The guest has deleted the file, so its only names are outside.
            0 => Err(Errno::STALE),
            inside if inside >= links => Ok(false),
            _ => self.copy_up(id, file, &stat, &names).map(|()| true),
        }
    }

    /// Returns whether `path` in the share names the file that `stat` describes.
    fn is_name_of(&self, share: usize, path: &Path, stat: &Stat) -> bool {
        let share = &self.shares[share];
        share.find(path).is_ok_and(|found| found.stat.identity == stat.identity)
    }

    /// Returns those of `candidates` that name the file, and through which the guest may change it.
    pub(super) fn writable_names(
        &self,
        share: usize,
        stat: &Stat,
        candidates: impl IntoIterator<Item = PathBuf>,
    ) -> BTreeSet<PathBuf> {
        let open = &self.shares[share];
        let is_writable_name = |path: &PathBuf| {
            self.is_name_of(share, path, stat)
                && open.shows(path, stat)
                && open.permits(Operation::Modify(path)).is_ok()
        };
        candidates.into_iter().filter(is_writable_name).collect()
    }

    /// Returns the paths in the share that have the file's inode number.
    /// The share is walked again if the index is out of date.
    pub(super) fn indexed_names(&mut self, share: usize, stat: &Stat) -> Result<Vec<PathBuf>> {
        let open = &self.shares[share];
        let root = &open.share.path;
        let names_in = |walk: &Arc<Task<HardLinkWalk>>| {
            let paths = self.scheduler.result_of(walk)?.get(&stat.identity.inode).into_iter().flatten();
            Ok(paths.filter_map(|path| Some(path.strip_prefix(root).ok()?.to_owned())).collect::<Vec<_>>())
        };
        let earlier = self.hard_link_index.clone().or_else(|| self.hard_link_walk.upgrade());
        if let Some(walk) = earlier.filter(|walk| walk.job.root == *root && stat.stamp.ctime < walk.job.started) {
            let names = names_in(&walk)?;
            // Moving a folder changes the paths in it, but not the times of its files.
            let identity_at = |path| host::open_beneath(open.root.as_fd(), path).and_then(|file| open.stat(file));
            if names.iter().all(|path| identity_at(path).is_ok_and(|found| found.identity == stat.identity)) {
                return Ok(names);
            }
        }
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let started = (now.tv_sec, now.tv_nsec.try_into().unwrap_or(0));
        let walk = Task::new(HardLinkWalk { root: root.clone(), started });
        self.hard_link_walk = Arc::downgrade(&walk);
        // The next attempt would not trust a walk that began so soon after the file's last change.
        if stat.stamp.ctime >= started {
            walk.result();
        }
        names_in(self.hard_link_index.insert(walk))
    }

    /// Puts one copy of the file under all of `names`.
    /// It is not journalled, since content, mode and times stay the same.
    fn copy_up(&mut self, id: NodeId, file: &OwnedFd, stat: &Stat, names: &BTreeSet<PathBuf>) -> Result<()> {
        let share = self.nodes.get(id)?.share;
        let mut prepared = None;
        if let Some(parent) = names.first().and_then(|path| path.parent())
            && self.scheduler.is_slow(stat.stamp.size)
        {
            let folder = host::open_beneath(self.shares[share].root.as_fd(), parent)?;
            prepared = self.prepared_copy((file, stat), (Destination::Share(share), folder), fill_copy)?;
        }
        tracing::debug!("copying {:?}, which has a hard link outside its share", names.first());
        let temporary = OsString::from(format!(".vmtool-copy-{}-{}", std::process::id(), stat.identity.inode));
        let temporary_name = Name::new(temporary.as_encoded_bytes())?;
        let known = self.nodes.get(id)?.names.clone();
        let entries: Vec<_> =
            known.iter().flat_map(|(folder, name)| [(*folder, name), (*folder, &temporary_name)]).collect();
        self.run_own_change(OwnChange { entries: &entries, nodes: &[id], ..OwnChange::default() }, |tree| {
            let source = files::reopen(&tree.proc_fds, file, OFlags::RDONLY).map_err(errno_of)?;
            let mut copy: Option<OwnedFd> = None;
            for path in names {
                let folder = host::open_beneath(tree.shares[share].root.as_fd(), path.parent().unwrap_or(path))?;
                let made = match &copy {
                    Some(copy) => tree.proc_fds.link(copy, &folder, &temporary),
                    None => {
                        let filled = match prepared.take() {
                            Some(new) if tree.proc_fds.link(&new, &folder, &temporary).is_ok() => Ok(()),
                            _ => {
                                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
                                let new = File::from(fs::openat(&folder, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
                                fill_copy(&tree.proc_fds, &source, &new, stat)
                            }
                        };
                        let named = filled.and_then(|()| host::open_beneath(folder.as_fd(), temporary.as_ref()));
                        named.map(|named| copy = Some(named))
                    }
                };
                let name = path.file_name().unwrap_or_default();
                if let Err(errno) = made.and_then(|()| fs::renameat(&folder, &temporary, &folder, name)) {
                    fs::unlinkat(&folder, &temporary, AtFlags::empty()).ok_or_trace("remove an unfinished copy");
                    return Err(errno);
                }
            }
            let copy = copy.ok_or(Errno::STALE)?;
            tree.replace_file(id, tree.shares[share].stat(&copy)?.identity);
            tree.watcher.unwatch(id);
            if names.len() > 1 {
                tree.watcher.watch(id, copy.as_fd(), stat.identity.device);
                // The guard recognises the other names of a guarded file by its inode, which has changed.
                if let Some(guard) = &mut tree.guard {
                    guard.invalidate();
                }
            }
            tree.descriptors.pin(id, PinnedFd { file: Arc::new(copy), readable: false });
            Ok(())
        })
    }
}

/// Gives the empty file `copy` the content, extended attributes, group, permissions and times of `source`.
fn fill_copy(proc_fds: &ProcFds, source: &File, copy: &File, stat: &Stat) -> Result<()> {
    files::copy(source, copy, stat.stamp.size, || ()).map_err(errno_of)?;
    if let Some(xattrs) = xattrs::read(source) {
        xattrs::restore(copy, &xattrs).map_err(errno_of)?;
    }
    // This fails if we are not in the file's group.
    fs::chownat(copy, "", None, Some(Gid::from_raw(stat.gid)), AtFlags::EMPTY_PATH).ok_or_trace("set a copy's group");
    // We own the copy, so it must not keep the set-id bits.
    proc_fds.chmod(copy, stat.mode & 0o777)?;
    let time = |(seconds, nanoseconds): Timestamp| Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
    fs::futimens(copy, &Timestamps { last_access: time(stat.atime), last_modification: time(stat.stamp.mtime) })
}
