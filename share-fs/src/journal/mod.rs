//! The undo journal: a [`Recorder`] saves what each change destroys, and a [`Journal`] shows and reverses the changes.
//!
//! A call's changes are stored in one or more numbered [`Step`]s. `record` describes the format.

mod line;
mod record;
mod recorder;
mod ref_changes;
mod step;
#[cfg(test)]
mod tests;
mod trim;
mod undo;
mod writer;
pub(crate) mod xattrs;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

pub use record::Owner;
pub use recorder::JournalReport;
pub(crate) use recorder::{FileRef, FoundFile, NameChange, Recorder, StepOutcome};
pub use ref_changes::RefChange;
pub use step::Step;
pub use trim::Limits;
pub use undo::{Comparison, Conflict, DiffSide, FileChange, FileChangeKind, Obstacle, UndoPlan};

use crate::git_index;
use crate::host::ProcFds;
use crate::overlay::{OverlaySpec, Views};
use record::Record;
use step::StepRecords;

/// A file counts as still being written for this long after its last change, if the call that made it is not over.
pub const QUIET_PERIOD: Duration = Duration::from_secs(2);
/// An offset beyond the end of any file, which stands for an append.
pub(crate) const APPEND_OFFSET: u64 = i64::MAX.unsigned_abs();

/// Why a journal cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    /// A later release wrote it.
    #[error("the undo journal is version {0}, and this vmtool reads {VERSION}; upgrade vmtool", VERSION = record::VERSION)]
    Newer(u64),
    /// A step fails its checks, or contains something that vmtool would not write.
    #[error(
        "step {step} of the undo journal, of call {call:?}, is damaged: {damage}; later calls can still be undone, and 'vmtool gc --all' drops the journal"
    )]
    #[allow(missing_docs, reason = "the message shows them")]
    Damaged { step: u64, call: String, damage: Damage },
    /// One of the workspace's files could not be read or put back.
    #[error("cannot read or restore {0:?}")]
    File(PathBuf, #[source] io::Error),
    /// The journal's own files could not be used.
    #[error("cannot use the undo journal")]
    Io(#[from] io::Error),
}

/// What is wrong with a step.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe them")]
pub enum Damage {
    #[error("its heading is missing or fails its checksum")]
    Heading,
    #[error("its end fails its checksum")]
    End,
    #[error("record {0} is cut short or fails its checksum")]
    Record(u64),
    #[error("it has {found} of its {expected} records")]
    Count { found: u64, expected: u64 },
    #[error("it names a file outside the shared folders")]
    Outside,
    #[error(
        "the saved content of {file:?} is cut short or fails its checksum (if you delete {saved:?}, 'vmtool undo --force' restores the other files)"
    )]
    Content { file: PathBuf, saved: PathBuf },
}

/// A workspace's journal, opened for reading and undoing. It has the steps that existed when it was opened.
pub struct Journal {
    path: PathBuf,
    folder: File,
    proc_fds: ProcFds,
    /// The only folders that an undo may touch.
    roots: Vec<PathBuf>,
    steps: Vec<Step>,
    /// The host's `git`, if an undo may use it.
    git: Option<PathBuf>,
    /// The overlays through which an undo sees and changes the files, each with its lower folder.
    overlays: Vec<(PathBuf, OverlaySpec)>,
    /// Those overlays, once they have been needed.
    views: OnceLock<Views>,
}

/// Converts a time to milliseconds since 1970.
fn system_time_to_millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

fn now_millis() -> u64 {
    system_time_to_millis(SystemTime::now())
}

impl Journal {
    /// Opens the journal in the folder `path`. An undo may touch only the folders `roots`.
    ///
    /// `roots` must not come from the journal's folder, which the VMM can write.
    pub fn open(path: &Path, roots: Vec<PathBuf>) -> Result<Self, JournalError> {
        Self::list(path, File::open(path)?, roots, None)
    }

    /// Like [`Self::open`], but loads only the steps back to the start of `call`.
    /// Its cost does not grow with the journal.
    pub fn open_back_to(path: &Path, roots: Vec<PathBuf>, call: &str) -> Result<Self, JournalError> {
        Self::list(path, File::open(path)?, roots, Some(call))
    }

    /// Like [`Self::open`], but locks out other undos and trimming until the journal is dropped.
    pub fn open_locked(path: &Path, roots: Vec<PathBuf>) -> Result<Self, JournalError> {
        Self::list(path, lock(path)?, roots, None)
    }

    /// Loads the steps' headings, from the newest back to the start of the call `back_to`, or all of them.
    fn list(path: &Path, folder: File, roots: Vec<PathBuf>, back_to: Option<&str>) -> Result<Self, JournalError> {
        let proc_fds = ProcFds::open().map_err(io::Error::from)?;
        let mut steps = Vec::new();
        for number in writer::step_numbers(folder.as_fd())?.into_iter().rev() {
            steps.extend(Step::open(folder.as_fd(), &proc_fds, number)?);
            if steps.last().is_some_and(|step| step.heading.part == 0 && Some(&*step.owner().call) == back_to) {
                break;
            }
        }
        steps.reverse();
        Ok(Self {
            path: path.to_owned(),
            folder,
            proc_fds,
            roots,
            steps,
            git: None,
            overlays: Vec::new(),
            views: OnceLock::new(),
        })
    }

    /// Lets an undo run the program `git` to check that a repository will have all its objects.
    /// The guest must not be able to change that program.
    #[must_use]
    pub fn with_git(self, git: Option<PathBuf>) -> Self {
        Self { git, ..self }
    }

    /// Makes undos and comparisons go through these overlays, each of which is given with its lower folder.
    ///
    /// A fork's overlay stands in for its lower folder. One of held changes appears at its `journal_root`.
    #[must_use]
    pub fn with_overlays(self, overlays: Vec<(PathBuf, OverlaySpec)>) -> Self {
        Self { overlays, ..self }
    }

    fn views(&self) -> io::Result<&Views> {
        match self.views.get() {
            Some(views) => Ok(views),
            None => Views::open(&self.overlays).map(|views| self.views.get_or_init(|| views)),
        }
    }

    /// Returns the steps, oldest first.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Returns a number that no step has so far.
    pub fn next_number(&self) -> u64 {
        self.steps.last().map_or(1, |last| last.number.saturating_add(1))
    }

    /// Returns the first step of each call, oldest first.
    pub fn calls(&self) -> Vec<&Step> {
        let mut seen = HashSet::new();
        self.steps.iter().filter(|step| seen.insert(&step.owner().call)).collect()
    }

    fn steps_of(&self, call: &str) -> Vec<&Step> {
        self.steps.iter().filter(|step| step.owner().call == call).collect()
    }

    fn read(&self, step: &Step) -> Result<StepRecords, JournalError> {
        step.read(self.folder.as_fd(), &self.proc_fds)
    }

    /// Returns the steps that must be reversed to get back to before step `first`, newest first.
    ///
    /// An undo and the steps that it took back cancel out, unless `first` lies among those steps.
    fn in_effect_since(&self, first: u64) -> Vec<&Step> {
        let mut cancelled = Vec::<(u64, u64)>::new();
        let mut in_effect = Vec::new();
        for step in self.steps.iter().rev().take_while(|step| step.number >= first) {
            if cancelled.iter().any(|(from, through)| (*from..=*through).contains(&step.number)) {
                continue;
            }
            match step.cancels() {
                Some((from, through)) if from >= first => cancelled.push((from, through)),
                _ => in_effect.push(step),
            }
        }
        in_effect
    }

    /// Returns the calls whose changes have all been taken back.
    pub fn undone_calls(&self) -> HashSet<&str> {
        let in_effect: HashSet<_> = self.in_effect_since(0).into_iter().map(|step| &step.owner().call).collect();
        let undone = self.steps.iter().filter(|step| !step.is_undo() && !in_effect.contains(&step.owner().call));
        undone.map(|step| &*step.owner().call).collect()
    }

    /// Returns the step that a plain `vmtool undo` goes back to.
    ///
    /// That is the start of the latest call that changed something and is still in effect, or the target of an undo
    /// that was interrupted. Only the calls that `counts` accepts are considered.
    pub fn latest(&self, counts: impl Fn(&Owner) -> bool) -> Result<Option<&Step>, JournalError> {
        let in_effect = self.in_effect_since(0);
        let mut seen = HashSet::new();
        for step in &in_effect {
            if let Some((from, _)) = step.heading.undoes {
                return Ok(self.steps.iter().find(|step| step.number >= from));
            }
            if !counts(step.owner()) || !seen.insert(&step.owner().call) {
                continue;
            }
            let own: Vec<_> = in_effect.iter().rev().copied().filter(|other| other.owner() == step.owner()).collect();
            let (changes, is_incomplete) = self.summarize(&own)?;
            if is_incomplete || !self.only_refresh_indexes(&changes, &own)? {
                return Ok(own.first().copied());
            }
        }
        Ok(None)
    }

    /// Returns whether `changes`, which `steps` made, only rewrote git indexes without changing what they stage.
    fn only_refresh_indexes(&self, changes: &[FileChange], steps: &[&Step]) -> Result<bool, JournalError> {
        // Git touches, adds and expires shared indexes as it reads and writes a split index.
        let changes: Vec<_> = changes.iter().filter(|change| !git_index::is_shared(&change.path)).collect();
        if !changes.iter().all(|change| change.kind == FileChangeKind::Changed && git_index::is_at(&change.path)) {
            return Ok(false);
        }
        // For each index, the digests of what it staged before the call and after it.
        let mut digests = HashMap::new();
        for step in steps {
            for record in self.read(step)?.changes {
                if let Record::Renamed { to, staged, .. } = record {
                    let (before, after) = staged.map(|staged| (staged.before, staged.after)).unzip();
                    digests.entry(to.0).or_insert((before.flatten(), None)).1 = after;
                }
            }
        }
        let is_same = |(before, after): &(Option<String>, Option<String>)| before.is_some() && before == after;
        Ok(changes.iter().all(|change| digests.get(&change.path).is_some_and(is_same)))
    }

    /// Returns the first of the interrupted undos, if the journal ends with any. A redo has to go back to before it.
    pub fn unfinished_undo(&self) -> Option<&Step> {
        self.steps.iter().rev().take_while(|step| step.is_undo() && step.cancels().is_none()).last()
    }

    /// Returns what a call changed, from its records alone, and whether too little was kept to undo that.
    pub fn changes_of(&self, call: &str) -> Result<(Vec<FileChange>, bool), JournalError> {
        self.summarize(&self.steps_of(call))
    }
}

/// Opens the journal's folder, and waits for its exclusive lock.
fn lock(path: &Path) -> Result<File, JournalError> {
    let folder = File::open(path)?;
    folder.lock()?;
    Ok(folder)
}
