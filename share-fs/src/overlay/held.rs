//! What only an overlay of held changes does. It takes a few paths of its lower folder, and gives them back.
//!
//! It has no redirects and no snapshots, so each origin equals its path in the view.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::bases::{Keep, sha256};
use super::copy_up::split;
use super::log::Log;
use super::record::Record;
use super::{Change, Overlay, trees};
use crate::Result;
use crate::files::TemporaryAccess;

impl Overlay {
    /// Returns whether the view at `path` differs from the lower folder, so that a change of it cannot be made there.
    ///
    /// A folder that only leads to held changes counts only if its own name is to change, which `is_removed` says.
    pub(crate) fn covers(&self, path: &Path, is_removed: bool) -> Result<bool> {
        if self.is_empty() || path.as_os_str().is_empty() {
            return Ok(false);
        }
        if is_removed {
            self.prune(path)?;
        }
        let has_base = {
            let state = &self.memory().state;
            if state.origin(path).is_none() || (is_removed && state.hidden_below(path).next().is_some()) {
                return Ok(true);
            }
            state.bases.contains_key(path)
        };
        Ok(match self.find_optional(path)? {
            Some(entry) => entry.upper.is_some() && (entry.lower.is_none() || is_removed || has_base),
            None => self.find_optional(split(path)?.0)?.is_some_and(|folder| folder.lower.is_none()),
        })
    }

    /// Returns whether the view has another file at `path` than the lower folder, or the same folder with another mode.
    pub(crate) fn differs_at(&self, path: &Path) -> bool {
        match self.find_optional(path) {
            Ok(Some(entry)) => entry.lower.is_none_or(|lower| lower.stat.mode != entry.stat.mode),
            _ => self.find_on_host(path).is_ok_and(|on_host| on_host.is_some()),
        }
    }

    /// Copies up and hides everything below the folder at `path`, so that it can be moved without a redirect.
    pub(super) fn copy_up_all(&self, path: &Path) -> Result<()> {
        let mut folders = vec![path.to_owned()];
        let mut next = 0;
        while let Some(folder) = folders.get(next).cloned() {
            next += 1;
            let entry = self.find(&folder)?;
            self.copy_up_for_attributes(&folder)?;
            self.record_loss(&self.find(&folder)?, Keep::Hash)?;
            for listed in self.list(&entry)? {
                let path = folder.join(listed.name);
                if self.copy_up(&path)?.is_folder() { folders.push(path) } else { self.hide(&path)? }
            }
        }
        folders.iter().rev().try_for_each(|folder| self.hide(folder))
    }

    /// Drops the changes at and below `path`, so that the view shows the lower folder there again.
    pub fn discard(&self, path: &Path) -> io::Result<()> {
        let _lock = self.lock_for_change()?;
        self.discard_one(path)?;
        self.after_discarding()
    }

    fn discard_one(&self, path: &Path) -> Result<()> {
        self.append(Record::Forget(path.into()))?;
        if let Ok(Some(upper)) = self.find_upper(path) {
            let is_folder = upper.stat.identity.is_folder();
            if is_folder {
                self.clear_folder(upper.file.as_fd())?;
            }
            if let Ok((parent, name)) = split(path) {
                let folder = self.upper_folder(parent)?;
                let _access = TemporaryAccess::new(&self.0.proc_fds, folder.as_fd(), libc::S_IRWXU);
                fs::unlinkat(&folder, name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
            }
        }
        let has_lower = self.find_on_host(path)?.is_some();
        for folder in path.ancestors().skip(1) {
            if has_lower && self.memory().state.hidden.contains(folder) {
                self.append(Record::Reveal(folder.into()))?;
            }
            self.prune(folder)?;
        }
        // The new time makes a guest list the folder again.
        let upper = path.ancestors().skip(1).find_map(|folder| self.find_upper(folder).ok()?);
        upper.map_or(Ok(()), |upper| trees::touch(upper.file.as_fd()))
    }

    /// Removes the upper folder at `path` if it is empty, and the lower folder there can take its place.
    fn prune(&self, path: &Path) -> Result<()> {
        let Ok((parent, name)) = split(path) else { return Ok(()) };
        let Some(entry) = self.find_optional(path)?.filter(|entry| entry.upper.is_some()) else { return Ok(()) };
        if entry.lower.is_none_or(|lower| lower.stat.mode != entry.stat.mode)
            || self.memory().state.hidden_below(path).next().is_some()
        {
            return Ok(());
        }
        let _lock = self.lock_for_change()?;
        match fs::unlinkat(self.upper_folder(parent)?, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::ACCESS) => Ok(()),
            Ok(()) if self.memory().state.bases.contains_key(path) => self.append(Record::Forget(path.into())),
            other => other,
        }
    }

    fn after_discarding(&self) -> io::Result<()> {
        self.note_whether_empty()?;
        if self.is_empty() && self.memory().log.has_records() {
            Log::replace_with_empty(&self.0.folder)?;
            self.catch_up()?;
            self.clear_folder(self.0.bases.as_fd())?;
            self.note_whether_empty()?;
        }
        self.publish()
    }

    /// Drops each change that leaves its file as the lower folder has it now, or had it before, if `may_drop` agrees.
    /// Returns the paths of those changes.
    pub(crate) fn drop_needless_changes(&self, may_drop: impl Fn(&Change) -> bool) -> io::Result<Vec<PathBuf>> {
        let _lock = self.lock()?;
        let mut dropped = Vec::new();
        for change in self.changes()?.entries.into_iter().rev().filter(may_drop) {
            if change.new.is_some_and(|new| new.is_folder()) {
                self.prune(&change.path)?;
            } else if self.is_needless(&change)? {
                self.note_own_change();
                self.discard_one(&change.path)?;
                dropped.push(change.path);
            }
        }
        self.after_discarding()?;
        Ok(dropped)
    }

    fn is_needless(&self, Change { path, base, new, .. }: &Change) -> Result<bool> {
        let on_host = self.find_on_host(path)?;
        let Some(new) = new else { return Ok(on_host.is_none()) };
        let on_host = on_host.filter(|file| (file.stat.mode, file.stat.stamp.size) == (new.mode, new.size));
        let base = base.as_ref().filter(|base| (base.info.mode, base.info.size) == (new.mode, new.size));
        if on_host.is_none() && base.is_none() {
            return Ok(false);
        }
        let entry = self.find(path)?;
        // Dropping one name of a file would part it from the others.
        let content = self.small_content(entry.file()?, &entry.stat).filter(|_| entry.stat.links == 1);
        let Some(content) = content else { return Ok(false) };
        Ok(base.is_some_and(|base| base.sha256 == Some(sha256(&content)))
            || on_host.is_some_and(|file| self.small_content(file.file.as_fd(), &file.stat) == Some(content)))
    }
}
