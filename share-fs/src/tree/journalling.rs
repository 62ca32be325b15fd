//! Puts the guest's changes to the journal, once every rule has agreed to them.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use super::{Located, NodeId, Tree};
use crate::Result;
use crate::host::{self, Stat};
use crate::journal::{Intent, Recorder, Subject};

/// A file as the journal wants it.
pub(super) struct Inspected {
    path: PathBuf,
    file: OwnedFd,
    stat: Stat,
}

impl Inspected {
    pub fn subject(&self) -> Subject<'_> {
        Subject { path: &self.path, file: self.file.as_fd(), stat: &self.stat }
    }
}

impl Tree {
    pub fn journal(&mut self) -> &mut Option<Recorder> {
        &mut self.journal
    }

    pub(super) fn whole_path(&self, found: &Located) -> PathBuf {
        self.shares[found.share].share.path.iter().chain(&found.path).collect()
    }

    /// What has this name now, whatever the guest believes. `None` if nothing does, or if there is no journal.
    pub(super) fn inspect(&self, folder: &Located, name: &OsStr) -> Result<Option<Inspected>> {
        let file = match self.journal.as_ref().map(|_| host::open_beneath(folder.file.as_fd(), Path::new(name))) {
            None | Some(Err(rustix::io::Errno::NOENT)) => return Ok(None),
            Some(file) => file?,
        };
        Ok(Some(Inspected { path: self.host_path(folder, name), stat: self.shares[folder.share].stat(&file)?, file }))
    }

    /// Makes a change of names in `folders`. Without an intent it is one that changes nothing.
    pub(super) fn journalled<T>(
        &mut self,
        folders: &[&Located],
        intent: Option<Intent<'_>>,
        change: impl FnOnce(&host::ProcFds) -> Result<T>,
    ) -> Result<T> {
        let Some(intent) = intent else { return change(&self.proc_fds) };
        let paths: Vec<_> = folders.iter().map(|folder| self.whole_path(folder)).collect();
        let folders: Vec<_> = paths.iter().zip(folders).map(|(path, folder)| (&**path, &folder.stat)).collect();
        match &mut self.journal {
            Some(journal) => journal.around(&folders, intent, || change(&self.proc_fds)),
            None => change(&self.proc_fds),
        }
    }

    /// `made` is a descriptor of the new file, which is surer than its node: the host could have replaced it already.
    pub(super) fn note_created(&mut self, id: NodeId, made: Option<&OwnedFd>) -> Result<()> {
        if self.journal.is_some() {
            let stat = match made {
                Some(file) => self.shares[self.nodes.get(id)?.share].stat(file)?,
                None => self.stat(id)?,
            };
            self.journal.iter_mut().for_each(|journal| journal.note_created(&stat));
        }
        Ok(())
    }

    /// Comes before `file`, which is the node's, is changed from byte `from` on, or else in its attributes.
    pub(super) fn save_before_changing(&mut self, id: NodeId, file: &OwnedFd, from: Option<u64>) -> Result<()> {
        let Some(journal) = &mut self.journal else { return Ok(()) };
        let stat = self.shares[self.nodes.get(id)?.share].stat(file)?;
        if journal.covers(&stat, from) {
            return Ok(());
        }
        let path = self.locate(id).map(|found| self.whole_path(&found)).unwrap_or_default();
        self.journal.iter_mut().try_for_each(|journal| {
            journal.before_changing(Subject { path: &path, file: file.as_fd(), stat: &stat }, from)
        })
    }
}
