//! Brings a fork's changes to its workspace, by a three-way merge.
//!
//! The fork's overlay is untrusted, and is only read. `plan` decides about each path without changing anything, `apply`
//! carries that out as one journalled call, and `records` remember what has been merged. Everything here blocks.

pub(crate) mod apply;
mod counterparts;
mod destination;
mod error;
mod item;
pub(crate) mod judge;
mod lines;
pub(crate) mod moves;
pub(crate) mod patch;
pub(crate) mod plan;
pub(crate) mod records;
mod relocation;
mod report;
mod reverts;
mod rules;
pub(crate) mod selection;
mod version;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::{Changes, Overlay, OverlayLock};

pub use destination::Destination;
pub use error::MergeError;
pub use patch::FilePatch;
pub(crate) use report::shown;
pub use report::{Diff, FileEntry, MergeReport, Outcome, Review, folders_to_fold, top_folder};

use crate::branches::{BranchPlan, ForkGit};
use crate::fork::Fork;
use crate::host_call::HostCall;
use crate::ignored::IgnoreRules;
use crate::journal::{JournalStore, session_of};
use apply::Applier;
use item::Item;
use judge::Judge;
use patch::Patcher;
use plan::Plan;
use records::Records;
use reverts::Past;

/// What to merge.
#[derive(Debug, Clone, Default)]
pub struct MergeRequest {
    /// The paths in the workspace, each with all below it. If there are none, all files and branches are merged.
    pub paths: Vec<PathBuf>,
    /// Whether the branches arrive although paths are named.
    pub with_branches: bool,
    /// Whether nothing but the branches arrives.
    pub is_only_branches: bool,
    pub is_dry_run: bool,
    /// The digest of what the user was shown of the same paths. If it is no longer right, nothing is merged.
    pub digest: Option<String>,
}

/// Returns the fork's unmerged changes, each with what a merge would make of it.
pub fn review(fork: &Fork, to: &Destination<'_>) -> Result<Review, MergeError> {
    Ok(Merge::preview(fork, to, &MergeRequest::default())?.review())
}

/// Returns the fork's unmerged changes at `paths`, or all of them, line by line.
pub fn diff(fork: &Fork, to: &Destination<'_>, paths: &[PathBuf]) -> Result<Diff, MergeError> {
    let mut merge = Merge::preview(fork, to, &MergeRequest { paths: paths.to_vec(), ..MergeRequest::default() })?;
    let review = merge.review();
    Ok(merge.patcher().collect(review))
}

/// Merges the fork into the workspace. If there is a conflict, nothing is changed.
pub fn merge(fork: &Fork, to: &Destination<'_>, request: &MergeRequest) -> Result<MergeReport, MergeError> {
    if request.is_dry_run {
        return Ok(MergeReport { review: Merge::preview(fork, to, request)?.review(), ..MergeReport::default() });
    }
    let _lock = to.lock()?;
    let merge = Merge::plan(fork, to, request)?;
    let review = merge.review();
    if request.digest.as_ref().is_some_and(|digest| *digest != review.digest) {
        return Err(MergeError::Changed);
    }
    if review.has_conflicts() {
        return Ok(MergeReport { review, ..MergeReport::default() });
    }
    let mut report = merge.apply(fork, to, request)?;
    report.review.digest = review.digest;
    Ok(report)
}

/// A merge that has been planned.
pub struct Merge {
    overlay: Overlay,
    /// Keeps a running VM from changing the fork. A preview has none.
    overlay_lock: Option<OverlayLock>,
    share: LocalShare,
    records: Records,
    /// The workspace's last call that is in effect.
    latest_call: Option<String>,
    plan: Plan,
    branches: Option<BranchPlan>,
    /// Whether all files and branches are selected.
    is_whole: bool,
}

impl Merge {
    /// Plans a merge only to show it. It holds no lock, so its reader can take their time.
    pub fn preview(fork: &Fork, to: &Destination<'_>, request: &MergeRequest) -> Result<Self, MergeError> {
        let _lock = to.lock()?;
        Self::plan(fork, to, &MergeRequest { is_dry_run: true, ..request.clone() })
    }

    /// The caller must hold the workspace's lock.
    fn plan(fork: &Fork, to: &Destination<'_>, request: &MergeRequest) -> Result<Self, MergeError> {
        let unreadable = |error| MergeError::Overlay(fork.folder.clone(), error);
        let calls = JournalStore::of(to.settings.user(), &fork.workspace).update_undone_calls()?;
        let load_records = || {
            Records::load(&fork.merges_folder(), &calls.undone)
                .map_err(|error| MergeError::Records(fork.merges_folder(), error))
        };
        let mut records = load_records()?;
        if records.interrupted.is_some() {
            take_back_interrupted_moves(fork, to, &records)?;
            records = load_records()?;
        }

        let overlay = Overlay::open(&fork.workspace, &fork.overlay()).map_err(unreadable)?;
        let overlay_lock = (!request.is_dry_run).then(|| overlay.lock()).transpose().map_err(unreadable)?;
        let changes = overlay.changes().map_err(unreadable)?;
        let git = ForkGit::open(fork, to.settings, &overlay, &changes).map_err(unreadable)?;
        let is_whole = request.paths.is_empty();
        let has_branches = is_whole || request.with_branches || request.is_only_branches;
        let branches = has_branches.then(|| git.plan()).transpose().map_err(unreadable)?;

        let mut share = to.open_holding()?;
        let taken_over = repositories_taken_over(fork, &changes).map_err(unreadable)?;
        let past = Some(Past { history: git.history(), created: fork.created, taken_over });
        let no_records = Records::default();
        let (files, merged) =
            if request.is_only_branches { (Changes::default(), &no_records) } else { (changes.clone(), &records) };
        let judge = Judge { overlay: &overlay, records: merged, past, combined_bytes: 0 };
        let ignore_rules = IgnoreRules::of_git(&fork.workspace, &mut share).map_err(MergeError::Workspace)?;
        let plan = Plan::new(files, &request.paths, judge, &mut share, Some(ignore_rules))?;
        drop(git);
        Ok(Self { overlay, overlay_lock, share, records, latest_call: calls.latest, plan, branches, is_whole })
    }

    /// Describes the plan or, once it has been carried out, its result.
    pub fn review(&self) -> Review {
        let report = self.branches.as_ref().map(|plan| plan.report.clone()).unwrap_or_default();
        let commits = report.branches.iter().filter(|_| self.is_whole).map(|branch| &*branch.commit);
        let review = self.plan.review(&commits.collect::<String>());
        Review {
            branches: report.branches,
            left_behind: report.left_behind,
            has_lost_commits: report.has_failure,
            ..review
        }
    }

    fn patcher(&mut self) -> Patcher<'_> {
        Patcher { plan: &self.plan, share: &mut self.share, overlay: &self.overlay, records: Some(&self.records) }
    }

    /// Returns the diff of each of `files`, which must come from [`Self::review`]. They are read one at a time.
    pub fn patches<'m>(&'m mut self, files: impl Iterator<Item = &'m FileEntry>) -> impl Iterator<Item = FilePatch> {
        let mut patcher = self.patcher();
        files.map(move |file| patcher.patch(file))
    }

    fn apply(mut self, fork: &Fork, to: &Destination<'_>, request: &MergeRequest) -> Result<MergeReport, MergeError> {
        let call = to.new_call("merge", fork.name.as_str());
        let mut is_journalled = false;
        if let (Some(branches), Some((git_folder, _))) = (&mut self.branches, fork.git_overlay())
            && branches.writes_to(&git_folder)
        {
            let mut share = to.open(&git_folder)?;
            call.start_journal(&mut share, &git_folder).map_err(MergeError::Workspace)?;
            branches.apply(&git_folder, &mut share);
            is_journalled = share.close().recorded_for.is_some();
        }
        let applied = self.change_workspace(&fork.workspace, &call);
        let review = self.review();
        drop(self.overlay_lock);
        is_journalled |= self.share.close().recorded_for.is_some();

        let paths = Some(&request.paths).filter(|paths| !paths.is_empty());
        let paths = paths.map(|paths| paths.iter().map(|path| shown(path)).collect::<Vec<_>>());
        let is_logged = is_journalled || !review.is_empty();
        let receipt =
            is_logged.then(|| call.finish(json!({"fork": fork.name.as_str(), "paths": paths}), &self.plan.denials()));
        applied.map_err(MergeError::Unfinished)?;
        Ok(MergeReport { review, done: true, call: is_journalled.then(|| call.id()), receipt: receipt.flatten() })
    }

    fn change_workspace(&mut self, workspace: &Path, call: &HostCall<'_>) -> io::Result<()> {
        call.start_journal(&mut self.share, workspace)?;
        let mut record =
            (!self.plan.is_empty()).then(|| self.records.start(&call.id(), self.latest_call.take())).transpose()?;
        if let Some(branches) = &mut self.branches {
            branches.apply(workspace, &mut self.share);
        }
        let is_new_repository = |item: &&Item| item.path.ends_with(".git") && item.is_folder() && item.ours.is_none();
        let mut repositories = self.records.unfinished_repositories.clone();
        for item in self.plan.items.iter().filter(is_new_repository) {
            record.iter_mut().try_for_each(|record| record.repository(&item.path, false))?;
            repositories.insert(item.path.clone());
        }
        Applier::for_merge(&mut self.share, &self.overlay, call, record.as_mut()).apply(&mut self.plan)?;
        for path in repositories.iter().filter(|path| self.plan.has_all_of(path)) {
            record.iter_mut().try_for_each(|record| record.repository(path, true))?;
        }
        Ok(())
    }
}

/// Returns the checkouts whose repositories the fork has taken over, each with the time at which it did.
fn repositories_taken_over(fork: &Fork, changes: &Changes) -> io::Result<Vec<(PathBuf, (i64, u32))>> {
    let mut repositories = changes.repositories.clone();
    if let Some((git_folder, spec)) = fork.git_overlay() {
        repositories.extend(Overlay::open(&git_folder, &spec)?.changes()?.repositories);
    }
    let top_of = |git_dir: &Path| git_dir.parent().unwrap_or(git_dir).to_owned();
    Ok(repositories.iter().map(|repository| (top_of(&repository.git_dir), repository.taken_at)).collect())
}

/// Puts back the folders that a killed merge was moving, as a part of that merge's call.
fn take_back_interrupted_moves(fork: &Fork, to: &Destination<'_>, records: &Records) -> Result<(), MergeError> {
    let Some((call, renames)) = &records.interrupted else { return Ok(()) };
    let call = HostCall { session_id: session_of(call).to_owned(), ..to.new_call("merge", fork.name.as_str()) };
    let mut share = to.open(&fork.workspace)?;
    let taken_back =
        call.start_journal(&mut share, &fork.workspace).and_then(|()| relocation::take_back(&mut share, renames));
    share.close();
    taken_back.and_then(|()| records.start(&call.id(), None).map(drop)).map_err(MergeError::Unfinished)
}
