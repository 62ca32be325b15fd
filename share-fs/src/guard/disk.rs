//! The host's files by absolute path, as the guard looks at them. Only those in a share can be read or listed.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, CWD, Dir, FileType, OFlags};
use rustix::io::Errno;

use crate::Result;
use crate::host::{self, ProcFds, Stat};

/// Far more than any git config or key has.
pub(super) const MAX_FILE: usize = 1 << 20;

/// A share.
pub(crate) struct Root {
    pub path: PathBuf,
    pub folder: OwnedFd,
    pub is_writable: bool,
    pub trust_birth_time: bool,
}

pub(super) struct Found {
    pub path: PathBuf,
    pub kind: FileType,
    pub inode: u64,
}

pub(super) struct Disk {
    pub roots: Vec<Root>,
    pub proc_fds: ProcFds,
}

impl Disk {
    pub fn writable_roots(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().filter(|root| root.is_writable).map(|root| &*root.path)
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.writable_roots().any(|root| path.starts_with(root))
    }

    fn root_of<'a>(&self, path: &'a Path) -> Option<(&Root, &'a Path)> {
        self.roots.iter().find_map(|root| Some((root, path.strip_prefix(&root.path).ok()?)))
    }

    pub fn is_shared(&self, path: &Path) -> bool {
        self.root_of(path).is_some()
    }

    fn open(&self, path: &Path) -> Result<OwnedFd> {
        let (root, rest) = self.root_of(path).ok_or(Errno::ACCESS)?;
        host::open_beneath(root.folder.as_fd(), rest)
    }

    /// Of a symlink itself. `None` if nothing is there.
    pub fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let stat = match self.root_of(path) {
            Some((root, _)) => {
                self.open(path).and_then(|file| host::stat_at(file, OsStr::new(""), root.trust_birth_time))
            }
            None => host::stat_at(CWD, path.as_os_str(), true),
        };
        match stat {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        let target = match self.root_of(path) {
            Some(_) => fs::readlinkat(self.open(path)?, "", Vec::new())?,
            None => fs::readlinkat(CWD, path, Vec::new())?,
        };
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// The whole of a regular file of modest size.
    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let named = self.open(path)?;
        if host::stat_at(&named, OsStr::new(""), false)?.identity.kind() != FileType::RegularFile {
            return Err(Errno::INVAL);
        }
        let mut content = Vec::new();
        let file = File::from(self.proc_fds.reopen(named, OFlags::RDONLY)?);
        file.take(MAX_FILE as u64 + 1).read_to_end(&mut content).map_err(|_| Errno::IO)?;
        if content.len() > MAX_FILE { Err(Errno::FBIG) } else { Ok(content) }
    }

    /// Fails if the folder has more than `limit` entries.
    pub fn list(&self, folder: &Path, limit: usize) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        for entry in Dir::new(self.proc_fds.reopen(self.open(folder)?, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if matches!(name, b"." | b"..") {
                continue;
            }
            if found.len() == limit {
                return Err(Errno::TOOBIG);
            }
            let path = folder.join(OsStr::from_bytes(name));
            let kind = match entry.file_type() {
                FileType::Unknown => self.stat(&path)?.map_or(FileType::Unknown, |stat| stat.identity.kind()),
                known => known,
            };
            found.push(Found { path, kind, inode: entry.ino() });
        }
        Ok(found)
    }

    /// Up to `limit` entries below `folder`, the shallowest first, from the folders that can be read and that
    /// `enters` accepts.
    pub fn skim(&self, folder: &Path, limit: usize, enters: impl Fn(&Path) -> bool, mut visit: impl FnMut(&Found)) {
        let (mut waiting, mut left) = (VecDeque::from([folder.to_owned()]), limit);
        while let Some(folder) = waiting.pop_front().filter(|_| left > 0) {
            for found in self.list(&folder, limit).unwrap_or_default() {
                left = left.saturating_sub(1);
                visit(&found);
                if found.kind == FileType::Directory && enters(&found.path) {
                    waiting.push_back(found.path);
                }
            }
        }
    }
}
