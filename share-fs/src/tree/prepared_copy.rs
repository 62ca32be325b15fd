//! Makes the copy for a copy-up while the server is unlocked.
//!
//! The copy has no name until it is used, so neither a kill nor a change of plan leaves anything behind.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};

use super::Tree;
use crate::Result;
use crate::files::errno_of;
use crate::host::{ProcFds, Stat};
use crate::task::Job;

/// Gives an empty file the content and attributes of a source. The arguments are the source, the copy, and the source's
/// attributes.
type Fill = fn(&ProcFds, &File, &File, &Stat) -> Result<()>;

/// Where a copy is to go, with the index of the share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Destination {
    Share(usize),
    Overlay(usize),
}

pub(super) struct PrepareCopy {
    destination: Destination,
    proc_fds: ProcFds,
    source: File,
    stat: Stat,
    folder: OwnedFd,
    fill: Fill,
}

impl Job for PrepareCopy {
    type Output = Result<Arc<File>>;

    fn run(&self) -> Self::Output {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let copy = File::from(fs::openat(&self.folder, ".", flags, Mode::RUSR | Mode::WUSR)?);
        (self.fill)(&self.proc_fds, &self.source, &copy, &self.stat).map(|()| copy.into())
    }
}

impl Tree {
    /// Returns a copy of the regular file `source` that can be linked into `folder`, or defers the request until there is
    /// one.
    ///
    /// Returns `None` if that has failed, as it does without `O_TMPFILE`. The caller must then make the copy itself.
    pub(super) fn prepared_copy(
        &mut self,
        (source, stat): (impl AsFd, &Stat),
        (destination, folder): (Destination, impl AsFd),
        fill: Fill,
    ) -> Result<Option<Arc<File>>> {
        let is_usable = |job: &PrepareCopy| job.destination == destination && job.stat.stamp == stat.stamp;
        let task = match self.prepared_copies.get(stat.identity).filter(|task| is_usable(&task.job)) {
            Some(earlier) => earlier,
            None => {
                let Ok(source) = self.proc_fds.reopen(source, OFlags::RDONLY).map(File::from) else { return Ok(None) };
                let folder = folder.as_fd().try_clone_to_owned().map_err(errno_of)?;
                let job =
                    PrepareCopy { destination, proc_fds: self.proc_fds.clone(), source, stat: *stat, folder, fill };
                self.prepared_copies.insert(stat.identity, job)
            }
        };
        let copy = self.scheduler.result_of(&task)?.as_ref().ok().cloned();
        if copy.is_some() {
            self.prepared_copies.remove(stat.identity);
        }
        Ok(copy)
    }
}
