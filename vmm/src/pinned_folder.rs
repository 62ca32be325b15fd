//! Notices when a shared folder is moved, deleted or replaced on the host.
//!
//! The file server holds a share by descriptor, so after `mv project project.old` it would go on writing to the backup.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use vmtool_share_fs::{Layer, Operation};

/// The folder that a path named when the VM started.
///
/// As a layer of a share, it refuses every change once the path stops naming that folder.
#[derive(Clone)]
pub(crate) struct PinnedFolder {
    pub path: Arc<Path>,
    device_and_inode: (u64, u64),
    /// While this is open, no new folder can get the same inode number.
    _folder: Arc<OwnedFd>,
}

impl PinnedFolder {
    /// Opens the folder at the canonical `path`. Symlinks are refused, because an earlier guest may have put one in the
    /// path since it was resolved.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            .map_err(|errno| io::Error::other(format!("cannot share {}: {errno}", path.display())))?;
        let stat = fs::fstat(&folder)?;
        Ok(Self { path: path.into(), device_and_inode: (stat.st_dev, stat.st_ino), _folder: folder.into() })
    }

    /// Whether the path leads to another folder, or to nothing.
    pub fn is_replaced(&self) -> bool {
        match fs::statat(CWD, &*self.path, fs::AtFlags::empty()) {
            Ok(stat) => (stat.st_dev, stat.st_ino) != self.device_and_inode,
            Err(errno) => matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::STALE),
        }
    }
}

impl Layer for PinnedFolder {
    fn hides_files(&self) -> bool {
        false
    }

    fn permits(&self, _operation: Operation<'_>) -> Result<(), Errno> {
        if self.is_replaced() { Err(Errno::STALE) } else { Ok(()) }
    }
}
