//! Updates the guest kernel's caches and inotify watchers after the host has changed files in a share.
//!
//! Each change is replayed with the system call that would have made it, under a reserved group id. The file server
//! answers such a request as if it had worked, without touching the host. The kernel then updates its caches and raises
//! events as it does for any local change.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{
    self, Advice, AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, StatxFlags, Timespec, Timestamps,
};
use rustix::io::Result;
use rustix::process::setpriority_process;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::guest::{Refresh, RefreshAction, StalePath};
use vmtool_protocol::setup::replay_group;
use vmtool_trace::OrTrace;

use crate::sys::with_fsgid;

/// The number of changed names in a folder from which it pays to list it.
const MIN_NAMES_TO_LIST: usize = 3;
/// How many entries are listed for each changed name at most. A lookup costs about as much as that many entries.
const ENTRIES_PER_NAME: usize = 8;
const HIGHEST_PRIORITY: i32 = -20;
const DEFAULT_PRIORITY: i32 = 0;

/// Applies the host's changes to the guest's view of the shares.
pub struct Refresher {
    /// The folder that holds all shares by number. The path of each change is relative to it.
    shares: OwnedFd,
}

impl Refresher {
    /// `folder` is the mount point of a virtio-fs device.
    pub fn open(folder: &str) -> Result<Self> {
        Ok(Self { shares: fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())? })
    }

    /// Replays `changes` in order.
    pub fn refresh(&self, changes: &[Refresh]) {
        with_highest_priority(|| {
            for change in changes {
                // An error means that the host has changed the path again, which the next refresh will report.
                self.replay(path_of(&change.path), change.action).ok();
            }
        });
        tracing::trace!(changes = changes.len(), "replayed the host's changes");
    }

    /// Updates the caches without raising events. Returns `false` if a process watches for events, and so needs a replay.
    ///
    /// The file server must send attributes with every part of a listing.
    pub fn invalidate_unless_watched(&self, paths: &[StalePath]) -> bool {
        with_highest_priority(|| {
            if any_process_watches() {
                return false;
            }
            for stale in paths {
                // As in a replay, an error means that the host has changed the path again.
                self.invalidate_path(stale, true).ok();
            }
            // A watcher may have started in the meantime.
            !any_process_watches()
        })
    }

    /// Updates the caches without raising events, by looking each changed name up.
    pub(super) fn invalidate(&self, paths: &[StalePath]) {
        for stale in paths {
            self.invalidate_path(stale, false).ok();
        }
    }

    fn invalidate_path(&self, stale: &StalePath, may_list: bool) -> Result<()> {
        let path = path_of(&stale.path);
        let is_dropped = stale.drop_caches && self.drop_caches(path).is_ok();
        let mut names: Vec<_> = stale.changed_names.0.split(|byte| *byte == b'/').filter(|it| !it.is_empty()).collect();
        if names.is_empty() {
            return Ok(());
        }
        // A cached listing would not reach the file server.
        if may_list && is_dropped && names.len() >= MIN_NAMES_TO_LIST {
            self.list_to_revalidate(path, &mut names).ok();
        }
        let folder = self.open_path(path, OFlags::PATH)?;
        for name in names {
            revalidate(folder.as_fd(), OsStr::from_bytes(name));
        }
        Ok(())
    }

    /// Lists the first part of `folder`, and removes from the sorted `names` those that it has seen.
    ///
    /// The kernel updates its cache from each entry, and one request brings about twenty of them.
    fn list_to_revalidate(&self, folder: &Path, names: &mut Vec<&[u8]>) -> Result<()> {
        let folder = self.open_path(folder, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&folder, &mut buffer);
        for _ in 0..names.len() * ENTRIES_PER_NAME {
            let Some(entry) = entries.next().transpose()? else { break };
            if let Ok(index) = names.binary_search(&entry.file_name().to_bytes()) {
                names.remove(index);
            }
            if names.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Opens a path below the shares without following any symlink.
    fn open_path(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(&self.shares, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    }

    /// Returns the folder that holds `path`, and the last component of `path`.
    fn open_parent<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let parent = self.open_path(path.parent().unwrap_or(path), OFlags::PATH)?;
        Ok((parent, path.file_name().unwrap_or_default()))
    }

    /// Replays one change with the system call that would have made it.
    fn replay(&self, path: &Path, action: RefreshAction) -> Result<()> {
        match action {
            RefreshAction::RemoveFile => self.replay_in_parent(path, replay_group::REMOVE_FILE, |parent, name| {
                fs::unlinkat(parent, name, AtFlags::empty())
            }),
            RefreshAction::RemoveFolder => self.replay_in_parent(path, replay_group::REMOVE_FOLDER, |parent, name| {
                // Under this group the lookup returns a placeholder folder, and that is what gets removed. The real
                // folder may only have moved, and removing it would make the kernel mark its inode as dead.
                revalidate(parent, name);
                fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
            }),
            RefreshAction::CreateFile => self.replay_in_parent(path, replay_group::CREATE, |parent, name| {
                fs::mknodat(parent, name, FileType::RegularFile, Mode::empty(), 0)
            }),
            RefreshAction::CreateOther => self.replay_in_parent(path, replay_group::CREATE, |parent, name| {
                fs::mknodat(parent, name, FileType::Fifo, Mode::empty(), 0)
            }),
            RefreshAction::CreateFolder => self
                .replay_in_parent(path, replay_group::CREATE, |parent, name| fs::mkdirat(parent, name, Mode::empty())),
            RefreshAction::CreateSymlink => {
                self.replay_in_parent(path, replay_group::CREATE, |parent, name| fs::symlinkat(".", parent, name))
            }
            RefreshAction::DropCaches => self.drop_caches(path),
            RefreshAction::AnnounceWrite => {
                // Closing a file that was open for writing raises `IN_CLOSE_WRITE`, which some watchers wait for.
                let file = self
                    .open_path(path, OFlags::WRONLY | OFlags::NONBLOCK)
                    .or_else(|_| self.open_path(path, OFlags::PATH))?;
                touch(&file, fs::UTIME_OMIT)
            }
            RefreshAction::AnnounceAttributes => touch(&self.open_path(path, OFlags::PATH)?, fs::UTIME_NOW),
        }
    }

    /// Runs `operation` under `group` on the parent and name of `path`, and revalidates the name if it fails.
    ///
    /// The parent is opened before the group is switched, because the file server fakes lookups under a replay group.
    fn replay_in_parent(
        &self,
        path: &Path,
        group: u32,
        operation: impl FnOnce(BorrowedFd<'_>, &OsStr) -> Result<()>,
    ) -> Result<()> {
        let (parent, name) = self.open_parent(path)?;
        let result = with_fsgid(group, || operation(parent.as_fd(), name));
        if result.is_err() {
            revalidate(parent.as_fd(), name);
        }
        result
    }

    /// Makes the kernel fetch the attributes of `path` again, and drop its cached content or listing.
    fn drop_caches(&self, path: &Path) -> Result<()> {
        let file = self.open_path(path, OFlags::PATH)?;
        let stat_on_host =
            || fs::statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
        // The kernel drops a file's pages when it sees a new mtime. The real mtime may be unchanged, so the file server
        // answers the first request with a false one. The second request fetches the real attributes.
        with_fsgid(replay_group::DROP_PAGES, stat_on_host)?;
        let file_type = FileType::from_raw_mode(stat_on_host()?.stx_mode.into());
        if file_type == FileType::Directory {
            fs::fadvise(self.open_path(path, OFlags::RDONLY | OFlags::DIRECTORY)?, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }
}

fn path_of(path: &Bytes) -> &Path {
    Path::new(OsStr::from_bytes(&path.0))
}

/// Runs `refresh` ahead of the commands, which keep reading stale files until it is done.
fn with_highest_priority<T>(refresh: impl FnOnce() -> T) -> T {
    setpriority_process(None, HIGHEST_PRIORITY).ok_or_trace("raise the priority for a refresh");
    let result = refresh();
    setpriority_process(None, DEFAULT_PRIORITY).ok_or_trace("restore the priority after a refresh");
    result
}

/// Whether any command or background job holds an inotify or fanotify descriptor.
fn any_process_watches() -> bool {
    for pid in crate::process::all_command_pids() {
        let Ok(descriptors) = std::fs::read_dir(format!("/proc/{pid}/fd")) else { continue };
        for descriptor in descriptors.flatten() {
            if let Ok(target) = descriptor.path().read_link()
                && (target.ends_with("anon_inode:inotify") || target.ends_with("anon_inode:[fanotify]"))
            {
                return true;
            }
        }
    }
    false
}

/// Makes the kernel look `name` up on the host again.
fn revalidate(parent: BorrowedFd<'_>, name: &OsStr) {
    // `linkat` checks that the name is free, and then always fails because the source is on another file system.
    fs::linkat(CWD, "/dev/null", parent, name, AtFlags::empty()).ok();
}

/// Replays a change of a file's timestamps, to raise an event.
///
/// With `UTIME_OMIT` for the access time, only the mtime changes, which raises `IN_MODIFY`. With `UTIME_NOW` both times
/// change, which raises `IN_ATTRIB`.
fn touch(file: &OwnedFd, access_time: i64) -> Result<()> {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(access_time), last_modification: time(fs::UTIME_NOW) };
    with_fsgid(replay_group::CREATE, || fs::utimensat(file, "", &times, AtFlags::EMPTY_PATH))
}
