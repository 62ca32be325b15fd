//! Works out what calls changed, and takes that back. Everything is first done on a picture of the files, so that an
//! undo with a conflict changes nothing.

mod changes;
mod disk;
mod git;
mod git_history;
mod harmless;
mod picture;
mod restore;
mod rewind;
mod saved;

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;

pub use changes::{Fate, FileChange, Side};

use super::record::Record;
use super::{Journal, JournalError, Owner, Recorder, Step};
use disk::Disk;
use picture::{Picture, Source, When};
use restore::Restorer;
use rewind::Rewind;

/// What stands in the way at a path. The first three are someone else's doing, since the call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "described above")]
pub enum Problem {
    Changed,
    Created,
    Removed,
    /// A command in a live session is still writing it.
    Busy,
    /// Its earlier content is not in the journal.
    NotKept,
    /// It is a ref or an index, and git has pruned objects that it pointed to.
    Pruned,
}

/// Why only a forced undo will go ahead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Obstacle {
    /// At this host path.
    File(PathBuf, Problem),
    /// Not all of this call's changes are kept.
    Call(Owner),
}

/// An undo that has been worked out.
pub struct Plan<'j> {
    journal: &'j Journal,
    picture: Picture<'j>,
    span: (u64, u64),
    last_records: Vec<Record>,
    /// The calls that it takes back, oldest first.
    pub calls: Vec<&'j Step>,
    /// What they have changed.
    pub changes: Vec<FileChange>,
    /// Empty if it would be exact, and overwrite nobody else's work.
    pub obstacles: Vec<Obstacle>,
}

/// What one call changed, with the content before and after.
pub struct Comparison<'j> {
    journal: &'j Journal,
    disk: Disk<'j>,
    /// By path.
    pub changes: Vec<FileChange>,
    /// What someone else has changed since, and is therefore shown with their changes, or not at all.
    pub blurred: Vec<PathBuf>,
}

impl Journal {
    /// `steps` are oldest first.
    pub(super) fn summarize(&self, steps: &[&Step]) -> Result<(Vec<FileChange>, bool), JournalError> {
        let mut rewind = Rewind::new(self, Picture::new(None));
        steps.iter().rev().try_for_each(|step| rewind.reverse(step, &self.read(step)?))?;
        let has_lost_its_start = steps.first().is_some_and(|first| self.has_lost_its_start(first));
        Ok((changes::between(&rewind.picture), rewind.is_incomplete || has_lost_its_start))
    }

    fn has_lost_its_start(&self, step: &Step) -> bool {
        !self.steps.iter().any(|other| other.heading.part == 0 && other.owner() == step.owner())
    }

    /// The files as they were before step `first`, and the calls on the way there that are not wholly kept.
    fn rewind_to(&self, first: u64, is_for_undo: bool) -> Result<(Rewind<'_>, Vec<Owner>), JournalError> {
        let mut rewind = Rewind::new(self, Picture::new(Some(Disk::new(&self.proc_fds)?)));
        (rewind.joins_links, rewind.git) = (is_for_undo, is_for_undo.then(Default::default));
        let (in_effect, mut incomplete) = (self.in_effect_since(first), Vec::new());
        let numbers: HashSet<_> = in_effect.iter().map(|step| step.number).collect();
        for step in self.steps.iter().rev().take_while(|step| step.number >= first) {
            let records = self.read(step)?;
            if !numbers.contains(&step.number) {
                rewind.pass_over(&records);
                continue;
            }
            rewind.reverse(step, &records)?;
            if std::mem::take(&mut rewind.is_incomplete) && !incomplete.contains(step.owner()) {
                incomplete.push(step.owner().clone());
            }
        }
        Ok((rewind, incomplete))
    }

    /// What it takes to put the files back as they were before `first`. It changes nothing yet.
    pub fn plan(&self, first: &Step) -> Result<Plan<'_>, JournalError> {
        let (Rewind { mut picture, mut problems, git, .. }, mut incomplete) = self.rewind_to(first.number, true)?;
        if self.has_lost_its_start(first) && !incomplete.contains(first.owner()) {
            incomplete.push(first.owner().clone());
        }
        for listed in picture.list(When::Wanted) {
            let source = &mut picture.objects[listed.id].now.source;
            self.check_source(source, &listed.path)?;
            problems.extend((*source == Source::Lost).then_some((listed.path, Problem::NotKept)));
        }
        self.drop_harmless(&mut problems, &picture)?;
        let last_records = self.amend_for_git(&mut picture, &mut problems, git.unwrap_or_default())?;
        let mut seen = HashSet::new();
        let mut calls: Vec<_> = self.in_effect_since(first.number).into_iter().rev().collect();
        calls.retain(|step| seen.insert(&step.owner().call));
        let of_files = problems.into_iter().map(|(path, problem)| Obstacle::File(path, problem));
        Ok(Plan {
            journal: self,
            span: (first.number, self.steps.last().map_or(first.number, |last| last.number)),
            last_records,
            calls,
            changes: changes::between(&picture),
            obstacles: incomplete.into_iter().map(Obstacle::Call).chain(of_files).collect(),
            picture,
        })
    }

    /// Only earlier states are saved, so the later ones come from the later calls and from the disk.
    pub fn compare(&self, call: &str) -> Result<Comparison<'_>, JournalError> {
        let steps = self.steps_of(call);
        let (mut rewind, _) = self.rewind_to(steps.last().map_or(u64::MAX, |last| last.number + 1), false)?;
        rewind.picture.rebase();
        rewind.problems.clear();
        steps.iter().rev().try_for_each(|step| rewind.reverse(step, &self.read(step)?))?;
        let mut changes = changes::between(&rewind.picture);
        for FileChange { path, before, after, .. } in &mut changes {
            before
                .iter_mut()
                .chain(after)
                .try_for_each(|Side(version)| self.check_source(&mut version.source, path))?;
        }
        Ok(Comparison {
            journal: self,
            disk: Disk::new(&self.proc_fds)?,
            changes,
            blurred: rewind.problems.into_keys().collect(),
        })
    }
}

impl Plan<'_> {
    /// Carries it out as the call `owner`, whatever the obstacles. The journal should have been opened locked.
    pub fn carry_out(self, owner: Owner) -> Result<(), JournalError> {
        let disk = Disk::new(&self.journal.proc_fds)?;
        let mut recorder = Recorder::new(&self.journal.path, u64::MAX, owner, Some(self.span))?;
        // Even if there turns out to be nothing to change, the calls are then undone.
        recorder.step()?;
        let outcome = Restorer::run(self.journal, &self.picture, &disk, &mut recorder)
            .and_then(|()| Ok(recorder.step()?.append(&self.last_records)?));
        recorder.end_step(outcome.is_ok());
        outcome
    }
}

impl Comparison<'_> {
    /// A file's bytes, or a symlink's target. `None` if they were not kept.
    pub fn content(&self, Side(version): &Side) -> io::Result<Option<Vec<u8>>> {
        self.journal.content(&self.disk, version)
    }
}
