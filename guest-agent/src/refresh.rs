//! Brings the kernel's caches and inotify watchers up to date with what the host has changed.
//!
//! Each change is acted out with the system call that would have made it, under a group id that tells the file
//! server to play along without touching the host. The kernel then updates itself as for any local change.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Advice, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::Result;
use rustix::process::setpriority_process;
use vmtool_protocol::guest::{Action, Refresh};
use vmtool_protocol::setup::{SHARES, replay_group};

use crate::sys::as_group;

/// For fewer changes than this, finding out whether anyone watches costs more than it can save.
const MANY: usize = 24;

pub struct Shares(OwnedFd);

impl Shares {
    pub fn open() -> Result<Self> {
        fs::open(SHARES, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Self)
    }

    pub fn refresh(&self, changes: &[Refresh]) {
        // Commands go on reading old files until this is done.
        setpriority_process(None, -20).ok();
        let is_quiet = changes.len() >= MANY && !anyone_watches();
        if is_quiet {
            self.refresh_quietly(changes);
        }
        if !is_quiet || anyone_watches() {
            for change in changes {
                // A failure means that the host has changed the path again, of which we will hear next.
                self.act(path_of(change), change.action).ok();
            }
        }
        setpriority_process(None, 0).ok();
    }

    /// Raises no event, and so takes one request for a replaced file where acting it out takes ten.
    fn refresh_quietly(&self, changes: &[Refresh]) {
        for of_one_path in changes.chunk_by(|a, b| a.path.0 == b.path.0) {
            let path = path_of(&of_one_path[0]);
            let has = |wanted: fn(&Action) -> bool| of_one_path.iter().any(|change| wanted(&change.action));
            if has(|action| !matches!(action, Action::DropCaches | Action::AnnounceWrite | Action::AnnounceAttributes))
                && let Ok(parent) = self.open_path(path.parent().unwrap_or(path), OFlags::PATH)
            {
                revalidate(parent.as_fd(), path.file_name().unwrap_or_default());
            }
            if has(|action| matches!(action, Action::DropCaches)) {
                self.drop_caches(path).ok();
            }
        }
    }

    fn open_path(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    }

    /// Paths are walked before taking a group id, under which lookups are not answered truthfully.
    fn act(&self, path: &Path, action: Action) -> Result<()> {
        let in_parent = |act: &dyn Fn(BorrowedFd<'_>, &OsStr) -> Result<()>| {
            let parent = self.open_path(path.parent().unwrap_or(path), OFlags::PATH)?;
            let name = path.file_name().unwrap_or_default();
            let result = act(parent.as_fd(), name);
            if result.is_err() {
                revalidate(parent.as_fd(), name);
            }
            result
        };
        let create = |make: &dyn Fn(BorrowedFd<'_>, &OsStr) -> Result<()>| {
            in_parent(&|parent, name| as_group(replay_group::CREATE, || make(parent, name)))
        };
        match action {
            Action::RemoveFile => in_parent(&|parent, name| {
                as_group(replay_group::REMOVE_FILE, || fs::unlinkat(parent, name, AtFlags::empty()))
            }),
            Action::RemoveFolder => in_parent(&|parent, name| {
                as_group(replay_group::REMOVE_FOLDER, || {
                    // Swaps in a stand-in first. The real folder may only have moved, and removing it would mark it dead.
                    revalidate(parent, name);
                    fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
                })
            }),
            Action::CreateFile => {
                create(&|parent, name| fs::mknodat(parent, name, FileType::RegularFile, Mode::empty(), 0))
            }
            Action::CreateOther => create(&|parent, name| fs::mknodat(parent, name, FileType::Fifo, Mode::empty(), 0)),
            Action::CreateFolder => create(&|parent, name| fs::mkdirat(parent, name, Mode::empty())),
            Action::CreateSymlink => create(&|parent, name| fs::symlinkat(".", parent, name)),
            Action::DropCaches => self.drop_caches(path),
            Action::AnnounceWrite => {
                // Closing it afterwards raises the event that some watchers wait for.
                let file = self
                    .open_path(path, OFlags::WRONLY | OFlags::NONBLOCK)
                    .or_else(|_| self.open_path(path, OFlags::PATH))?;
                touch(&file, fs::UTIME_OMIT)
            }
            Action::AnnounceAttributes => touch(&self.open_path(path, OFlags::PATH)?, fs::UTIME_NOW),
        }
    }

    fn drop_caches(&self, path: &Path) -> Result<()> {
        let file = self.open_path(path, OFlags::PATH)?;
        let ask_host =
            || fs::statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
        // The kernel drops a file's pages when it hears of a new time, and the real one may not have moved.
        as_group(replay_group::DROP_PAGES, ask_host)?;
        if FileType::from_raw_mode(ask_host()?.stx_mode.into()) == FileType::Directory {
            fs::fadvise(self.open_path(path, OFlags::RDONLY | OFlags::DIRECTORY)?, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }
}

fn path_of(change: &Refresh) -> &Path {
    Path::new(OsStr::from_bytes(&change.path.0))
}

fn anyone_watches() -> bool {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let processes = crate::process::all_commands();
    let mut files = processes.iter().flat_map(|pid| entries(Path::new(&format!("/proc/{pid}/fd"))));
    files.any(|file| {
        file.read_link()
            .is_ok_and(|kind| kind.ends_with("anon_inode:inotify") || kind.ends_with("anon_inode:[fanotify]"))
    })
}

/// Makes the kernel ask the host about a name again. Linking checks that the name is free, and then always fails,
/// as the source is on another file system.
fn revalidate(parent: BorrowedFd<'_>, name: &OsStr) {
    fs::linkat(CWD, "/dev/null", parent, name, AtFlags::empty()).ok();
}

/// Watchers take a change of the modification time alone for a write, and one of both times for new attributes.
fn touch(file: &OwnedFd, access_time: i64) -> Result<()> {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(access_time), last_modification: time(fs::UTIME_NOW) };
    as_group(replay_group::CREATE, || fs::utimensat(file, "", &times, AtFlags::EMPTY_PATH))
}
