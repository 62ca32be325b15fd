//! The guard's access to the host's files, by absolute path. Only files in a share can be read or listed.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, CWD, Dir, FileType, OFlags};
use rustix::io::Errno;
use zeroize::Zeroizing;

use crate::Result;
use crate::host::{self, BirthTime, ProcFds, Stat};

/// The largest file that the guard reads, which is far more than any git config or key needs.
pub(super) const MAX_FILE_SIZE: usize = 1 << 20;

/// The root folder of a guarded share.
pub(crate) struct ShareRoot {
    pub path: PathBuf,
    pub folder: OwnedFd,
    pub is_writable: bool,
    pub birth_time: BirthTime,
}

/// An entry of a folder.
pub(super) struct DiskEntry {
    pub path: PathBuf,
    pub kind: FileType,
    pub inode: u64,
}

/// The guarded shares, through which the guard inspects the disk.
pub(super) struct GuardDisk {
    pub roots: Vec<ShareRoot>,
    pub proc_fds: ProcFds,
}

impl GuardDisk {
    pub fn writable_roots(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().filter(|root| root.is_writable).map(|root| &*root.path)
    }

    /// Returns whether `path` is in a writable share.
    pub fn is_writable(&self, path: &Path) -> bool {
        self.writable_roots().any(|root| path.starts_with(root))
    }

    /// Returns the share that contains `path`, and the path relative to it.
    fn root_of<'a>(&self, path: &'a Path) -> Option<(&ShareRoot, &'a Path)> {
        self.roots.iter().find_map(|root| Some((root, path.strip_prefix(&root.path).ok()?)))
    }

    pub fn is_shared(&self, path: &Path) -> bool {
        self.root_of(path).is_some()
    }

    fn open(&self, path: &Path) -> Result<OwnedFd> {
        let (root, rest) = self.root_of(path).ok_or(Errno::ACCESS)?;
        host::open_beneath(root.folder.as_fd(), rest)
    }

    /// Returns a file's attributes without following a symlink, or `None` if there is no such file.
    pub fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let stat = match self.root_of(path) {
            Some((root, _)) => self.open(path).and_then(|file| host::stat_at(file, OsStr::new(""), root.birth_time)),
            None => host::stat_at(CWD, path.as_os_str(), BirthTime::Use),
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

    /// Opens a regular file for reading.
    pub fn open_file(&self, path: &Path) -> Result<File> {
        let named = self.open(path)?;
        if host::stat(&named)?.identity.kind() != FileType::RegularFile {
            return Err(Errno::INVAL);
        }
        self.proc_fds.reopen(named, OFlags::RDONLY).map(File::from)
    }

    /// Reads all of a regular file. Fails if it is larger than [`MAX_FILE_SIZE`].
    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        read_all(&self.open_file(path)?, MAX_FILE_SIZE)
    }

    /// Reads all of a regular file of at most `limit` bytes. Fails unless it still has the attributes `stat` afterwards.
    pub fn read_version(&self, path: &Path, stat: &Stat, limit: usize) -> Result<Zeroizing<Vec<u8>>> {
        let size = usize::try_from(stat.stamp.size).ok().filter(|size| *size <= limit).ok_or(Errno::FBIG)?;
        let mut file = self.open_file(path)?;
        // The file may hold secrets. A buffer that never grows leaves no copy of them behind.
        let mut content = Zeroizing::new(vec![0; size]);
        file.read_exact(&mut content).map_err(|_| Errno::STALE)?;
        let now = host::stat(&file)?;
        if (now.identity.inode, now.stamp) == (stat.identity.inode, stat.stamp) {
            Ok(content)
        } else {
            Err(Errno::STALE)
        }
    }

    /// Lists a folder. Fails if it has more than `limit` entries.
    pub fn list(&self, folder: &Path, limit: usize) -> Result<Vec<DiskEntry>> {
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
            found.push(DiskEntry { path, kind, inode: entry.ino() });
        }
        Ok(found)
    }

    /// Visits about `limit` entries below `folder`, breadth first.
    /// It skips the folders that cannot be listed or that `should_enter` rejects.
    pub fn walk_bounded(
        &self,
        folder: &Path,
        limit: usize,
        should_enter: impl Fn(&Path) -> bool,
        mut visit: impl FnMut(&DiskEntry),
    ) {
        let mut pending = VecDeque::from([folder.to_owned()]);
        let mut left = limit;
        while let Some(folder) = pending.pop_front().filter(|_| left > 0) {
            for found in self.list(&folder, limit).unwrap_or_default() {
                left = left.saturating_sub(1);
                visit(&found);
                if found.kind == FileType::Directory && should_enter(&found.path) {
                    pending.push_back(found.path);
                }
            }
        }
    }
}

fn read_all(file: &File, limit: usize) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut content).map_err(|_| Errno::IO)?;
    if content.len() > limit { Err(Errno::FBIG) } else { Ok(content) }
}
