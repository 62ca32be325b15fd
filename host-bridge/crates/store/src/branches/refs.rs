//! Reads the refs of an untrusted git folder, in either of git's two formats.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use vmtool_share_fs::git_refs::{self, PACKED, Refs};

use super::folder::{Folder, MAX_LIST_SIZE};
use super::git::Git;
use super::reftable;

pub const BRANCHES: &str = "refs/heads";
/// The most linked worktrees that are looked at.
const MAX_WORKTREES: usize = 1000;

/// The refs of a repository, and the `HEAD` of each of its worktrees.
#[derive(Default, Clone, PartialEq)]
pub struct RefState {
    pub refs: Refs,
    /// The value of each `HEAD`, by the folder that holds it: the empty path, or `worktrees/NAME`.
    pub heads: BTreeMap<PathBuf, String>,
}

/// Reads a loose ref or a `HEAD` file. Like git, it passes over one that is damaged.
fn read_loose(folder: &Folder<'_>, name: impl AsRef<Path>) -> io::Result<Option<String>> {
    let Some(file) = folder.open(name)? else { return Ok(None) };
    let mut start = Vec::new();
    file.take(git_refs::MAX_SIZE).read_to_end(&mut start)?;
    Ok(git_refs::parse_loose(&start))
}

/// Reads `packed-refs`.
fn read_packed(folder: &Folder<'_>) -> io::Result<Refs> {
    Ok(git_refs::parse_packed(&folder.read(PACKED, MAX_LIST_SIZE)?.unwrap_or_default()))
}

impl RefState {
    /// Reads the state of the git folder `folder`. Only reftables need `git`.
    pub fn read(folder: &Folder<'_>, git: Option<&Git>) -> io::Result<Self> {
        let mut state = Self::default();
        let worktrees = folder.entries("worktrees")?.into_iter().take(MAX_WORKTREES).chain([PathBuf::new()]);
        if reftable::is_used_in(folder)? {
            let git = git.ok_or_else(|| io::Error::other(super::NO_GIT))?;
            for worktree in worktrees {
                let Some(tables) = reftable::Tables::copy(git, &folder.join(&worktree))? else { continue };
                if worktree.as_os_str().is_empty() {
                    state.refs = tables.refs()?;
                }
                state.heads.extend(tables.head().map(|head| (worktree, head)));
            }
            return Ok(state);
        }
        // Git packs a ref before it removes the loose one, so this order misses none.
        let mut loose = Refs::new();
        for name in folder.walk("refs", |_| true)?.into_iter().filter(|name| git_refs::is_ref_name(name)) {
            loose.extend(read_loose(folder, &name)?.map(|value| (name, value)));
        }
        state.refs = read_packed(folder)?;
        state.refs.extend(loose);
        for worktree in worktrees {
            state.heads.extend(read_loose(folder, worktree.join("HEAD"))?.map(|head| (worktree, head)));
        }
        Ok(state)
    }

    /// Returns the commit that a worktree has checked out.
    pub fn head_commit(&self, worktree: &Path) -> Option<&String> {
        let head = self.heads.get(worktree)?;
        let value = git_refs::target_of(head).map_or(Some(head), |branch| self.refs.get(branch))?;
        Some(value).filter(|value| git_refs::is_object_id(value))
    }

    /// Returns the objects that the refs and the detached `HEAD`s point to.
    pub fn tips(&self) -> BTreeSet<String> {
        self.refs.values().chain(self.heads.values()).filter(|value| git_refs::is_object_id(value)).cloned().collect()
    }

    /// Returns the refs below `prefix` that point to objects, by the rest of their names.
    pub fn below<'s>(&'s self, prefix: &'s str) -> impl Iterator<Item = (&'s Path, &'s String)> {
        let direct = self.refs.iter().filter(|(_, value)| git_refs::is_object_id(value));
        direct.filter_map(move |(name, id)| Some((name.strip_prefix(prefix).ok()?, id)))
    }

    /// Returns the branches that a worktree of `folder` has checked out, or is rebasing or bisecting.
    pub fn checked_out(&self, folder: &Folder<'_>) -> io::Result<BTreeSet<PathBuf>> {
        let mut branches = BTreeSet::new();
        for (worktree, head) in &self.heads {
            branches.extend(git_refs::target_of(head).map(Path::to_owned));
            for name in ["rebase-merge/head-name", "rebase-merge/update-refs", "rebase-apply/head-name"] {
                branches.extend(folder.lines(worktree.join(name))?.into_iter().map(PathBuf::from));
            }
            let bisected = folder.lines(worktree.join("BISECT_START"))?;
            branches.extend(bisected.into_iter().map(|name| Path::new(BRANCHES).join(name)));
        }
        Ok(branches)
    }
}
