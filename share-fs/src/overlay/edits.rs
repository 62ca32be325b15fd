//! Adds, removes and moves the names in an overlay's view.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, RenameFlags};
use rustix::io::Errno;

use super::bases::Keep;
use super::copy_up::split;
use super::record::Record;
use super::{Entry, Overlay, trees};
use crate::Result;

impl Overlay {
    /// Has `make` create the file at `path`. It is given the upper folder and the name.
    pub(crate) fn create_at<T>(
        &self,
        path: &Path,
        make: impl FnOnce(BorrowedFd<'_>, &OsStr) -> Result<T>,
    ) -> Result<T> {
        let _lock = self.lock_for_change()?;
        let (parent, name) = split(path)?;
        if self.find_optional(path)?.is_some() {
            return Err(Errno::EXIST);
        }
        let folder = self.upper_folder(parent)?;
        let hidden = self.hidden_origin(path);
        if let Some(origin) = &hidden {
            self.keep_content_of_deleted(origin)?;
        }
        let made = make(folder.as_fd(), name)?;
        // All that was in a deleted folder is hidden one by one. So a new folder in its place can show the lower one
        // again, and with it the files that the user adds there.
        if let Some(origin) = hidden
            && self.is_deleted_folder(&origin)
            && self.find(path)?.is_folder()
        {
            self.append(Record::Reveal((&*origin).into()))?;
        }
        Ok(made)
    }

    /// Makes `path` a hard link to the upper file `file`.
    pub(crate) fn link_at(&self, file: BorrowedFd<'_>, path: &Path) -> Result<()> {
        self.create_at(path, |folder, name| self.0.proc_fds.link(file, folder, name))
    }

    /// Returns the origin that belongs at `path`, if it is hidden.
    pub(super) fn hidden_origin(&self, path: &Path) -> Option<PathBuf> {
        let state = &self.memory().state;
        if state.hidden.is_empty() { None } else { state.natural_origin(path).filter(|it| state.hidden.contains(it)) }
    }

    fn is_deleted_folder(&self, origin: &Path) -> bool {
        let state = &self.memory().state;
        state.bases.get(origin).is_some_and(|base| base.info.is_folder())
            && !state.redirects.values().any(|moved| moved == origin)
    }

    /// Hides the lower file that belongs at `path`, if there is or was one.
    pub(super) fn hide(&self, path: &Path) -> Result<()> {
        let (origin, has_base) = {
            let state = &self.memory().state;
            let Some(origin) = state.natural_origin(path).filter(|it| !state.hidden.contains(it)) else {
                return Ok(());
            };
            let has_base = state.bases.contains_key(&origin);
            (origin, has_base)
        };
        if has_base || self.find_lower(&origin)?.is_some() {
            self.append(Record::Hide((&*origin).into()))
        } else {
            Ok(())
        }
    }

    /// Records the base of a file that is about to be deleted or replaced, unless it has one from an earlier change.
    pub(super) fn record_loss(&self, entry: &Entry, keep: Keep) -> Result<()> {
        match &entry.lower {
            Some(lower) if entry.upper.is_none() || !self.memory().state.bases.contains_key(&lower.origin) => {
                self.record_base(lower, lower.file.as_fd(), keep)
            }
            _ => Ok(()),
        }
    }

    /// Fails unless `entry` can be removed or replaced by a call that is about a folder, or about any other file.
    fn check_removable(&self, entry: &Entry, as_folder: bool) -> Result<()> {
        match (entry.is_folder(), as_folder) {
            (true, false) => Err(Errno::ISDIR),
            (false, true) => Err(Errno::NOTDIR),
            (true, true) if !self.list(entry)?.is_empty() => Err(Errno::NOTEMPTY),
            _ => Ok(()),
        }
    }

    /// Removes a name, like `unlinkat`.
    pub(crate) fn remove_at(&self, path: &Path, flags: AtFlags) -> Result<()> {
        let _lock = self.lock_for_change()?;
        let (parent, name) = split(path)?;
        let entry = self.find(path)?;
        self.check_removable(&entry, flags.contains(AtFlags::REMOVEDIR))?;
        let folder = self.upper_folder(parent)?;
        self.record_loss(&entry, Keep::Hash)?;
        self.hide(path)?;
        let Some(upper) = &entry.upper else { return trees::touch(folder.as_fd()) };
        if !self.memory().state.redirects.contains_key(path) {
            return fs::unlinkat(&folder, name, flags);
        }
        let announcement =
            Record::Rename { from: path.into(), to: None, exchange: false, inode: upper.stat.identity.inode };
        self.with_record(announcement, || fs::unlinkat(&folder, name, flags))
    }

    /// Calls `change` between the [`Record::Rename`] that announces it and the record of its outcome.
    fn with_record(&self, announcement: Record, change: impl FnOnce() -> Result<()>) -> Result<()> {
        self.append(announcement)?;
        let outcome = change();
        self.append(Record::Renamed(outcome.is_ok()))?;
        outcome
    }

    /// Renames a file or folder, like `renameat2`. A file is copied up first, but the content of a folder is not.
    pub(crate) fn rename_at(&self, from: &Path, to: &Path, flags: RenameFlags) -> Result<()> {
        let _lock = self.lock_for_change()?;
        let ((old_parent, old_name), (new_parent, new_name)) = (split(from)?, split(to)?);
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let source = self.find(from)?;
        let target = self.find_optional(to)?;
        match &target {
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
            Some(target) if target.stat.identity == source.stat.identity => return Ok(()),
            None if is_exchange => return Err(Errno::NOENT),
            _ if to.starts_with(from) || (is_exchange && from.starts_with(to)) => return Err(Errno::INVAL),
            Some(target) if !is_exchange => self.check_removable(target, source.is_folder())?,
            _ => {}
        }
        let new_folder = self.upper_folder(new_parent)?;
        let inode = self.detach(from)?;
        match &target {
            Some(_) if is_exchange => drop(self.detach(to)?),
            Some(target) if target.is_folder() => {
                self.record_loss(target, Keep::Hash)?;
                self.upper_folder(to)?;
                self.hide(to)?;
            }
            Some(target) => self.record_loss(target, Keep::Content)?,
            None => self.hidden_origin(to).map_or(Ok(()), |origin| self.keep_content_of_deleted(&origin))?,
        }
        let old_folder = self.upper_folder(old_parent)?;
        let rename = || fs::renameat_with(&old_folder, old_name, &new_folder, new_name, flags & RenameFlags::EXCHANGE);
        let moves_state = (source.is_folder() || is_exchange)
            && [from, to].iter().any(|path| self.memory().state.has_paths_below(path));
        if !moves_state {
            return rename();
        }
        self.with_record(
            Record::Rename { from: from.into(), to: Some(to.into()), exchange: is_exchange, inode },
            rename,
        )
    }

    /// Makes the file at `path` independent of its place, so that its upper file can be moved away with all that it
    /// shows, and leaves nothing behind. Returns the inode number of that upper file.
    fn detach(&self, path: &Path) -> Result<u64> {
        let entry = self.copy_up(path)?;
        match &entry.lower {
            Some(_) if !self.0.spec.is_fork() => self.copy_up_all(path)?,
            Some(lower) if !self.memory().state.redirects.contains_key(path) => {
                self.append(Record::Redirect { path: path.into(), origin: (&*lower.origin).into() })?;
            }
            _ => {}
        }
        self.hide(path)?;
        Ok(entry.upper.ok_or(Errno::NOENT)?.stat.identity.inode)
    }

    /// Records the outcome of a rename whose process was killed, or could not write to the log.
    pub(super) fn finish_interrupted_rename(&self) -> Result<()> {
        let Some(rename) = self.memory().state.pending_rename.clone() else { return Ok(()) };
        let source = self.find_upper(&rename.from).ok().flatten();
        self.append(Record::Renamed(source.is_none_or(|source| source.stat.identity.inode != rename.inode)))
    }

    /// Shows the deleted lower file with this origin at `path` again. Returns false if it does not belong there.
    pub(crate) fn undelete(&self, path: &Path, origin: &Path) -> Result<bool> {
        let _lock = self.lock_for_change()?;
        if self.hidden_origin(path).as_deref() != Some(origin) || self.find_upper(path)?.is_some() {
            return Ok(false);
        }
        self.append(Record::Forget(origin.into()))?;
        trees::touch(self.upper_folder(split(path)?.0)?.as_fd()).map(|()| true)
    }
}
