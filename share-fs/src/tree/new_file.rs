//! Creates a file, folder or symlink in a host folder.

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::Result;

/// A file to create, with its mode or its target.
pub(crate) enum NewFile<'a> {
    /// A regular file, FIFO or socket, as the mode says.
    Node(u32),
    Folder(u32),
    Symlink(&'a OsStr),
}

/// Creates `new` in `folder`. For a regular file, it returns a descriptor for writing.
pub(super) fn make(folder: BorrowedFd<'_>, name: &OsStr, new: &NewFile<'_>) -> Result<Option<OwnedFd>> {
    match *new {
        NewFile::Folder(mode) => fs::mkdirat(folder, name, Mode::from_raw_mode(mode))?,
        NewFile::Symlink(target) => fs::symlinkat(target, folder, name)?,
        NewFile::Node(mode) => match FileType::from_raw_mode(mode) {
            FileType::RegularFile => {
                super::attributes::refuse_setuid_root(mode)?;
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                return fs::openat(folder, name, flags, Mode::from_raw_mode(mode)).map(Some);
            }
            kind @ (FileType::Fifo | FileType::Socket) => {
                fs::mknodat(folder, name, kind, Mode::from_raw_mode(mode), 0)?;
            }
            _ => return Err(Errno::PERM),
        },
    }
    Ok(None)
}

/// Turns `EEXIST` into `ESTALE`, since the guest only creates names that it believes to be free.
///
/// The guest then looks the name up again.
/// As its caller's flags require, it either opens what the host has just made or reports `EEXIST` itself.
pub(super) fn eexist_to_estale(errno: Errno) -> Errno {
    if errno == Errno::EXIST { Errno::STALE } else { errno }
}
