//! An undo's access to the host's files, and to the views of overlays.
//!
//! The guest chose the paths, so no symlink is followed in any component.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::Result;
use crate::files::{self, TemporaryAccess};
use crate::hard_links::names_by_inode;
use crate::host::{self, ProcFds, Stat};
use crate::journal::{FoundFile, Journal};
use crate::overlay::{Overlay, Views};

/// Opens and changes files by absolute path.
pub struct UndoDisk<'j> {
    root: OwnedFd,
    pub proc_fds: &'j ProcFds,
    pub views: &'j Views,
}

impl<'j> UndoDisk<'j> {
    pub fn new(journal: &'j Journal) -> io::Result<Self> {
        let root = fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, proc_fds: &journal.proc_fds, views: journal.views()? })
    }

    /// Opens `path` with `O_PATH`. A folder on the way that its owner cannot search is made searchable for a moment.
    pub fn find(&self, path: &Path) -> io::Result<FoundFile> {
        if let Some((overlay, path)) = self.views.containing(path) {
            return Ok(FoundFile::in_view(overlay, path).or_else(|errno| {
                let parent = path.parent().filter(|_| errno == Errno::ACCESS).ok_or(errno)?;
                let _access = overlay.grant_access(self.proc_fds, parent);
                FoundFile::in_view(overlay, path)
            })?);
        }
        let relative = path.strip_prefix("/").map_err(io::Error::other)?;
        let file = match host::open_beneath(self.root.as_fd(), relative) {
            Err(Errno::ACCESS) => relative.iter().try_fold(self.root.try_clone()?, |folder, name| {
                let _access = TemporaryAccess::new(self.proc_fds, folder.as_fd(), libc::S_IXUSR);
                host::open_beneath(folder.as_fd(), Path::new(name))
            }),
            other => other,
        }?;
        Ok(FoundFile { path: path.to_owned(), stat: host::stat(&file)?, file: file.into(), origin: None })
    }

    /// Like [`Self::find`], but returns `None` if there is no such file.
    pub fn find_optional(&self, path: &Path) -> io::Result<Option<FoundFile>> {
        match self.find(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// Like [`Self::find`], for a file that is about to be changed, moved or linked. In an overlay, it is copied up.
    ///
    /// `changes_mode` says whether it may get another mode or owner.
    pub fn find_for_change(&self, path: &Path, changes_mode: bool) -> io::Result<FoundFile> {
        if let Some((overlay, path)) = self.prepare_change(path)? {
            let _access = path.parent().map(|parent| overlay.grant_access(self.proc_fds, parent));
            if changes_mode {
                overlay.copy_up_for_attributes(path).map(drop)
            } else {
                overlay.copy_up(path).map(drop)
            }?;
        }
        self.find(path)
    }

    /// Returns the overlay that takes the changes of `path`, and the path within its view.
    fn prepare_change<'p>(&self, path: &'p Path) -> Result<Option<(&'j Overlay, &'p Path)>> {
        let Some((overlay, path)) = self.views.containing(path) else { return Ok(None) };
        overlay.take_over_repository(path, None)?;
        Ok(Some((overlay, path)))
    }

    /// Reads a file's attributes again.
    pub fn stat_now(&self, found: &FoundFile) -> io::Result<Stat> {
        let may_be_merged = found.stat.identity.is_folder() && self.views.containing(&found.path).is_some();
        match may_be_merged.then(|| self.find(&found.path)) {
            Some(Ok(now)) => Ok(now.stat),
            _ => Ok(host::stat(&found.file)?),
        }
    }

    /// Opens a regular file for reading, whatever its mode, unless it is an overlay's lower file.
    pub fn open(&self, found: &FoundFile) -> io::Result<File> {
        match found.origin {
            Some(_) if found.stat.identity.kind() == fs::FileType::RegularFile => {
                Ok(self.proc_fds.reopen(&found.file, OFlags::RDONLY)?.into())
            }
            _ => files::reopen(self.proc_fds, &found.file, OFlags::RDONLY),
        }
    }

    /// Finds an overlay's lower file, whether or not the view shows it. Its path is where it is really stored.
    pub fn find_lower(&self, origin: &Path) -> io::Result<FoundFile> {
        let (overlay, relative) = self.views.containing(origin).ok_or(Errno::NOENT)?;
        let lower = overlay.find_lower(relative)?.filter(|it| it.stat.identity.kind() == fs::FileType::RegularFile);
        let lower = lower.ok_or(Errno::NOENT)?;
        Ok(FoundFile {
            path: overlay.real_path_of(&lower),
            file: lower.file,
            stat: lower.stat,
            origin: Some(origin.into()),
        })
    }

    /// Returns a path by which another program can open the file at `path`.
    pub fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        self.views.containing(path).map_or(Ok(path.to_owned()), |(overlay, path)| overlay.real_path(path))
    }

    /// Returns the paths of all files below `roots` by inode number, as a hint. Of a view, it covers the upper files.
    pub fn names_by_inode(&self, roots: &[PathBuf]) -> HashMap<u64, Vec<PathBuf>> {
        let plain: Vec<_> = roots.iter().filter(|root| self.views.containing(root).is_none()).cloned().collect();
        let mut all = names_by_inode(&plain);
        for overlay in self.views.iter() {
            let (upper, root) = (overlay.spec().journal_root(), overlay.journal_root());
            for (inode, paths) in names_by_inode(std::slice::from_ref(&upper)) {
                let in_view = paths.iter().filter_map(|path| Some(root.join(path.strip_prefix(&upper).ok()?)));
                all.entry(inode).or_default().extend(in_view);
            }
        }
        all
    }

    /// Lets the owner change a folder's entries until the result is dropped. It does nothing for any other file.
    pub fn grant_access(&self, found: &FoundFile) -> Vec<TemporaryAccess<'j>> {
        match self.views.containing(&found.path) {
            _ if !found.stat.identity.is_folder() => Vec::new(),
            Some((overlay, path)) => overlay.grant_access(self.proc_fds, path),
            None => Vec::from_iter(TemporaryAccess::new(self.proc_fds, found.file.as_fd(), libc::S_IRWXU)),
        }
    }

    /// Lists a folder, without `.` and `..`.
    pub fn names_in(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        if let Some((overlay, path)) = self.views.containing(folder) {
            let _access = overlay.grant_access(self.proc_fds, path);
            return overlay.names_in(path);
        }
        let opened = files::reopen(self.proc_fds, self.find(folder)?.file, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let names = Dir::new(opened)?.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")).collect()
    }

    /// Has `make` create `name` in `folder`. It is given the descriptor of the folder to create it in.
    pub fn create(
        &self,
        folder: &FoundFile,
        name: &OsStr,
        make: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        match self.prepare_change(&folder.path.join(name))? {
            Some((overlay, path)) => overlay.create_at(path, |folder, _| make(folder)),
            None => make(folder.file.as_fd()),
        }
    }

    /// Shows an overlay's lower file at `path` again. Returns false if it has to be copied there instead.
    pub fn undelete(&self, path: &Path, origin: &Path) -> Result<bool> {
        match (self.prepare_change(path)?, self.views.containing(origin)) {
            (Some((overlay, path)), Some((_, origin))) => overlay.undelete(path, origin),
            _ => Ok(false),
        }
    }

    /// Removes `victim`, which is `name` in `folder`.
    pub fn remove(&self, folder: &FoundFile, name: &OsStr, victim: &FoundFile) -> Result<()> {
        let flags = if victim.stat.identity.is_folder() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match self.prepare_change(&victim.path)? {
            Some((overlay, path)) => {
                let _access = self.grant_access(victim);
                overlay.remove_at(path, flags)
            }
            None => fs::unlinkat(&folder.file, name, flags),
        }
    }

    /// Moves a file from one folder and name to another that is free.
    pub fn rename(&self, from: (&FoundFile, &OsStr), to: (&FoundFile, &OsStr)) -> Result<()> {
        let (old_path, new_path) = (from.0.path.join(from.1), to.0.path.join(to.1));
        match (self.prepare_change(&old_path)?, self.prepare_change(&new_path)?) {
            (Some((overlay, from)), Some((other, to))) if overlay.spec() == other.spec() => {
                overlay.rename_at(from, to, RenameFlags::NOREPLACE)
            }
            (None, None) => match fs::renameat_with(&from.0.file, from.1, &to.0.file, to.1, RenameFlags::NOREPLACE) {
                // Network file systems do not support `RENAME_NOREPLACE`.
                Err(Errno::INVAL) if matches!(self.find_optional(&new_path), Ok(None)) => {
                    fs::renameat(&from.0.file, from.1, &to.0.file, to.1)
                }
                other => other,
            },
            _ => Err(Errno::XDEV),
        }
    }
}
