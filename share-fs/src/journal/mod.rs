//! The undo journal: a [`Recorder`] saves what each change destroys, and a [`Journal`] shows and reverses the changes.

mod files;
mod record;
mod recorder;
mod step;
#[cfg(test)]
mod tests;
mod trim;
mod undo;
mod writer;

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use record::Owner;
pub use recorder::Trouble;
pub(crate) use recorder::{Intent, Recorder, Subject};
pub use step::Step;
pub use trim::Limits;
pub use undo::{Comparison, Fate, FileChange, Obstacle, Plan, Problem, Side};

use crate::host::ProcFds;
use step::Records;

/// Beyond the end of any file.
pub(crate) const THE_END: u64 = i64::MAX.unsigned_abs();

/// Why a journal cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    /// A later release wrote it.
    #[error("the undo journal is version {0}, and this vmtool reads {VERSION}; upgrade vmtool", VERSION = record::VERSION)]
    Newer(u64),
    /// It holds what we would not write.
    #[error("step {0} of the undo journal is damaged; 'vmtool gc --all' drops the journal")]
    Damaged(u64),
    /// One of the workspace's files could not be read or put back.
    #[error("cannot read or restore {0:?}")]
    File(PathBuf, #[source] io::Error),
    /// The journal's own files could not be used.
    #[error("cannot use the undo journal")]
    Io(#[from] io::Error),
}

/// One workspace's steps, as they were when it was opened.
pub struct Journal {
    path: PathBuf,
    folder: File,
    proc_fds: ProcFds,
    /// The only folders that an undo may touch.
    roots: Vec<PathBuf>,
    steps: Vec<Step>,
}

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

fn now() -> u64 {
    milliseconds(SystemTime::now())
}

impl Journal {
    /// `roots` must not come from the journal's folder, which the VMM can write.
    pub fn open(path: &Path, roots: Vec<PathBuf>) -> Result<Self, JournalError> {
        Self::list(path, File::open(path)?, roots, None)
    }

    /// The same, but only back to the start of `call`, which takes no longer in a large journal.
    pub fn open_back_to(path: &Path, roots: Vec<PathBuf>, call: &str) -> Result<Self, JournalError> {
        Self::list(path, File::open(path)?, roots, Some(call))
    }

    /// The same, with no other undo or trimming until it is dropped.
    pub fn open_locked(path: &Path, roots: Vec<PathBuf>) -> Result<Self, JournalError> {
        Self::list(path, lock(path)?, roots, None)
    }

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
        Ok(Self { path: path.to_owned(), folder, proc_fds, roots, steps })
    }

    /// Oldest first.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// A number that no step so far has.
    pub fn next_number(&self) -> u64 {
        self.steps.last().map_or(1, |last| last.number.saturating_add(1))
    }

    /// The first step of each call, oldest first.
    pub fn calls(&self) -> Vec<&Step> {
        let mut seen = HashSet::new();
        self.steps.iter().filter(|step| seen.insert(&step.owner().call)).collect()
    }

    fn steps_of(&self, call: &str) -> Vec<&Step> {
        self.steps.iter().filter(|step| step.owner().call == call).collect()
    }

    fn read(&self, step: &Step) -> Result<Records, JournalError> {
        step.read(self.folder.as_fd(), &self.proc_fds)
    }

    /// The steps from number `first` on that it takes to get back to there, newest first. An undo and what it took back
    /// cancel out, unless `first` lies among those.
    fn in_effect_since(&self, first: u64) -> Vec<&Step> {
        let mut cancelled = Vec::<(u64, u64)>::new();
        let mut is_in_effect = |step: &&Step| {
            if cancelled.iter().any(|(from, through)| (*from..=*through).contains(&step.number)) {
                return false;
            }
            let span = step.cancels().filter(|(from, _)| *from >= first);
            cancelled.extend(span);
            span.is_none()
        };
        self.steps.iter().rev().take_while(|step| step.number >= first).filter(&mut is_in_effect).collect()
    }

    /// The calls whose changes have all been taken back.
    pub fn undone_calls(&self) -> HashSet<&str> {
        let in_effect: HashSet<_> = self.in_effect_since(0).into_iter().map(|step| &step.owner().call).collect();
        let undone = self.steps.iter().filter(|step| !step.is_undo() && !in_effect.contains(&step.owner().call));
        undone.map(|step| &*step.owner().call).collect()
    }

    /// Where a plain undo goes back to: the start of the latest call that changed something and is still in effect, or
    /// where an undo that was cut short meant to go.
    pub fn latest(&self) -> Result<Option<&Step>, JournalError> {
        let in_effect = self.in_effect_since(0);
        for step in &in_effect {
            if let Some((from, _)) = step.heading.undoes {
                return Ok(self.steps.iter().find(|step| step.number >= from));
            }
            let own: Vec<_> = in_effect.iter().rev().copied().filter(|other| other.owner() == step.owner()).collect();
            let (changes, is_incomplete) = self.summarize(&own)?;
            if is_incomplete || !changes.is_empty() {
                return Ok(own.first().copied());
            }
        }
        Ok(None)
    }

    /// What a call changed, from its records alone, and whether too little was kept to undo that.
    pub fn changes_of(&self, call: &str) -> Result<(Vec<FileChange>, bool), JournalError> {
        self.summarize(&self.steps_of(call))
    }
}

fn lock(path: &Path) -> Result<File, JournalError> {
    let folder = File::open(path)?;
    Ok(folder.lock().map(|()| folder)?)
}
