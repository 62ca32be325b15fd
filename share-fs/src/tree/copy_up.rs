//! Gives a share its own copy of a file that also has a name outside it, before the guest changes that file.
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

use super::data::errno_of;
use super::descriptors::Pin;
use super::watcher::Own;
use super::{NodeId, Tree};
use crate::guard::Guard;
use crate::hard_links::names_by_inode;
use crate::host::{self, Stat, Time};
use crate::journal::{files, xattrs};
use crate::name::Name;
use crate::{Operation, Result};

/// One walk of a share serves all the files that have not been linked or renamed since.
pub(super) struct LinkSurvey {
    share: usize,
    started: Time,
    names: HashMap<u64, Vec<PathBuf>>,
}

impl Tree {
    /// Says whether the node is a new file now. Its names in the share stay links of each other.
    pub(super) fn copy_up_if_linked_outside(&mut self, id: NodeId, file: &OwnedFd) -> Result<bool> {
        let share = self.nodes.get(id)?.share;
        let stat = self.shares[share].stat(file)?;
        let is_adopted = self.journal.as_ref().is_some_and(|journal| journal.has_adopted(stat.identity));
        let links = stat.links.saturating_sub(is_adopted.into()) as usize;
        let is_only_name = links == 0 || (links == 1 && !self.nodes.get(id)?.unlinked_by_guest);
        if is_only_name || stat.identity.kind() != FileType::RegularFile {
            return Ok(false);
        }
        let mut names = self.own_names(share, &stat, self.nodes.paths(id));
        if names.len() < links {
            let surveyed = self.surveyed_names(share, &stat);
            names.extend(self.own_names(share, &stat, surveyed));
        }
        match names.len() {
            // The guest has deleted it, so it lives on only outside.
            0 => Err(Errno::STALE),
            inside if inside >= links => Ok(false),
            _ => self.copy_up(id, file, &stat, &names).map(|()| true),
        }
    }

    fn is_name_of(&self, share: usize, path: &Path, stat: &Stat) -> bool {
        let share = &self.shares[share];
        host::open_beneath(share.root.as_fd(), path)
            .and_then(|file| share.stat(file))
            .is_ok_and(|found| found.identity == stat.identity)
    }

    /// Those of `candidates` that name the file, and through which the guest may change it.
    fn own_names(&self, share: usize, stat: &Stat, candidates: impl IntoIterator<Item = PathBuf>) -> BTreeSet<PathBuf> {
        let open = &self.shares[share];
        let is_own = |path: &PathBuf| {
            self.is_name_of(share, path, stat)
                && open.shows(path, stat)
                && open.permits(Operation::Modify(path)).is_ok()
        };
        candidates.into_iter().filter(is_own).collect()
    }

    fn surveyed_names(&mut self, share: usize, stat: &Stat) -> Vec<PathBuf> {
        let root = self.shares[share].share.path.clone();
        let names_in = |survey: &LinkSurvey| {
            let paths = survey.names.get(&stat.identity.inode).into_iter().flatten();
            paths.filter_map(|path| Some(path.strip_prefix(&root).ok()?.to_owned())).collect::<Vec<_>>()
        };
        let current =
            self.link_survey.as_ref().filter(|survey| survey.share == share && stat.stamp.changed < survey.started);
        // Moving a folder changes the paths in it, but not the times of its files.
        if let Some(names) =
            current.map(names_in).filter(|names| names.iter().all(|path| self.is_name_of(share, path, stat)))
        {
            return names;
        }
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let started = (now.tv_sec, now.tv_nsec.try_into().unwrap_or(0));
        names_in(self.link_survey.insert(LinkSurvey {
            share,
            started,
            names: names_by_inode(std::slice::from_ref(&root)),
        }))
    }

    /// The journal is not told, since content, mode and time stay as they are.
    fn copy_up(&mut self, id: NodeId, file: &OwnedFd, stat: &Stat, names: &BTreeSet<PathBuf>) -> Result<()> {
        let share = self.nodes.get(id)?.share;
        let temporary = OsString::from(format!(".vmtool-copy-{}-{}", std::process::id(), stat.identity.inode));
        let temporary_name = Name::new(temporary.as_encoded_bytes())?;
        let known = self.nodes.get(id)?.names.clone();
        let entries: Vec<_> =
            known.iter().flat_map(|(folder, name)| [(*folder, name), (*folder, &temporary_name)]).collect();
        self.as_own(Own { entries: &entries, nodes: &[id], ..Own::default() }, |tree| {
            let source = files::reopen(&tree.proc_fds, file, OFlags::RDONLY).map_err(errno_of)?;
            let mut copy: Option<OwnedFd> = None;
            for path in names {
                let folder = host::open_beneath(tree.shares[share].root.as_fd(), path.parent().unwrap_or(path))?;
                let made = match &copy {
                    Some(copy) => tree.proc_fds.link(copy, &folder, &temporary),
                    None => {
                        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
                        let new = File::from(fs::openat(&folder, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
                        tree.fill_copy(&source, &new, stat).and_then(|()| {
                            host::open_beneath(folder.as_fd(), temporary.as_ref()).map(|named| copy = Some(named))
                        })
                    }
                };
                made.and_then(|()| fs::renameat(&folder, &temporary, &folder, path.file_name().unwrap_or_default()))
                    .inspect_err(|_| fs::unlinkat(&folder, &temporary, AtFlags::empty()).unwrap_or_default())?;
            }
            let copy = copy.ok_or(Errno::STALE)?;
            tree.nodes.set_identity(id, tree.shares[share].stat(&copy)?.identity);
            tree.watcher.unwatch(id);
            if names.len() > 1 {
                tree.watcher.watch(id, copy.as_fd(), stat.identity.device);
                // It knows the other names of a guarded file by their inode.
                tree.guard.iter_mut().for_each(Guard::expire);
            }
            tree.descriptors.pin(id, Pin { file: Arc::new(copy), readable: false });
            Ok(())
        })
    }

    fn fill_copy(&self, source: &File, copy: &File, stat: &Stat) -> Result<()> {
        files::copy(source, copy, stat.stamp.size, || ()).map_err(errno_of)?;
        xattrs::read(source).map(|xattrs| xattrs::restore(copy, &xattrs)).transpose().map_err(errno_of)?;
        // We may not be in its group, and the copy is ours, so it must not be set-id.
        fs::chownat(copy, "", None, Some(Gid::from_raw(stat.gid)), AtFlags::EMPTY_PATH).ok();
        self.proc_fds.chmod(copy, stat.mode & 0o777)?;
        let time = |(seconds, nanoseconds): Time| Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
        fs::futimens(
            copy,
            &Timestamps { last_access: time(stat.accessed), last_modification: time(stat.stamp.modified) },
        )
    }
}
