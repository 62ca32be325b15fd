//! Works out what calls changed, and takes that back.
//!
//! An undo has three stages. `rewind` reverses the records on a [`ShadowTree`] in memory, which finds the conflicts.
//! `git` adjusts the result so that repositories stay valid. Only then does `restore` change the disk, so an undo that
//! stops at a conflict changes nothing.

mod changes;
mod disk;
mod git;
mod git_history;
mod harmless;
mod held;
mod restore;
mod rewind;
mod saved;
mod shadow_tree;

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;

pub use changes::{DiffSide, FileChange, FileChangeKind};

use super::record::Record;
use super::{Journal, JournalError, Owner, Recorder, Step, StepOutcome};
use disk::UndoDisk;
use restore::Restorer;
use rewind::{Purpose, Rewind};
use shadow_tree::{ContentSource, ShadowTree, When};

/// Why a path cannot simply be put back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conflict {
    /// Someone else has changed it since the call.
    Changed,
    /// Someone else has created it since the call.
    Created,
    /// Someone else has removed it since the call.
    Removed,
    /// A command in a live session is still writing it.
    Busy,
    /// Its earlier content is not in the journal.
    NotKept,
    /// It is a ref or an index, and git has pruned objects that it pointed to.
    Pruned,
}

/// A reason why only a forced undo will go ahead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Obstacle {
    /// There is a conflict at this host path.
    File(PathBuf, Conflict),
    /// Not all of this call's changes are kept.
    Call(Owner),
}

/// An undo that has been worked out, but not yet applied.
pub struct UndoPlan<'j> {
    journal: &'j Journal,
    tree: ShadowTree<'j>,
    /// The first and the last step that it takes back.
    span: (u64, u64),
    /// The `Restored` records with which its step ends.
    last_records: Vec<Record>,
    /// The calls that it takes back, oldest first.
    pub calls: Vec<&'j Step>,
    /// What those calls have changed.
    pub changes: Vec<FileChange>,
    /// What stands in its way. It is empty if the undo would be exact and overwrite nobody else's work.
    pub obstacles: Vec<Obstacle>,
}

/// What one call changed, with the content before and after.
pub struct Comparison<'j> {
    journal: &'j Journal,
    disk: UndoDisk<'j>,
    /// The changes, sorted by path.
    pub changes: Vec<FileChange>,
    /// The paths that someone else has changed since. They are shown with those changes included, or not at all.
    pub blurred: Vec<PathBuf>,
}

impl Journal {
    /// Returns the net changes of `steps` from their records alone, and whether too little was kept to undo them.
    ///
    /// `steps` must be oldest first.
    pub(super) fn summarize(&self, steps: &[&Step]) -> Result<(Vec<FileChange>, bool), JournalError> {
        let mut rewind = Rewind::new(self, ShadowTree::new(None), Purpose::Describe);
        for step in steps.iter().rev() {
            rewind.reverse(step, &self.read(step)?)?;
        }
        let is_start_trimmed = steps.first().is_some_and(|first| self.is_start_trimmed(first));
        Ok((changes::between(&rewind.tree), rewind.is_incomplete || is_start_trimmed))
    }

    /// Returns whether the first step of the call that `step` belongs to has been trimmed away.
    fn is_start_trimmed(&self, step: &Step) -> bool {
        !self.steps.iter().any(|other| other.heading.part == 0 && other.owner() == step.owner())
    }

    /// Rewinds the files to before step `first`. It also returns the calls on the way there that are not fully kept.
    fn rewind_to(&self, first: u64, purpose: Purpose) -> Result<(Rewind<'_>, Vec<Owner>), JournalError> {
        let mut rewind = Rewind::new(self, ShadowTree::new(Some(UndoDisk::new(self)?)), purpose);
        let in_effect = self.in_effect_since(first);
        let mut incomplete = Vec::new();
        let numbers: HashSet<_> = in_effect.iter().map(|step| step.number).collect();
        for step in self.steps.iter().rev().take_while(|step| step.number >= first) {
            let records = self.read(step)?;
            if !numbers.contains(&step.number) {
                rewind.skip_cancelled(&records);
                continue;
            }
            rewind.reverse(step, &records)?;
            if std::mem::take(&mut rewind.is_incomplete) && !incomplete.contains(step.owner()) {
                incomplete.push(step.owner().clone());
            }
        }
        Ok((rewind, incomplete))
    }

    /// Works out how to put the files back as they were before the step `first`. It changes nothing.
    pub fn plan(&self, first: &Step) -> Result<UndoPlan<'_>, JournalError> {
        let (Rewind { mut tree, mut conflicts, git, .. }, mut incomplete) =
            self.rewind_to(first.number, Purpose::Undo)?;
        if self.is_start_trimmed(first) && !incomplete.contains(first.owner()) {
            incomplete.push(first.owner().clone());
        }
        for entry in tree.list(When::Wanted) {
            let source = &mut tree.files[entry.id].wanted.source;
            self.check_source(source, &entry.path)?;
            if *source == ContentSource::Lost {
                conflicts.insert(entry.path, Conflict::NotKept);
            }
        }
        held::drop_conflicts(&UndoDisk::new(self)?, &mut tree, &mut conflicts, first.time());
        self.drop_harmless_conflicts(&mut conflicts, &tree)?;
        let last_records = self.adjust_for_git(&mut tree, &mut conflicts, git.unwrap_or_default())?;
        let mut seen = HashSet::new();
        let mut calls: Vec<_> = self.in_effect_since(first.number).into_iter().rev().collect();
        calls.retain(|step| seen.insert(&step.owner().call));
        tracing::debug!("an undo to before step {} has {} conflicts", first.number, conflicts.len());
        let of_files = conflicts.into_iter().map(|(path, conflict)| Obstacle::File(path, conflict));
        Ok(UndoPlan {
            journal: self,
            span: (first.number, self.steps.last().map_or(first.number, |last| last.number)),
            last_records,
            calls,
            changes: changes::between(&tree),
            obstacles: incomplete.into_iter().map(Obstacle::Call).chain(of_files).collect(),
            tree,
        })
    }

    /// Returns what `call` changed, with access to the content on both sides.
    ///
    /// The journal saves only earlier states, so the call's results are taken from later calls and from the disk.
    pub fn compare(&self, call: &str) -> Result<Comparison<'_>, JournalError> {
        let steps = self.steps_of(call);
        let next_step = steps.last().map_or(u64::MAX, |last| last.number + 1);
        let (mut rewind, _) = self.rewind_to(next_step, Purpose::Describe)?;
        rewind.tree.rebase();
        rewind.conflicts.clear();
        for step in steps.iter().rev() {
            rewind.reverse(step, &self.read(step)?)?;
        }
        let mut changes = changes::between(&rewind.tree);
        for FileChange { path, before, after, .. } in &mut changes {
            for DiffSide(version) in before.iter_mut().chain(after) {
                self.check_source(&mut version.source, path)?;
            }
        }
        Ok(Comparison {
            journal: self,
            disk: UndoDisk::new(self)?,
            changes,
            blurred: rewind.conflicts.into_keys().collect(),
        })
    }
}

impl UndoPlan<'_> {
    /// Changes the files, whatever the obstacles, and journals that as the call `owner`.
    ///
    /// The journal should have been opened with [`Journal::open_locked`].
    pub fn apply(self, owner: Owner) -> Result<(), JournalError> {
        let disk = UndoDisk::new(self.journal)?;
        let mut recorder = Recorder::new(&self.journal.path, u64::MAX, owner, Some(self.span))?;
        // The step is started at once, so that the calls count as undone even if there is nothing to change.
        recorder.step()?;
        let outcome = Restorer::run(self.journal, &self.tree, &disk, &mut recorder)
            .and_then(|()| Ok(recorder.step()?.append(&self.last_records)?));
        recorder.end_step(if outcome.is_ok() { StepOutcome::Finished } else { StepOutcome::Failed });
        outcome.and(held::finish(&disk).map_err(JournalError::from))
    }
}

impl Comparison<'_> {
    /// Returns a file's bytes or a symlink's target, or `None` if they were not kept.
    pub fn content(&self, DiffSide(version): &DiffSide) -> io::Result<Option<Vec<u8>>> {
        self.journal.content(&self.disk, version)
    }
}
