//! An undo's access to the host's files. The guest chose the paths, so no symlink is followed in any component.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::files::{self, TemporaryAccess};
use crate::host::{self, ProcFds};
use crate::journal::FoundFile;

/// Opens the host's files by absolute path.
pub struct UndoDisk<'j> {
    root: OwnedFd,
    pub proc_fds: &'j ProcFds,
}

impl<'j> UndoDisk<'j> {
    pub fn new(proc_fds: &'j ProcFds) -> io::Result<Self> {
        Ok(Self { root: fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, proc_fds })
    }

    /// Opens `path` with `O_PATH`. A folder on the way that its owner cannot search is made searchable for a moment.
    pub fn find(&self, path: &Path) -> io::Result<FoundFile> {
        let relative = path.strip_prefix("/").map_err(io::Error::other)?;
        let file = match host::open_beneath(self.root.as_fd(), relative) {
            Err(Errno::ACCESS) => relative.iter().try_fold(self.root.try_clone()?, |folder, name| {
                let _access = TemporaryAccess::new(self.proc_fds, folder.as_fd(), libc::S_IXUSR);
                host::open_beneath(folder.as_fd(), Path::new(name))
            }),
            other => other,
        }?;
        Ok(FoundFile { path: path.to_owned(), stat: host::stat(&file)?, file })
    }

    /// Like [`Self::find`], but returns `None` if there is no such file.
    pub fn find_optional(&self, path: &Path) -> io::Result<Option<FoundFile>> {
        match self.find(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// Lets the owner change a folder's entries until the result is dropped. It does nothing for any other file.
    pub fn grant_access(&self, found: &FoundFile) -> Option<TemporaryAccess<'j>> {
        if !found.stat.identity.is_folder() {
            return None;
        }
        TemporaryAccess::new(self.proc_fds, found.file.as_fd(), libc::S_IRWXU)
    }

    /// Lists a folder, without `.` and `..`.
    pub fn names_in(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        let opened = files::reopen(self.proc_fds, self.find(folder)?.file, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let names = Dir::new(opened)?.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")).collect()
    }
}
