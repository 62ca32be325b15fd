//! Updates the guest kernel's caches and inotify watchers after the host has changed files in a share.
//!
//! Each change is replayed with the system call that would have made it, under a reserved group id. The file server
//! answers such a request as if it had worked, without touching the host. The kernel then updates its caches and raises
//! events as it does for any local change.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Advice, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::Result;
use rustix::process::setpriority_process;
use vmtool_protocol::guest::{Refresh, RefreshAction};
use vmtool_protocol::setup::replay_group;
use vmtool_trace::OrTrace;

use crate::sys::with_fsgid;

/// The number of changes from which it pays to check for watchers. For fewer, the check costs more than it can save.
const MIN_CHANGES_TO_CHECK_WATCHERS: usize = 24;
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

    /// Applies `changes` in order. A large batch only invalidates the caches, as long as no process watches for events.
    pub fn refresh(&self, changes: &[Refresh]) {
        // Commands keep reading stale files until this is done.
        setpriority_process(None, HIGHEST_PRIORITY).ok_or_trace("raise the priority for a refresh");
        let mut needs_replay = true;
        if changes.len() >= MIN_CHANGES_TO_CHECK_WATCHERS && !any_process_watches() {
            self.invalidate(changes);
            // A watcher may have started in the meantime.
            needs_replay = any_process_watches();
        }
        if needs_replay {
            for change in changes {
                // An error means that the host has changed the path again, which the next refresh will report.
                self.replay(path_of(change), change.action).ok();
            }
        }
        setpriority_process(None, DEFAULT_PRIORITY).ok_or_trace("restore the priority after a refresh");
        tracing::trace!(changes = changes.len(), replayed = needs_replay, "refreshed the shares");
    }

    /// Updates the caches without raising events. A replaced file takes one FUSE request this way, and ten to replay.
    pub(super) fn invalidate(&self, changes: &[Refresh]) {
        for same_path in changes.chunk_by(|a, b| a.path.0 == b.path.0) {
            let path = path_of(&same_path[0]);
            if same_path.iter().any(|change| creates_or_removes(change.action))
                && let Ok((parent, name)) = self.open_parent(path)
            {
                revalidate(parent.as_fd(), name);
            }
            if same_path.iter().any(|change| matches!(change.action, RefreshAction::DropCaches)) {
                // As in a replay, an error means that the host has changed the path again.
                self.drop_caches(path).ok();
            }
        }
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

fn path_of(change: &Refresh) -> &Path {
    Path::new(OsStr::from_bytes(&change.path.0))
}

fn creates_or_removes(action: RefreshAction) -> bool {
    !matches!(action, RefreshAction::DropCaches | RefreshAction::AnnounceWrite | RefreshAction::AnnounceAttributes)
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
