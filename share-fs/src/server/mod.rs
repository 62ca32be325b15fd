//! The FUSE server, and the methods with which the VMM controls it.

mod decode;
mod dispatch;
mod encode;
mod progress;
mod replay;
mod root;
mod slow_io;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use progress::{Progress, SlowRequest};

use crate::guard::Guard;
use crate::journal::{JournalReport, Owner, Recorder, StepOutcome};
use crate::tree::Tree;
use crate::{
    Degraded, Denial, HostChange, ListAhead, Options, Result, SecretAccess, SecretStatus, Share, ShareError, SlowWork,
    Wait,
};

/// Serves shares as the folders `0`, `1`, ... of one file system.
///
/// Threads share it behind a lock. Apart from [`Self::tick`], the methods that control it expect that no write is in
/// flight, which [`Self::pause_writes`] brings about.
pub struct Server {
    tree: Tree,
    options: Options,
    request_counts: BTreeMap<&'static str, u64>,
}

impl Server {
    /// Opens the shares. The process's umask should be 0, as the guest has applied its own.
    pub fn new(shares: Vec<Share>, options: Options) -> Result<Self, ShareError> {
        Ok(Self { tree: Tree::new(shares, &options)?, options, request_counts: BTreeMap::new() })
    }

    /// Returns what the host has changed since the last time, in the order in which to apply it.
    ///
    /// With `poll`, the files that no inotify watch covers are also compared with the host.
    pub fn take_changes(&mut self, poll: bool) -> Vec<HostChange> {
        self.tree.take_changes(poll)
    }

    /// Returns what the guest should list ahead, judging by its lookups since the last time.
    pub fn suggest_listing(&mut self) -> Option<ListAhead> {
        self.tree.suggest_listing()
    }

    /// Returns the guard's first scan of the shares, unless that is done. Requests that need the guard wait for it.
    pub fn guard_scan(&mut self) -> Option<Arc<dyn SlowWork>> {
        Some(self.tree.guard()?.unfinished_scan()?.clone())
    }

    /// Returns the sync of the journal that [`Self::tick`] would make now or, with `is_step_ending`, the one that the end
    /// of the step would. Running it beforehand keeps that wait out of the lock.
    pub fn journal_sync(&mut self, is_step_ending: bool) -> Option<Arc<dyn SlowWork>> {
        Some(self.tree.journal()?.pending_sync(is_step_ending)?)
    }

    /// Returns a wait for the writes in flight, if there are any. No further one starts until it is dropped.
    pub fn pause_writes(&self) -> Option<Wait> {
        self.tree.scheduler.pause_writes()
    }

    /// Sets the most bytes that are read, written or copied under the lock. With a small value, tests reach the slow paths.
    pub fn set_quick_size(&mut self, bytes: u64) {
        self.tree.scheduler.set_quick_size(bytes);
    }

    /// Lets the guest change the guarded host path `path`.
    /// The approval lasts until the end of the first call that uses it.
    pub fn approve(&mut self, path: &Path) {
        if let Some(guard) = self.tree.guard() {
            guard.approve(path);
        }
    }

    /// Refuses the changes to the file that this host path leads to, where they would otherwise be held.
    /// That lasts until the next call of this method.
    pub fn refuse_holding(&mut self, path: Option<&Path>) {
        if let Some(guard) = self.tree.guard() {
            guard.refuse_holding(path);
        }
    }

    /// Returns what the guest gets of the file that the host path `path` leads to.
    pub fn inspect_secret(&mut self, path: &Path) -> SecretStatus {
        self.tree.inspect_secret(path)
    }

    /// Opens the secret at the host path `path` to the guest. The next [`Self::take_changes`] refreshes its caches.
    ///
    /// No symlink is followed, since the guest could have pointed one at another secret.
    pub fn open_secret(&mut self, path: &Path, access: SecretAccess) {
        self.tree.open_secret(path, access);
    }

    /// Marks the end of a call, and returns what the guard has refused since the last one.
    pub fn end_call(&mut self) -> Vec<Denial> {
        self.tree.report_uncommitted();
        self.tree.report_held();
        self.tree.guard().map(Guard::end_call).unwrap_or_default()
    }

    /// Starts to save what each change destroys in the folder `journal`, up to `budget` bytes for one call.
    ///
    /// Changes belong to `owner` until [`Self::switch_owner`] is called.
    pub fn start_journal(&mut self, journal: &Path, budget: u64, owner: Owner) -> std::io::Result<()> {
        self.tree.set_journal(Recorder::new(journal, budget, owner, None)?);
        Ok(())
    }

    /// Attributes further changes to `owner`, and reports what the journal has recorded since the last switch.
    ///
    /// The journal stops tracking the budgets of all other calls, except those that are `running`.
    pub fn switch_owner(&mut self, owner: Owner, running: &[Owner]) -> JournalReport {
        let report = self.tree.journal().map(|journal| journal.switch_owner(owner, running)).unwrap_or_default();
        JournalReport { is_overlay_full: self.tree.take_overlay_full(), ..report }
    }

    /// Marks the call `owner` as still active, so that an undo knows that its files may be written again.
    pub fn expect_changes(&mut self, owner: &Owner) {
        if let Some(journal) = self.tree.journal() {
            journal.expect_changes(owner);
        }
    }

    /// Ends the journal's current step. Call it when the guest has stopped.
    pub fn end_step(&mut self) {
        self.tree.publish_changes();
        if let Some(journal) = self.tree.journal() {
            journal.end_step(StepOutcome::Finished);
        }
    }

    /// Closes the files that are open for writing, and flushes the journal. Call it at short intervals.
    ///
    /// The files are opened again when the guest next writes to them.
    pub fn tick(&mut self) {
        self.tree.close_writers();
        self.tree.publish_changes();
        if let Some(journal) = self.tree.journal() {
            journal.tick();
        }
    }

    /// Returns the reasons why changes are, or were, found by polling instead of by inotify.
    pub fn degraded(&self) -> impl Iterator<Item = Degraded> {
        self.tree.degraded()
    }

    /// Returns how many requests have arrived, by the name of their opcode.
    pub fn request_counts(&self) -> &BTreeMap<&'static str, u64> {
        &self.request_counts
    }
}
