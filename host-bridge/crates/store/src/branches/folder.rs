//! Reads a folder whose content a guest could have written. No symlink is followed, and only regular files are opened.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use vmtool_share_fs::overlay::Overlay;

/// The largest `packed-refs`, reflog or other list that is read.
pub const MAX_LIST_SIZE: u64 = 64 << 20;
/// The most entries that one walk visits.
const MAX_ENTRIES: usize = 1_000_000;

#[derive(Clone)]
enum Root<'o> {
    Disk(Rc<OwnedFd>),
    View(&'o Overlay),
}

/// A folder on the disk, or in an overlay's view. It need not exist. Its methods take paths relative to it.
#[derive(Clone)]
pub struct Folder<'o> {
    root: Root<'o>,
    path: PathBuf,
}

/// Turns the errors that mean "no such file, unless a symlink is followed" into `None`.
fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {
            Ok(None)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn open_beneath(root: &OwnedFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(root, Path::new(".").join(path), flags | OFlags::CLOEXEC, Mode::empty(), resolve)?)
}

impl<'o> Folder<'o> {
    /// Opens the folder at `root`, which is a path that no guest can redirect.
    pub fn on_disk(root: &Path) -> io::Result<Self> {
        let root = rustix::fs::open(root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root: Root::Disk(root.into()), path: PathBuf::new() })
    }

    /// Returns the top of an overlay's view.
    pub fn in_view(overlay: &'o Overlay) -> Self {
        Self { root: Root::View(overlay), path: PathBuf::new() }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { root: self.root.clone(), path: self.path_of(name) }
    }

    fn path_of(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.components().chain(name.as_ref().components()).collect()
    }

    /// Returns the type of the entry `name`, if there is one.
    pub fn kind(&self, name: impl AsRef<Path>) -> io::Result<Option<FileType>> {
        let path = self.path_of(name);
        let mode = match &self.root {
            Root::Disk(root) => if_present(open_beneath(root, &path, OFlags::PATH | OFlags::NOFOLLOW))?
                .map(|file| rustix::fs::fstat(file).map(|stat| stat.st_mode))
                .transpose()?,
            Root::View(overlay) => if_present(overlay.info(&path))?.flatten().map(|info| info.mode),
        };
        Ok(mode.map(FileType::from_raw_mode))
    }

    /// Whether this has the two entries that every git folder has, apart from that of a linked worktree.
    pub fn is_git_folder(&self) -> io::Result<bool> {
        Ok(self.kind("HEAD")?.is_some() && self.kind("objects")?.is_some())
    }

    /// Opens `name`, if it is a regular file.
    pub fn open(&self, name: impl AsRef<Path>) -> io::Result<Option<File>> {
        if self.kind(&name)? != Some(FileType::RegularFile) {
            return Ok(None);
        }
        let path = self.path_of(name);
        let file = if_present(match &self.root {
            Root::Disk(root) => open_beneath(root, &path, OFlags::NONBLOCK | OFlags::NOCTTY).map(File::from),
            Root::View(overlay) => overlay.open_file(&path),
        })?;
        Ok(file.filter(|file| file.metadata().is_ok_and(|metadata| metadata.is_file())))
    }

    /// Reads `name`, if it is a regular file. It is an error if the file has more than `limit` bytes.
    pub fn read(&self, name: impl AsRef<Path>, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.open(&name)? else { return Ok(None) };
        let mut content = Vec::new();
        if file.take(limit + 1).read_to_end(&mut content)? as u64 > limit {
            return Err(io::Error::other(format!("{} is too large", name.as_ref().display())));
        }
        Ok(Some(content))
    }

    /// Reads a list with one item on each line. A missing file is an empty list.
    pub fn lines(&self, name: impl AsRef<Path>) -> io::Result<Vec<String>> {
        let content = self.read(name, MAX_LIST_SIZE)?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&content).lines().take(MAX_ENTRIES).map(str::to_owned).collect())
    }

    /// Returns the paths of the entries in the folder `name`, in order. Anything but a folder has none.
    pub fn entries(&self, name: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
        if self.kind(&name)? != Some(FileType::Directory) {
            return Ok(Vec::new());
        }
        let path = self.path_of(&name);
        let mut names: Vec<OsString> = match &self.root {
            Root::Disk(root) => Dir::new(open_beneath(root, &path, OFlags::DIRECTORY)?)?
                .map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()))
                .take(MAX_ENTRIES)
                .collect::<io::Result<_>>()?,
            Root::View(overlay) => overlay.names_in(&path)?,
        };
        names.retain(|name| name != "." && name != "..");
        names.sort();
        Ok(names.into_iter().map(|entry| name.as_ref().join(entry)).collect())
    }

    /// Returns the paths of all entries below the folder `name`. It looks only into the folders that `enter` accepts.
    pub fn walk(&self, name: impl AsRef<Path>, enter: impl Fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
        let mut found = self.entries(&name)?;
        let mut next = 0;
        while let Some(path) = found.get(next) {
            if enter(path) {
                found.extend(self.entries(path)?);
            }
            if found.len() >= MAX_ENTRIES {
                return Err(io::Error::other(format!("{} has too many files", name.as_ref().display())));
            }
            next += 1;
        }
        Ok(found)
    }
}
