//! Brings a fork's commits into the user's repository as branches. The user's own refs and index are never changed.
//!
//! A fork's git folder is hostile, so git never runs in it or with its config. Its refs and object files are read as
//! data, and git verifies every object before it reaches the host.

mod batch;
mod delivery;
mod folder;
mod git;
mod history;
mod import;
mod left_behind;
mod lfs;
mod names;
mod planning;
mod refs;
mod reftable;
mod repositories;
#[cfg(test)]
mod tests;
mod versions;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use vmtool_base::text;
use vmtool_settings::BaseSettings;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::git_scratch::ScratchRepository;
use vmtool_share_fs::overlay::{Changes, Overlay};
use vmtool_trace::OrTrace;

use crate::fork::Fork;
use delivery::Delivery;
use git::Git;
pub use history::History;
use names::Placements;
use planning::Planner;
use repositories::ForkedRepository;
pub use versions::{Version, Versions};

/// A scratch repository that is this old was left by a merge that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
const NO_GIT: &str = "git is not installed on this machine; install it and merge again";

/// A branch that a merge creates or moves. Programs read its JSON, so fields may only be added. All are safe to print.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Branch {
    /// The git folder of a submodule or a nested repository, or `None` for the workspace's own repository.
    pub repository: Option<String>,
    /// Its name on the host, such as `fork/fix`.
    pub name: String,
    /// What it is called in the fork, or `HEAD`.
    pub source: String,
    pub commit: String,
    /// The first line of that commit's message.
    pub subject: String,
    /// How many of its commits the host did not have.
    pub new_commits: usize,
    /// The commit at which an earlier merge left it, if it is moved.
    pub previous: Option<String>,
}

impl std::fmt::Display for Branch {
    /// Formats it as in `fork/fix (2 new commits): Fix the parser`.
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let place = self.repository.as_ref().map(|repository| format!(" in {repository}")).unwrap_or_default();
        write!(formatter, "{}{place} ({}): {}", self.name, text::count(self.new_commits, "new commit"), self.subject)
    }
}

/// What becomes of a fork's commits in a merge. Programs read its JSON, so fields may only be added.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BranchReport {
    pub branches: Vec<Branch>,
    /// One line for each thing that stays in the fork: stashes, tags, and commits that cannot be imported, with the
    /// reason. They are safe to print.
    pub left_behind: Vec<String>,
    /// Whether commits are among those things.
    pub has_failure: bool,
}

impl BranchReport {
    /// Whether the fork's repositories have nothing that the host lacks.
    pub fn is_empty(&self) -> bool {
        self.branches.is_empty() && self.left_behind.is_empty()
    }

    fn add_note(&mut self, repository: Option<&str>, note: &str) {
        self.left_behind.push(repository.map_or_else(|| note.to_owned(), |name| format!("in {name}, {note}")));
    }

    fn add_failure(&mut self, repository: Option<&str>, what: &str, error: &io::Error) {
        self.has_failure = true;
        self.add_note(repository, &format!("{what} stay in the fork: {}", text::one_line(&text::describe(error))));
    }
}

/// The branches that a merge would write, with their verified objects.
pub struct BranchPlan {
    pub report: BranchReport,
    deliveries: Vec<Delivery>,
    placements: Placements,
}

impl BranchPlan {
    fn new(
        fork_name: &str,
        workspace: &Path,
        git: Option<&Git>,
        placements: Placements,
        repositories: &[ForkedRepository<'_>],
    ) -> Self {
        let own_git_folder = repositories::git_folder_of(workspace).unwrap_or_else(|| workspace.join(".git"));
        let (own, _) = repositories::split_worktree(&own_git_folder);
        let mut report = BranchReport::default();
        let mut deliveries = Vec::new();
        for repository in repositories {
            let path = &repository.host_path;
            let shown_as =
                (path != own).then(|| text::excerpt(&path.strip_prefix(workspace).unwrap_or(path).to_string_lossy()));
            let planner =
                Planner { fork_name, git, placements: &placements, repository, shown_as, report: &mut report };
            deliveries.extend(planner.plan());
        }
        Self { report, deliveries, placements }
    }

    /// Whether [`Self::apply`] has anything to write below `root`.
    pub fn writes_to(&self, root: &Path) -> bool {
        self.deliveries.iter().any(|delivery| delivery.share == root)
    }

    /// Writes the branches whose repositories are below `root`, which `share` is open on. That is the workspace, or the
    /// folder in [`Fork::git_overlay`]. It must be called before the merge moves any folder.
    ///
    /// A branch that cannot be written moves from the report's `branches` to its `left_behind`.
    pub fn apply(&mut self, root: &Path, share: &mut LocalShare) {
        for delivery in self.deliveries.extract_if(.., |delivery| delivery.share == root) {
            for update in &delivery.updates {
                let Branch { repository, name, source, commit, .. } = &update.branch;
                let result =
                    self.placements.add(&update.origin, name, commit).and_then(|()| delivery.deliver(update, share));
                if let Err(error) = result {
                    self.report.branches.retain(|branch| *branch != update.branch);
                    self.report.add_failure(repository.as_deref(), &format!("the commits of {source}"), &error);
                }
            }
        }
    }
}

/// The repositories of a fork. It gives a merge the [`BranchPlan`] and the [`History`] of files.
pub struct ForkGit<'f> {
    fork: &'f Fork,
    settings: &'f BaseSettings,
    overlay: &'f Overlay,
    changes: &'f Changes,
    /// The overlay of a linked worktree's repository, with its changes.
    git_overlay: Option<(Overlay, Changes)>,
}

impl<'f> ForkGit<'f> {
    /// `overlay` is the fork's overlay of the workspace, and `changes` are that overlay's.
    pub fn open(
        fork: &'f Fork,
        settings: &'f BaseSettings,
        overlay: &'f Overlay,
        changes: &'f Changes,
    ) -> io::Result<Self> {
        ScratchRepository::remove_abandoned(&fork.folder, ABANDONED_AFTER).ok_or_trace("remove scratch repositories");
        let mut git_overlay = None;
        if let Some((lower, spec)) = fork.git_overlay().filter(|(_, spec)| spec.folder.exists()) {
            let overlay = Overlay::open(&lower, &spec)?;
            let changes = overlay.changes()?;
            git_overlay = Some((overlay, changes));
        }
        Ok(Self { fork, settings, overlay, changes, git_overlay })
    }

    /// Works out the branches, and verifies their objects. It changes nothing on the host.
    pub fn plan(&self) -> io::Result<BranchPlan> {
        let placements = Placements::load(&self.fork.merges_folder())?;
        let repositories = self.repositories();
        let found = repositories.as_deref().unwrap_or_default();
        let mut plan =
            BranchPlan::new(self.fork.name.as_str(), &self.fork.workspace, self.git().as_ref(), placements, found);
        if let Err(error) = &repositories {
            plan.report.add_failure(None, "any new commits", error);
        }
        Ok(plan)
    }

    /// Returns the history of the workspace's files. It starts git only when it is first asked.
    pub fn history(&self) -> History<'_> {
        let shares: Vec<PathBuf> = self.fork.overlays().into_iter().map(|(lower, _)| lower).collect();
        let env = self.settings.user().env.clone();
        History::new(self.git(), shares, self.fork.start_commit.clone(), env, self.repositories().unwrap_or_default())
    }

    fn git(&self) -> Option<Git> {
        // On the overlays' file system, object files can be hard-linked instead of copied.
        Some(Git { program: self.settings.find_program("git")?, scratch_folder: self.fork.folder.clone() })
    }

    fn repositories(&self) -> io::Result<Vec<ForkedRepository<'_>>> {
        let outside = self.git_overlay.iter().map(|(overlay, changes)| (overlay, changes));
        let opened = [(self.overlay, self.changes)].into_iter().chain(outside);
        let mut all = Vec::new();
        for ((lower, spec), (overlay, changes)) in self.fork.overlays().iter().zip(opened) {
            all.extend(repositories::in_overlay(&self.fork.workspace, (lower, spec), overlay, changes)?);
        }
        Ok(all)
    }
}
