//! Lists, copies and deletes trees of files through descriptors, following no symlink.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::Result;
use crate::files::{self, TemporaryAccess, errno_of};
use crate::host::{self, BirthTime, ProcFds, Stat, Timestamp};

/// The most entries of a folder that are listed.
const MAX_ENTRIES: usize = 4_000_000;
/// Makes a system call act on the file that a descriptor names, even if that is a symlink.
const THE_FILE_ITSELF: AtFlags = AtFlags::EMPTY_PATH.union(AtFlags::SYMLINK_NOFOLLOW);

/// A name in a folder.
pub(crate) struct Listed {
    pub name: OsString,
    pub inode: u64,
    pub kind: FileType,
}

/// What [`copy`] does with a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Copy,
    /// Makes a hard link to a regular file, or a copy if the file system refuses that.
    Link,
    /// Copies it if it is a folder, and otherwise skips it.
    OnlyFolder,
    Skip,
}

/// Whose files are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The overlay's, whose modes may be lifted for a moment.
    Overlay,
    /// The user's, which must not be changed, and which may disappear meanwhile.
    Host,
}

pub fn list(proc_fds: &ProcFds, folder: BorrowedFd<'_>) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for entry in Dir::new(proc_fds.reopen(folder, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if listed.len() == MAX_ENTRIES {
            return Err(Errno::TOOBIG);
        }
        if name != "." && name != ".." {
            listed.push(Listed { name: name.to_owned(), inode: entry.ino(), kind: entry.file_type() });
        }
    }
    Ok(listed)
}

pub fn names(proc_fds: &ProcFds, folder: BorrowedFd<'_>) -> Result<Vec<OsString>> {
    Ok(list(proc_fds, folder)?.into_iter().map(|entry| entry.name).collect())
}

/// Deletes everything in `folder`, whatever the modes.
pub fn clear(proc_fds: &ProcFds, folder: BorrowedFd<'_>) -> Result<()> {
    // Each folder is visited twice: to delete its files and queue its subfolders, and after those to delete itself.
    let mut pending = vec![(PathBuf::new(), false)];
    while let Some((path, is_cleared)) = pending.pop() {
        if is_cleared {
            if let Some((parent, name)) = path.parent().zip(path.file_name()) {
                fs::unlinkat(host::open_beneath(folder, parent)?, name, AtFlags::REMOVEDIR)?;
            }
            continue;
        }
        let inner = if path.as_os_str().is_empty() {
            folder.try_clone_to_owned().map_err(errno_of)?
        } else {
            host::open_beneath(folder, &path)?
        };
        if host::stat(&inner)?.mode & libc::S_IRWXU != libc::S_IRWXU {
            proc_fds.chmod(&inner, libc::S_IRWXU)?;
        }
        pending.push((path.clone(), true));
        for name in names(proc_fds, inner.as_fd())? {
            match fs::unlinkat(&inner, &name, AtFlags::empty()) {
                Err(Errno::ISDIR) => pending.push((path.join(name), false)),
                other => other?,
            }
        }
    }
    Ok(())
}

/// Copies everything in `from` to `to`, with modes and times, as `choose` says for each relative path.
///
/// Names that `to` has already are left as they are. Hard links among the copied files are kept.
pub fn copy(
    proc_fds: &ProcFds,
    from: BorrowedFd<'_>,
    to: BorrowedFd<'_>,
    source: Source,
    choose: impl Fn(&Path) -> Action,
) -> Result<()> {
    let mut first_names = HashMap::<u64, PathBuf>::new();
    let mut accesses = Vec::new();
    let mut folders = vec![(PathBuf::new(), host::stat(from)?)];
    let mut next = 0;
    while let Some((path, _)) = folders.get(next).cloned() {
        next += 1;
        let Some(folder) = source.tolerate(host::open_beneath(from, &path))? else { continue };
        if source == Source::Overlay {
            accesses.extend(TemporaryAccess::new(proc_fds, folder.as_fd(), libc::S_IRUSR | libc::S_IXUSR));
        }
        let target = host::open_beneath(to, &path)?;
        for name in source.tolerate(names(proc_fds, folder.as_fd()))?.unwrap_or_default() {
            let path = path.join(&name);
            let action = choose(&path);
            if action == Action::Skip {
                continue;
            }
            let Some(file) = source.tolerate(host::open_beneath(folder.as_fd(), name.as_ref()))? else { continue };
            let stat = host::stat(&file)?;
            let exists = host::stat_at(&target, &name, BirthTime::Ignore).is_ok();
            if stat.identity.is_folder() {
                if !exists {
                    fs::mkdirat(&target, &name, Mode::RWXU)?;
                }
                folders.push((path, stat));
            } else if exists
                || action == Action::OnlyFolder
                || (action == Action::Link && proc_fds.link(&file, &target, &name).is_ok())
            {
                continue;
            } else if let Some(first) = first_names.get(&stat.identity.inode).filter(|_| stat.links > 1) {
                proc_fds.link(host::open_beneath(to, first)?, &target, &name)?;
            } else {
                let copy =
                    source.tolerate(copy_file(proc_fds, (file.as_fd(), &stat), source, (target.as_fd(), &name)))?;
                if copy.is_some() && stat.links > 1 {
                    first_names.insert(stat.identity.inode, path);
                }
            }
        }
    }
    // Folders get their attributes last, since adding entries changes their times and may need more rights.
    for (path, stat) in folders.iter().skip(1).rev() {
        let mode = if source == Source::Host { stat.mode | libc::S_IRWXU } else { stat.mode };
        copy_attributes(proc_fds, host::open_beneath(to, path)?.as_fd(), &Stat { mode, ..*stat })?;
    }
    Ok(())
}

impl Source {
    /// Returns `None` for a file of the user's that has disappeared, or that the guest could not have read either.
    fn tolerate<T>(self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(Errno::NOENT | Errno::ACCESS) if self == Self::Host => Ok(None),
            other => other.map(Some),
        }
    }
}

/// Copies a file other than a folder to a new name, with its attributes. Returns an `O_PATH` descriptor of the copy.
pub fn copy_file(
    proc_fds: &ProcFds,
    (file, stat): (BorrowedFd<'_>, &Stat),
    source: Source,
    (folder, name): (BorrowedFd<'_>, &OsStr),
) -> Result<OwnedFd> {
    match stat.identity.kind() {
        FileType::RegularFile => {
            let content = match source {
                Source::Overlay => files::reopen(proc_fds, file, OFlags::RDONLY).map_err(errno_of)?,
                Source::Host => proc_fds.reopen(file, OFlags::RDONLY)?.into(),
            };
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
            let copy = File::from(fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?);
            files::copy(&content, &copy, stat.stamp.size, || ()).map_err(errno_of)?;
        }
        FileType::Symlink => fs::symlinkat(fs::readlinkat(file, "", Vec::new())?, folder, name)?,
        kind @ (FileType::Fifo | FileType::Socket) => fs::mknodat(folder, name, kind, Mode::RUSR, 0)?,
        _ => return Err(Errno::PERM),
    }
    let copy = host::open_beneath(folder, name.as_ref())?;
    copy_attributes(proc_fds, copy.as_fd(), stat)?;
    Ok(copy)
}

/// Gives `copy` the mode and the times in `stat`, and the owner and group as far as we may.
pub fn copy_attributes(proc_fds: &ProcFds, copy: BorrowedFd<'_>, stat: &Stat) -> Result<()> {
    let chown = |uid| fs::chownat(copy, "", uid, Some(Gid::from_raw(stat.gid)), THE_FILE_ITSELF);
    let has_same_owner = chown(Some(Uid::from_raw(stat.uid))).is_ok();
    if !has_same_owner {
        // This fails as well if we are not in the file's group.
        chown(None).ok();
    }
    if stat.identity.kind() != FileType::Symlink {
        let keeps_set_id = stat.identity.is_folder() || (has_same_owner && stat.uid != 0);
        proc_fds.chmod(copy, stat.mode & if keeps_set_id { 0o7777 } else { 0o777 })?;
    }
    set_times(copy, stat)
}

/// Gives `file` the access and modification times in `stat`.
pub fn set_times(file: BorrowedFd<'_>, stat: &Stat) -> Result<()> {
    let time = |(seconds, nanoseconds): Timestamp| Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
    let times = Timestamps { last_access: time(stat.atime), last_modification: time(stat.stamp.mtime) };
    fs::utimensat(file, "", &times, THE_FILE_ITSELF)
}

/// Sets the modification time of `folder` to now.
pub fn touch(folder: BorrowedFd<'_>) -> Result<()> {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(fs::UTIME_OMIT), last_modification: time(fs::UTIME_NOW) };
    fs::utimensat(folder, "", &times, THE_FILE_ITSELF)
}
