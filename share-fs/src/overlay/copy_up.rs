//! Copies lower files to the upper tree, so that they can be changed. None of this changes the view.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::bases::Keep;
use super::view::LowerFile;
use super::{Entry, Overlay, trees};
use crate::Result;
use crate::files::{self, TemporaryAccess, errno_of};
use crate::host::{self, ProcFds, Stat};

/// The name in `tmp/` of a copy that is not in place yet.
const COPY: &str = "copy";

/// Splits a path other than the root's into its folder and its name.
pub(super) fn split(path: &Path) -> Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or(Errno::INVAL)
}

impl Overlay {
    /// Returns the upper folder at `path`, after creating it and the folders above it where they are only lower ones.
    pub(super) fn upper_folder(&self, path: &Path) -> Result<Arc<OwnedFd>> {
        let mut missing = Vec::new();
        let mut folder = None;
        for ancestor in path.ancestors() {
            match self.find_upper(ancestor)? {
                Some(upper) if !upper.stat.identity.is_folder() => return Err(Errno::NOTDIR),
                Some(upper) => folder = Some(upper.file),
                None => missing.push(ancestor),
            }
            if folder.is_some() {
                break;
            }
        }
        for path in missing.into_iter().rev() {
            let stat = self.find(path)?.stat;
            if !stat.identity.is_folder() {
                return Err(Errno::NOTDIR);
            }
            folder = Some(
                self.place(path, |temporary, name| {
                    fs::mkdirat(temporary, name, Mode::RWXU)?;
                    let copy = host::open_beneath(temporary, name.as_ref())?;
                    // The view shows the lower folder's mode, so this one can let us add files to it.
                    trees::copy_attributes(
                        &self.0.proc_fds,
                        copy.as_fd(),
                        &Stat { mode: stat.mode | libc::S_IRWXU, ..stat },
                    )?;
                    Ok(copy)
                })?
                .into(),
            );
        }
        folder.ok_or(Errno::NOENT)
    }

    /// Has `make` create a file under a temporary name, and moves it to `path`. The folder there keeps its times.
    fn place(&self, path: &Path, make: impl FnOnce(BorrowedFd<'_>, &OsStr) -> Result<OwnedFd>) -> Result<OwnedFd> {
        let (parent, name) = split(path)?;
        let before = self.find(parent)?;
        let folder = before.upper.as_ref().ok_or(Errno::NOENT)?.file.as_fd();
        let placed = make(self.0.temporary.as_fd(), COPY.as_ref()).and_then(|copy| {
            let _access = TemporaryAccess::new(&self.0.proc_fds, folder, libc::S_IRWXU);
            fs::renameat(&self.0.temporary, COPY, folder, name).map(|()| copy)
        });
        match placed {
            Ok(_) => trees::set_times(folder, &before.stat)?,
            Err(_) => self.clear_folder(self.0.temporary.as_fd())?,
        }
        placed
    }

    /// Copies the file at `path` to the upper tree, unless it is there. For a folder, its entries are not copied.
    pub(crate) fn copy_up(&self, path: &Path) -> Result<Entry> {
        self.copy_up_using(path, None)
    }

    /// Gives the empty file `copy` all that a copy-up takes from the regular file `source`, and syncs it.
    pub(crate) fn fill_copy(proc_fds: &ProcFds, source: &File, copy: &File, stat: &Stat) -> Result<()> {
        files::copy(source, copy, stat.stamp.size, || ()).map_err(errno_of)?;
        trees::copy_attributes(proc_fds, copy.as_fd(), stat)?;
        fs::fsync(copy)
    }

    /// Like [`Self::copy_up`]. `prepared` is a file without a name that [`Self::fill_copy`] has filled, with the attributes
    /// of its source. It is used if that is still the file at `path`.
    pub(crate) fn copy_up_using(&self, path: &Path, prepared: Option<(&File, &Stat)>) -> Result<Entry> {
        let _lock = self.lock_for_change()?;
        let entry = self.find(path)?;
        let Some(lower) = entry.only_lower() else { return Ok(entry) };
        if entry.is_folder() {
            self.upper_folder(path)?;
            return self.find(path);
        }
        self.upper_folder(split(path)?.0)?;
        self.place(path, |temporary, name| {
            let is_current = |source: &Stat| (source.identity, source.stamp) == (lower.stat.identity, lower.stat.stamp);
            let copy = match prepared {
                Some((copy, source)) if is_current(source) && self.0.proc_fds.link(copy, temporary, name).is_ok() => {
                    host::open_beneath(temporary, name.as_ref())?
                }
                _ => self.copy_lower(lower, (temporary, name))?,
            };
            self.record_base(lower, copy.as_fd(), Keep::Content).map(|()| copy)
        })?;
        self.find(path)
    }

    fn copy_lower(&self, lower: &LowerFile, to: (BorrowedFd<'_>, &OsStr)) -> Result<OwnedFd> {
        let copy = trees::copy_file(&self.0.proc_fds, (lower.file.as_fd(), &lower.stat), trees::Source::Host, to)?;
        // Without the sync, a power cut could leave an empty file, which a merge would take for a change.
        if lower.stat.identity.kind() == FileType::RegularFile {
            fs::fsync(files::reopen(&self.0.proc_fds, &copy, OFlags::RDONLY).map_err(errno_of)?)?;
        }
        Ok(copy)
    }

    /// Like [`Self::copy_up`], for a file whose attributes are about to change. Returns the upper file.
    pub(crate) fn copy_up_for_attributes(&self, path: &Path) -> Result<Arc<OwnedFd>> {
        let _lock = self.lock_for_change()?;
        let entry = self.copy_up(path)?;
        // A folder in both layers shows the upper one's mode from the moment that it has a base.
        if let Some(lower) = &entry.lower
            && !self.memory().state.bases.contains_key(&lower.origin)
        {
            self.0.proc_fds.chmod(entry.file()?, lower.stat.mode)?;
            self.record_base(lower, lower.file.as_fd(), Keep::Hash)?;
        }
        entry.into_file()
    }

    /// Copies up the lower file at `path` as a hard link to `copy`, which is the copy of another of its names.
    pub(crate) fn copy_up_as_link(&self, path: &Path, copy: BorrowedFd<'_>) -> Result<()> {
        let _lock = self.lock_for_change()?;
        let entry = self.find(path)?;
        let Some(lower) = entry.only_lower() else { return Ok(()) };
        self.upper_folder(split(path)?.0)?;
        self.record_base(lower, copy, Keep::Content)?;
        self.place(path, |temporary, name| {
            self.0.proc_fds.link(copy, temporary, name)?;
            host::open_beneath(temporary, name.as_ref())
        })?;
        Ok(())
    }

    /// Returns a copy without a name of a lower file that has been deleted from the view, but is still open.
    pub(crate) fn copy_deleted(&self, file: BorrowedFd<'_>, stat: &Stat) -> Result<OwnedFd> {
        let _lock = self.lock_for_change()?;
        let temporary = self.0.temporary.as_fd();
        let copy = trees::copy_file(&self.0.proc_fds, (file, stat), trees::Source::Host, (temporary, COPY.as_ref()));
        let removed = fs::unlinkat(temporary, COPY, AtFlags::empty());
        copy.and_then(|copy| removed.map(|()| copy))
    }
}
