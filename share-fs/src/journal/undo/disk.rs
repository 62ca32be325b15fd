//! The host's files, by paths that the guest chose. No symlink is followed, in any part of a path.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::host::{self, ProcFds, Stat};
use crate::journal::Subject;
use crate::journal::files::{self, Unlocked};

pub struct Disk<'j> {
    top: OwnedFd,
    pub proc_fds: &'j ProcFds,
}

/// A descriptor that only names a file.
pub struct Found {
    pub path: PathBuf,
    pub file: OwnedFd,
    pub stat: Stat,
}

impl Found {
    pub fn subject(&self) -> Subject<'_> {
        Subject { path: &self.path, file: self.file.as_fd(), stat: &self.stat }
    }

    pub fn stat_now(&self) -> io::Result<Stat> {
        Ok(host::stat_at(&self.file, OsStr::new(""), false)?)
    }
}

impl<'j> Disk<'j> {
    pub fn new(proc_fds: &'j ProcFds) -> io::Result<Self> {
        Ok(Self { top: fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, proc_fds })
    }

    /// A folder that the guest has closed to its owner is opened for a moment.
    pub fn find(&self, path: &Path) -> io::Result<Found> {
        let relative = path.strip_prefix("/").map_err(io::Error::other)?;
        let file = match host::open_beneath(self.top.as_fd(), relative) {
            Err(Errno::ACCESS) => relative.iter().try_fold(self.top.try_clone()?, |folder, name| {
                let _unlocked = Unlocked::new(self.proc_fds, folder.as_fd(), libc::S_IXUSR);
                host::open_beneath(folder.as_fd(), Path::new(name))
            }),
            other => other,
        }?;
        Ok(Found { path: path.to_owned(), stat: host::stat_at(&file, OsStr::new(""), false)?, file })
    }

    pub fn find_if_there(&self, path: &Path) -> io::Result<Option<Found>> {
        match self.find(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// Lets us change a folder's entries.
    pub fn unlock(&self, found: &Found) -> Option<Unlocked<'j>> {
        found.stat.identity.is_folder().then(|| Unlocked::new(self.proc_fds, found.file.as_fd(), libc::S_IRWXU))?
    }

    pub fn names_in(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        let opened = files::reopen(self.proc_fds, self.find(folder)?.file, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let names = Dir::new(opened)?.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")).collect()
    }
}
