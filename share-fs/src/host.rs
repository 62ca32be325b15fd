//! The few ways in which we open and inspect host files. None follows a symlink or leaves its starting folder.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, StatxTimestamp};

use crate::Result;

/// Seconds and nanoseconds.
pub(crate) type Time = (i64, u32);

/// Tells files apart. The birth time is needed because file systems reuse an inode number at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Identity {
    pub device: u64,
    pub inode: u64,
    pub born: Time,
    pub kind: u32,
}

/// What changes whenever a file does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub size: u64,
    pub permissions: u32,
    pub modified: Time,
    pub changed: Time,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Stat {
    pub identity: Identity,
    pub stamp: Stamp,
    pub accessed: Time,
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

/// Stats `name` in the folder `file`, or `file` itself if the name is empty.
pub(crate) fn stat_at(file: impl AsFd, name: &OsStr, trust_birth_time: bool) -> Result<Stat> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let raw = fs::statx(file, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let time = |stamp: StatxTimestamp| (stamp.tv_sec, stamp.tv_nsec);
    let has_birth_time = trust_birth_time && raw.stx_mask & StatxFlags::BTIME.bits() != 0;
    let mode = u32::from(raw.stx_mode);
    Ok(Stat {
        identity: Identity {
            device: fs::makedev(raw.stx_dev_major, raw.stx_dev_minor),
            inode: raw.stx_ino,
            born: if has_birth_time { time(raw.stx_btime) } else { (0, 0) },
            kind: mode & libc::S_IFMT,
        },
        stamp: Stamp {
            size: raw.stx_size,
            permissions: mode & !libc::S_IFMT,
            modified: time(raw.stx_mtime),
            changed: time(raw.stx_ctime),
        },
        accessed: time(raw.stx_atime),
        mode,
        links: raw.stx_nlink,
        uid: raw.stx_uid,
        gid: raw.stx_gid,
        blocks: raw.stx_blocks,
        block_size: raw.stx_blksize,
    })
}

/// A descriptor that names `path` beneath `folder` but cannot read or write it. The empty path is `folder`.
pub(crate) fn open_beneath(folder: BorrowedFd<'_>, path: &Path) -> Result<OwnedFd> {
    /// So many components always fit in `PATH_MAX`.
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
            components.chunks(COMPONENTS_PER_CALL).try_fold(open(folder, Path::new("."))?, |reached, chunk| {
                open(reached.as_fd(), &chunk.iter().collect::<PathBuf>())
            })
        }
    }
}

/// `/proc/self/fd`: the only way to act on exactly the file that a path-only descriptor names.
pub(crate) struct ProcFds(OwnedFd);

impl ProcFds {
    pub fn open() -> Result<Self> {
        fs::open("/proc/self/fd", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map(Self)
    }

    /// The caller must know that `file` is a regular file or a folder.
    pub fn reopen(&self, file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
        // NONBLOCK: a lease that a host program holds must not stall the whole share.
        fs::openat(&self.0, entry(&file), flags | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK, Mode::empty())
    }

    pub fn chmod(&self, file: impl AsFd, mode: u32) -> Result<()> {
        fs::chmodat(&self.0, entry(&file), Mode::from_raw_mode(mode), AtFlags::empty())
    }

    pub fn link(&self, file: impl AsFd, folder: impl AsFd, name: &OsStr) -> Result<()> {
        fs::linkat(&self.0, entry(&file), folder, name, AtFlags::SYMLINK_FOLLOW)
    }

    /// Where the kernel believes `file` to be now. Only a hint: the caller must verify it.
    pub fn whereabouts(&self, file: impl AsFd) -> Result<PathBuf> {
        let target = fs::readlinkat(&self.0, entry(&file), Vec::new())?;
        Ok(std::ffi::OsString::from_vec(target.into_bytes()).into())
    }

    pub fn absolute_path(file: impl AsFd) -> String {
        format!("/proc/self/fd/{}", entry(&file))
    }
}

/// By reference, as the number means nothing once the descriptor is closed.
fn entry(file: &impl AsFd) -> String {
    file.as_fd().as_raw_fd().to_string()
}
