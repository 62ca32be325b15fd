//! Opens and inspects host files without following a symlink or leaving the starting folder.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, StatxTimestamp};

use crate::Result;

/// A file time, as seconds and nanoseconds since 1970.
pub(crate) type Timestamp = (i64, u32);

/// What tells one file from another. It includes the birth time, because file systems reuse inode numbers at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Identity {
    pub device: u64,
    pub inode: u64,
    /// The birth time, or zero where it is unknown or unreliable.
    pub btime: Timestamp,
    /// The file type bits of the mode.
    pub kind: u32,
}

/// The attributes that show whether a file has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub size: u64,
    pub permissions: u32,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
}

impl Stamp {
    /// Returns whether the size or the modification time differs.
    pub fn content_differs(&self, other: &Self) -> bool {
        (self.size, self.mtime) != (other.size, other.mtime)
    }
}

/// A file's attributes, from `statx`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stat {
    pub identity: Identity,
    pub stamp: Stamp,
    pub atime: Timestamp,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub blocks: u64,
    pub block_size: u32,
}

impl Identity {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }
}

/// Whether a file's birth time is made part of its [`Identity`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BirthTime {
    Use,
    Ignore,
}

/// Returns the attributes of the file that a descriptor names, without its birth time.
pub(crate) fn stat(file: impl AsFd) -> Result<Stat> {
    stat_at(file, OsStr::new(""), BirthTime::Ignore)
}

/// Returns the attributes of `name` in the folder `file`, or of `file` itself if the name is empty.
pub(crate) fn stat_at(file: impl AsFd, name: &OsStr, birth_time: BirthTime) -> Result<Stat> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let raw = fs::statx(file, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let time = |stamp: StatxTimestamp| (stamp.tv_sec, stamp.tv_nsec);
    let has_birth_time = birth_time == BirthTime::Use && raw.stx_mask & StatxFlags::BTIME.bits() != 0;
    let mode = u32::from(raw.stx_mode);
    Ok(Stat {
        identity: Identity {
            device: fs::makedev(raw.stx_dev_major, raw.stx_dev_minor),
            inode: raw.stx_ino,
            btime: if has_birth_time { time(raw.stx_btime) } else { (0, 0) },
            kind: mode & libc::S_IFMT,
        },
        stamp: Stamp {
            size: raw.stx_size,
            permissions: mode & !libc::S_IFMT,
            mtime: time(raw.stx_mtime),
            ctime: time(raw.stx_ctime),
        },
        atime: time(raw.stx_atime),
        mode,
        links: raw.stx_nlink,
        uid: raw.stx_uid,
        gid: raw.stx_gid,
        blocks: raw.stx_blocks,
        block_size: raw.stx_blksize,
    })
}

/// Opens `path` beneath `folder` with `O_PATH`, so the descriptor cannot read or write.
/// The empty path is `folder` itself.
pub(crate) fn open_beneath(folder: BorrowedFd<'_>, path: &Path) -> Result<OwnedFd> {
    /// A longer path than `PATH_MAX` is opened in parts of this many components, which always fit.
    const COMPONENTS_PER_CALL: usize = 15;
    let open = |folder: BorrowedFd<'_>, path: &Path| {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(folder, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
    };
    match path.as_os_str().len() {
        0 => open(folder, Path::new(".")),
        1..4096 => open(folder, path),
        _ => {
            let components: Vec<_> = path.iter().collect();
            let mut reached = open(folder, Path::new("."))?;
            for chunk in components.chunks(COMPONENTS_PER_CALL) {
                reached = open(reached.as_fd(), &chunk.iter().collect::<PathBuf>())?;
            }
            Ok(reached)
        }
    }
}

/// The folder `/proc/self/fd`, which is the only way to act on exactly the file that an `O_PATH` descriptor names.
#[derive(Clone)]
pub(crate) struct ProcFds(Arc<OwnedFd>);

impl ProcFds {
    pub fn open() -> Result<Self> {
        fs::open("/proc/self/fd", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .map(|folder| Self(folder.into()))
    }

    /// Opens `file` again with `flags`. The caller must know that it is a regular file or a folder.
    pub fn reopen(&self, file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
        // Without NONBLOCK, a lease that a host program holds on the file would stall the whole share.
        fs::openat(&self.0, fd_name(&file), flags | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK, Mode::empty())
    }

    pub fn chmod(&self, file: impl AsFd, mode: u32) -> Result<()> {
        fs::chmodat(&self.0, fd_name(&file), Mode::from_raw_mode(mode), AtFlags::empty())
    }

    /// Creates a hard link to `file` as `name` in `folder`.
    pub fn link(&self, file: impl AsFd, folder: impl AsFd, name: &OsStr) -> Result<()> {
        fs::linkat(&self.0, fd_name(&file), folder, name, AtFlags::SYMLINK_FOLLOW)
    }

    /// Returns the path that the kernel has for `file`. It is only a hint, which the caller must verify.
    pub fn current_path(&self, file: impl AsFd) -> Result<PathBuf> {
        let target = fs::readlinkat(&self.0, fd_name(&file), Vec::new())?;
        Ok(std::ffi::OsString::from_vec(target.into_bytes()).into())
    }

    /// Returns a path that names `file`, for system calls that take no descriptor.
    pub fn absolute_path(file: impl AsFd) -> String {
        format!("/proc/self/fd/{}", fd_name(&file))
    }
}

/// Returns the name of `file` in `/proc/self/fd`.
/// It borrows the descriptor, since the number is only valid while that is open.
fn fd_name(file: &impl AsFd) -> String {
    file.as_fd().as_raw_fd().to_string()
}
