//! Records, ahead of each change, what it takes to reverse that change.
//!
//! The file server uses it for the guest's changes, and an undo for its own.

mod content;
mod jobs;
mod names;
mod refs;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vmtool_trace::OrTrace;

pub(crate) use names::NameChange;

use super::now_millis;
use super::record::{FileState, Heading, Owner, Record, VERSION};
use super::writer::{StepWriter, SyncRecords};
use crate::host::{Identity, ProcFds, Stat};
use crate::overlay::{Overlay, Views, join};
use crate::scheduler::{DEFERRED, Scheduler};
use crate::task::Task;

/// How often `After` records are flushed during continuous writing, which bounds what a kill can lose.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// The most bytes of records in a step of the guest's, which is over a million files. Readers hold them in memory.
const MAX_RECORDS_BYTES: u64 = 512 << 20;
/// The most `Restamped` records that wait for a flush.
const MAX_RESTAMPS: usize = 4096;
/// The most files that one step tracks, which takes about 200 MB. Beyond that, a new step begins.
const MAX_TRACKED_FILES: usize = 1 << 20;

/// A file that is about to be changed. `file` may be an `O_PATH` descriptor.
#[derive(Clone, Copy)]
pub(crate) struct FileRef<'a> {
    pub path: &'a Path,
    pub file: BorrowedFd<'a>,
    pub stat: &'a Stat,
    /// For an overlay's lower file, what [`SavedContent::Lower`](super::record::SavedContent::Lower) holds.
    pub origin: Option<&'a Path>,
}

/// The owned form of a [`FileRef`].
pub(crate) struct FoundFile {
    pub path: PathBuf,
    pub file: Arc<OwnedFd>,
    pub stat: Stat,
    pub origin: Option<PathBuf>,
}

impl FoundFile {
    /// Finds the file at `path` in the view of `overlay`.
    pub fn in_view(overlay: &Overlay, path: &Path) -> crate::Result<Self> {
        let entry = overlay.find(path)?;
        let root = overlay.journal_root();
        let origin = entry.only_lower().map(|lower| join(&root, &lower.origin));
        Ok(Self { path: join(&root, path), stat: entry.stat, origin, file: entry.into_file()? })
    }

    pub fn file_ref(&self) -> FileRef<'_> {
        FileRef { path: &self.path, file: self.file.as_fd(), stat: &self.stat, origin: self.origin.as_deref() }
    }
}

/// How the work that a step records has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StepOutcome {
    Finished,
    /// It was an undo, and failed half-way.
    Failed,
}

/// What the journal has recorded, lost or refused since its owner last changed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JournalReport {
    /// The call that has made changes, if any has.
    pub recorded_for: Option<String>,
    /// The space that those changes take in the journal.
    pub bytes: u64,
    /// Whether something was changed whose earlier state is not kept.
    pub is_incomplete: bool,
    /// Why a change was refused, if one was.
    pub refusal: Option<String>,
    /// Whether a change has failed because the disk that holds an overlay is full.
    pub is_overlay_full: bool,
}

/// What the current step has recorded of a file.
struct TrackedFile {
    /// The number of the file's current run.
    run: u64,
    /// The file's state after our last change.
    state: FileState,
    /// A write before this offset would destroy content that has not been saved.
    unsaved_length: u64,
    /// Whether this step created the file.
    is_new: bool,
    /// Whether its attributes are saved. For a folder whose entries have changed, only the time is.
    covers_attributes: bool,
    /// The ticket of the sync that must precede any change, or 0 if none must.
    sync_ticket: u64,
}

/// How much of the journal one call has used.
#[derive(Default)]
struct CallUsage {
    steps: u32,
    /// The space that its ended steps take.
    bytes: u64,
    /// Whether it has exceeded its budget, so that its further changes are not recorded.
    is_abandoned: bool,
}

/// Writes the steps of a journal.
pub(crate) struct Recorder {
    journal: Arc<OwnedFd>,
    proc_fds: ProcFds,
    /// The most bytes that one call may take.
    budget: u64,
    owner: Owner,
    /// For an undo, the first and the last step that it takes back.
    undoes: Option<(u64, u64)>,
    usage_by_call: HashMap<String, CallUsage>,
    /// The current step. It is started at the first change.
    step: Option<StepWriter>,
    last_step: Option<u64>,
    /// The last number that was given to a run or to a file of saved content.
    last_number: u64,
    tracked: HashMap<Identity, TrackedFile>,
    /// The `After` records, by run, and the `Restamped` records that wait for a flush.
    after_states: HashMap<u64, FileState>,
    restamps: Vec<FileState>,
    last_heartbeat: Instant,
    /// Deleted files that the guest may have open, and that are saved as hard links. Each has its step and number.
    linked_files: HashMap<Identity, (u64, u64)>,
    packed: Option<refs::PackedRefs>,
    /// The overlays through which the recorded paths are seen.
    pub views: Views,
    pub scheduler: Scheduler,
    tasks: jobs::ContentTasks,
    report: JournalReport,
}

impl Recorder {
    /// Opens the journal in the folder `journal`.
    /// `undoes` is the range of steps that is taken back, if this is for an undo.
    pub fn new(journal: &Path, budget: u64, owner: Owner, undoes: Option<(u64, u64)>) -> io::Result<Self> {
        Ok(Self {
            journal: fs::open(journal, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into(),
            proc_fds: ProcFds::open()?,
            budget,
            owner,
            undoes,
            usage_by_call: HashMap::new(),
            step: None,
            last_step: None,
            last_number: 0,
            tracked: HashMap::new(),
            after_states: HashMap::new(),
            restamps: Vec::new(),
            last_heartbeat: Instant::now(),
            linked_files: HashMap::new(),
            packed: None,
            views: Views::default(),
            scheduler: Scheduler::default(),
            tasks: jobs::ContentTasks::default(),
            report: JournalReport::default(),
        })
    }

    /// Ends the step, attributes further changes to `owner`, and reports on the changes so far.
    ///
    /// It keeps the usage only of `owner` and the `running` calls, since no other call can become the owner again.
    pub fn switch_owner(&mut self, owner: Owner, running: &[Owner]) -> JournalReport {
        self.end_step(StepOutcome::Finished);
        self.usage_by_call.retain(|call, _| running.iter().chain([&owner]).any(|other| other.call == *call));
        self.owner = owner;
        std::mem::take(&mut self.report)
    }

    /// Starts a step for `owner` before any change, since an open step is what tells an undo that a call is not over.
    pub fn expect_changes(&mut self, owner: &Owner) {
        if self.owner == *owner {
            self.step().ok_or_trace("start a step of the journal");
        }
    }

    /// Ends the step, and reports on the changes so far.
    pub fn finish(mut self) -> JournalReport {
        self.end_step(StepOutcome::Finished);
        std::mem::take(&mut self.report)
    }

    /// Ends the current step, if there is one.
    pub fn end_step(&mut self, outcome: StepOutcome) {
        let is_flushed = self.flush().ok_or_trace("flush the journal").is_some();
        let Some(step) = self.step.take() else { return };
        self.usage().bytes += step.bytes();
        self.report.bytes += step.bytes();
        // A step that lacks its last records gets no end, so that it is treated like one that was killed.
        if is_flushed {
            step.end(&self.journal, outcome == StepOutcome::Finished).ok_or_trace("end a step of the journal");
        }
        self.forget_tracked_files();
    }

    /// Drops what is known of the files in the current step, and frees that memory.
    fn forget_tracked_files(&mut self) {
        self.tracked = HashMap::new();
        self.after_states = HashMap::new();
        self.tasks.forget_step();
    }

    /// Flushes and syncs the records, and ends the step if another writer has started a later one.
    ///
    /// Call it at short intervals. The order of changes between sessions is only as exact as that interval.
    pub fn tick(&mut self) {
        self.flush().ok_or_trace("flush the journal");
        if let Some(sync) = self.pending_sync(false) {
            sync.result().ok_or_trace("sync the journal");
        }
        if (self.tracked.len() > MAX_TRACKED_FILES || self.has_later_step()) && !self.scheduler.has_writes_in_flight() {
            self.end_step(StepOutcome::Finished);
        }
    }

    /// Returns the sync that a tick would make now or, with `is_step_ending`, the one that the step's end would.
    pub fn pending_sync(&mut self, is_step_ending: bool) -> Option<Arc<Task<SyncRecords>>> {
        self.step.as_mut().filter(|step| is_step_ending || step.is_sync_due())?.pending_sync(&self.journal)
    }

    /// Returns whether another writer has started a step after the current one.
    fn has_later_step(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.has_successor(self.journal.as_fd()))
    }

    /// Keeps the changes of a file in order, by waiting for the writes to it that are in flight.
    /// It also ends the step at once if the file may have been changed in a later one.
    fn keep_in_order(&mut self, stat: &Stat) -> crate::Result<()> {
        self.scheduler.wait_for_writes_to(|file| file == stat.identity)?;
        let Some(start) = self.step.as_ref().map(|step| step.heading.time) else { return Ok(()) };
        // File times come from a coarser clock, so they are compared to the second.
        let is_recent = stat.stamp.ctime.0.unsigned_abs() + 1 >= start / 1000;
        if is_recent && self.current_tracked(stat).is_none() && self.has_later_step() {
            self.scheduler.wait_for_all_writes()?;
            self.end_step(StepOutcome::Finished);
        }
        Ok(())
    }

    /// Shows that the step's writer is still making changes. See [`StepWriter::heartbeat`].
    pub fn heartbeat(&self) {
        if let Some(step) = &self.step {
            step.heartbeat();
        }
    }

    /// Flushes and sends a heartbeat at intervals.
    /// It is needed before a change that gets no record, since a kill may follow it.
    fn heartbeat_if_due(&mut self) {
        if self.last_heartbeat.elapsed() > FLUSH_INTERVAL {
            self.flush().ok_or_trace("flush the journal");
            self.heartbeat();
            self.last_heartbeat = Instant::now();
        }
    }

    /// Writes the waiting `After` and `Restamped` records.
    fn flush(&mut self) -> io::Result<()> {
        if let Some(step) = self.step.as_mut().filter(|_| !self.after_states.is_empty() || !self.restamps.is_empty()) {
            let after_states = self.after_states.iter().map(|(run, state)| Record::After { run: *run, state: *state });
            step.append(after_states.chain(self.restamps.iter().map(|state| Record::Restamped { state: *state })))?;
            self.after_states.clear();
            self.restamps.clear();
        }
        Ok(())
    }

    /// Returns the current owner's usage.
    fn usage(&mut self) -> &mut CallUsage {
        self.usage_by_call.entry(self.owner.call.clone()).or_default()
    }

    /// Returns the current step, starting one if there is none.
    pub fn step(&mut self) -> io::Result<&mut StepWriter> {
        if self.step.is_none() {
            let part = self.usage().steps;
            let heading =
                Heading { version: VERSION, owner: self.owner.clone(), part, time: now_millis(), undoes: self.undoes };
            let step = self.step.insert(StepWriter::start(self.journal.as_fd(), &heading, self.last_step)?);
            tracing::debug!("started step {} of the journal, for call {}", step.number, self.owner.call);
            self.last_step = Some(step.number);
            self.usage().steps += 1;
            self.report.recorded_for = Some(self.owner.call.clone());
        }
        self.step.as_mut().ok_or(io::ErrorKind::NotFound.into())
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Runs `work`, which is the journal's part of a change. The change must not be made if this fails.
    ///
    /// If the call has exceeded its budget, it skips `work` and returns `None`, and the change goes ahead unrecorded.
    fn write_ahead<T>(&mut self, work: impl FnOnce(&mut Self) -> io::Result<T>) -> crate::Result<Option<T>> {
        self.abandon_if_over_budget().map_err(|error| self.refuse(&error))?;
        if self.usage().is_abandoned {
            self.report.is_incomplete = true;
            self.report.recorded_for = Some(self.owner.call.clone());
            return Ok(None);
        }
        work(self).map(Some).map_err(|error| self.refuse(&error))
    }

    /// Stops recording the current call if it has exceeded its budget. An undo has no budget.
    fn abandon_if_over_budget(&mut self) -> io::Result<()> {
        if self.usage().is_abandoned || self.undoes.is_some() {
            return Ok(());
        }
        let earlier_bytes = self.usage().bytes;
        let budget = self.budget;
        let step = self.step()?;
        if earlier_bytes + step.bytes() > budget || step.position.bytes > MAX_RECORDS_BYTES {
            step.append([Record::Abandoned])?;
            tracing::debug!("call {} has exceeded the journal's budget, and is not recorded further", self.owner.call);
            self.usage().is_abandoned = true;
            self.tracked.clear();
        }
        Ok(())
    }

    /// Reports that `error` made the journal refuse a change, and returns the error for the guest.
    ///
    /// That is `EIO` unless the disk is full, since any other code would seem to be about the guest's own file.
    fn refuse(&mut self, error: &io::Error) -> Errno {
        if self.scheduler.is_deferred() {
            return DEFERRED;
        }
        tracing::debug!("the journal refused a change: {error}");
        self.report.refusal = Some(error.to_string());
        Errno::from_io_error(error).filter(|errno| matches!(*errno, Errno::NOSPC | Errno::DQUOT)).unwrap_or(Errno::IO)
    }

    /// Returns what the step has recorded of a file.
    /// If someone else has changed the file since, it forgets that instead.
    fn current_tracked(&mut self, stat: &Stat) -> Option<&TrackedFile> {
        let state = FileState::from(stat);
        let is_outdated =
            |tracked: &TrackedFile| !tracked.state.looks_like(&state) || tracked.state.mtime != state.mtime;
        if self.tracked.get(&stat.identity).is_some_and(is_outdated) {
            self.tracked.remove(&stat.identity);
        }
        self.tracked.get(&stat.identity)
    }

    /// Notes a file's state after any change of ours, for an `After` or a `Restamped` record.
    pub fn note_changed(&mut self, stat: &Stat) {
        self.tasks.forget_file(stat.identity);
        match self.tracked.get_mut(&stat.identity) {
            Some(tracked) => {
                tracked.state = stat.into();
                if !(tracked.is_new && stat.identity.is_folder()) {
                    self.after_states.insert(tracked.run, tracked.state);
                }
            }
            None if stat.links == 0 || stat.identity.is_folder() || self.linked_files.contains_key(&stat.identity) => {}
            None if self.restamps.last() == Some(&stat.into()) => {}
            None if self.restamps.len() < MAX_RESTAMPS => self.restamps.push(stat.into()),
            None => {}
        }
        if self.restamps.len() >= MAX_RESTAMPS {
            self.flush().ok_or_trace("flush the journal");
        }
    }
}
