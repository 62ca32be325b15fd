//! Passes the guest's changes to the journal, after the layers and the guard have permitted them.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::{LocatedNode, NodeId, Tree};
use crate::Result;
use crate::host;
use crate::journal::{FileRef, FoundFile, NameChange, Recorder};
use crate::overlay::join;

impl Tree {
    pub fn journal(&mut self) -> Option<&mut Recorder> {
        self.journal.as_mut()
    }

    pub fn set_journal(&mut self, mut journal: Recorder) {
        journal.views = self.overlays().into_iter().map(|(_, overlay)| overlay).collect();
        journal.scheduler = self.scheduler.clone();
        self.journal = Some(journal);
    }

    pub fn take_journal(&mut self) -> Option<Recorder> {
        self.journal.take()
    }

    /// Returns a node's absolute host path.
    pub(super) fn host_path_of(&self, found: &LocatedNode) -> PathBuf {
        self.shares[found.share].share.path.iter().chain(&found.path).collect()
    }

    /// Opens the file that has `name` on the host, whatever the guest has cached.
    /// Returns `None` if there is none, or if there is no journal.
    pub(super) fn find_for_journal(&self, folder: &LocatedNode, name: &OsStr) -> Result<Option<FoundFile>> {
        if self.journal.is_none() {
            return Ok(None);
        }
        let file = match host::open_beneath(folder.file.as_fd(), Path::new(name)) {
            Err(Errno::NOENT) => return Ok(None),
            file => file?,
        };
        Ok(Some(FoundFile {
            path: self.host_path(folder, name),
            stat: self.shares[folder.share].stat(&file)?,
            file: file.into(),
            origin: None,
        }))
    }

    /// Runs `change`, which changes names in `folders`, and journals it as `name_change`.
    /// Pass `None` for a change that has no effect.
    pub(super) fn with_journal<T>(
        &mut self,
        folders: &[&LocatedNode],
        name_change: Option<NameChange<'_>>,
        change: impl FnOnce(&host::ProcFds) -> Result<T>,
    ) -> Result<T> {
        let Some(name_change) = name_change else { return change(&self.proc_fds) };
        let paths: Vec<_> = folders.iter().map(|folder| self.host_path_of(folder)).collect();
        let folders: Vec<_> = paths.iter().zip(folders).map(|(path, folder)| (&**path, &folder.stat)).collect();
        match &mut self.journal {
            Some(journal) => journal.record_name_change(&folders, name_change, || change(&self.proc_fds)),
            None => change(&self.proc_fds),
        }
    }

    /// Tells the journal of a file that has just been created.
    ///
    /// `made` is a descriptor of it.
    /// That is more reliable than the node, since the host could have replaced the file already.
    pub(super) fn note_created(&mut self, id: NodeId, made: Option<&OwnedFd>) -> Result<()> {
        if self.journal.is_none() {
            return Ok(());
        }
        let stat = match made {
            Some(file) => self.shares[self.nodes.get(id)?.share].stat(file)?,
            None => self.stat(id)?,
        };
        if let Some(journal) = &mut self.journal {
            journal.note_created(&stat);
        }
        Ok(())
    }

    /// Has the journal save the node's `file` before it is changed.
    ///
    /// `from` is the offset of the first byte that changes, or `None` if only attributes do.
    pub(super) fn save_before_change(&mut self, id: NodeId, file: &OwnedFd, from: Option<u64>) -> Result<()> {
        if self.journal.is_none() {
            return Ok(());
        }
        let share = self.nodes.get(id)?.share;
        let own_stat = self.shares[share].stat(file)?;
        let stat = if own_stat.identity.is_folder() { self.stat(id)? } else { own_stat };
        if self.journal.as_mut().map_or(Ok(true), |journal| journal.covers(&stat, from))? {
            return Ok(());
        }
        let path = self.locate(id).map_or_else(
            |_| PathBuf::new(),
            |found| {
                let upper = found.entry.as_ref().and_then(|entry| entry.upper.as_ref());
                match &self.shares[share].overlay {
                    Some(overlay) if upper.is_some_and(|upper| upper.stat.identity == own_stat.identity) => {
                        join(&overlay.journal_root(), &found.path)
                    }
                    _ => self.host_path_of(&found),
                }
            },
        );
        let Some(journal) = &mut self.journal else { return Ok(()) };
        journal.save_before_change(FileRef { path: &path, file: file.as_fd(), stat: &stat, origin: None }, from)
    }
}
