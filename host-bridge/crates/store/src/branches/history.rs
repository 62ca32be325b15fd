//! Looks up what a file was in the commits that a fork started from, and what it is in the host's `HEAD`.
//!
//! A command such as `git reset --hard` puts an old version of a file back in the fork. A merge needs these versions to
//! tell that from an edit. If git, the repository or a commit is missing, a version is simply not known.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use vmtool_trace::OrTrace;

use super::folder::{Folder, MAX_LIST_SIZE};
use super::git::{self, Config, Git};
use super::refs::RefState;
use super::repositories::{self, ForkedRepository};
use super::versions::{Checkout, Versions};

/// The most repositories that are kept open, each with its git processes.
const MAX_OPEN: usize = 16;

/// Looks up [`Versions`], with one set of git processes for each repository.
pub struct History<'o> {
    git: Option<Git>,
    workspace: PathBuf,
    /// The folders in which a git folder may be: the workspace, and the repository of a linked worktree.
    shares: Vec<PathBuf>,
    start_commit: Option<String>,
    /// The user's environment, which tells git where the user's config is.
    env: BTreeMap<String, String>,
    forked: Vec<ForkedRepository<'o>>,
    /// Whether each folder that has been looked at is the top of a checkout.
    is_top: HashMap<PathBuf, bool>,
    open: HashMap<PathBuf, Option<Checkout>>,
}

impl<'o> History<'o> {
    /// The workspace comes first in `shares`.
    pub(super) fn new(
        git: Option<Git>,
        shares: Vec<PathBuf>,
        start_commit: Option<String>,
        env: BTreeMap<String, String>,
        forked: Vec<ForkedRepository<'o>>,
    ) -> Self {
        let workspace = shares.first().cloned().unwrap_or_default();
        Self { git, workspace, shares, start_commit, env, forked, is_top: HashMap::new(), open: HashMap::new() }
    }

    /// Returns the versions of `path` in the innermost repository that contains it. `path` is relative to the workspace,
    /// as the host has it.
    pub fn versions(&mut self, path: &Path) -> Versions {
        let Some(top) = path.ancestors().skip(1).find(|folder| self.is_top(folder)) else { return Versions::default() };
        if !self.open.contains_key(top) {
            if self.open.len() >= MAX_OPEN {
                self.open.clear();
            }
            let checkout = self.open_checkout(top).ok_or_trace("open a repository's history").flatten();
            self.open.insert(top.to_owned(), checkout);
        }
        let (Some(Some(checkout)), Ok(inside)) = (self.open.get_mut(top), path.strip_prefix(top)) else {
            return Versions::default();
        };
        checkout.versions(inside).ok_or_trace("read a file's history").unwrap_or_else(|| {
            // The git processes may be gone, so the next path starts new ones.
            self.open.remove(top);
            Versions::default()
        })
    }

    fn is_top(&mut self, folder: &Path) -> bool {
        let has_git = || self.workspace.join(folder).join(".git").symlink_metadata().is_ok();
        *self.is_top.entry(folder.to_owned()).or_insert_with(has_git)
    }

    fn open_checkout(&self, top: &Path) -> io::Result<Option<Checkout>> {
        let Some((git, git_folder)) = self.git.as_ref().zip(repositories::git_folder_of(&self.workspace.join(top)))
        else {
            return Ok(None);
        };
        let (path, worktree) = repositories::split_worktree(&git_folder);
        let Some((share, inside)) = self.shares.iter().find_map(|share| Some((share, path.strip_prefix(share).ok()?)))
        else {
            return Ok(None);
        };
        let host = Folder::on_disk(share)?.join(inside);
        let config = git.config_of(&host)?;
        let scratch = git.scratch(git::object_format(&config))?;
        scratch.borrow_objects(path)?;
        let user_config: Config =
            git.user_config(&self.env).ok_or_trace("read the user's git config").unwrap_or_default();
        for name in ["autocrlf", "eol"] {
            let key = format!("core.{name}");
            let value = config.get(&key).or(user_config.get(&key));
            if let Some(value) = value.filter(|value| value.chars().all(|character| character.is_ascii_alphanumeric()))
            {
                scratch.add_config(&format!("[core]\n{name}={value}\n"))?;
            }
        }
        scratch
            .files
            .write("info/attributes".as_ref(), &host.read("info/attributes", MAX_LIST_SIZE)?.unwrap_or_default()[..])?;

        let head_of = |folder| io::Result::Ok(RefState::read(folder, Some(git))?.head_commit(worktree).cloned());
        let snapshot = self.forked.iter().find(|forked| forked.host_path == path).map(|forked| &forked.snapshot);
        let commits = [
            self.start_commit.clone().filter(|_| top.as_os_str().is_empty()),
            snapshot.map(head_of).transpose()?.flatten(),
            head_of(&host)?,
        ];
        let present = scratch.present(commits.iter().flatten())?;
        if let Some(snapshot) = snapshot.filter(|_| commits.iter().flatten().any(|id| !present.contains(id))) {
            // The host has pruned a commit that the snapshot may still have.
            scratch.add_objects(snapshot, Some(&host))?;
        }
        Checkout::new(scratch, Folder::on_disk(&self.workspace)?.join(top), commits).map(Some)
    }
}
