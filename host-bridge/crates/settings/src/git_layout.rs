//! Finds the git directories that lie outside the workspace.
//!
//! The guest can write the workspace's own `.git`, so a pointer there is trusted only if the outside repository points
//! back.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmtool_base::untrusted;

/// How the workspace relates to a repository.
#[derive(Debug, PartialEq, Eq)]
pub enum GitLayout {
    /// It is a whole repository, or is not in one.
    SelfContained,
    /// It is a linked worktree or a submodule, whose repository points back at it. `is_relative` says whether its
    /// `.git` uses a relative path.
    Linked { git_folder: PathBuf, is_relative: bool },
    /// It points at a repository that does not point back.
    Unconfirmed { target: PathBuf, is_relative: bool },
    /// It is a folder within the checkout at `top`.
    Subfolder { top: PathBuf, git_folder: PathBuf, index: PathBuf },
}

impl GitLayout {
    /// Whether git finds the repository only from the workspace's host path, because the way there is relative.
    pub fn needs_host_path(&self) -> bool {
        match self {
            Self::SelfContained => false,
            Self::Linked { is_relative, .. } | Self::Unconfirmed { is_relative, .. } => *is_relative,
            Self::Subfolder { .. } => true,
        }
    }
}

/// Works out the layout of `workspace`. Both paths must be canonical.
pub fn detect(workspace: &Path, home: &Path) -> GitLayout {
    if workspace.join(".git").symlink_metadata().is_err() {
        return enclosing_checkout(workspace, home).unwrap_or(GitLayout::SelfContained);
    }
    match pointer_in(workspace) {
        Some((target, is_relative)) if !target.starts_with(workspace) => {
            if points_back(&target, workspace) {
                GitLayout::Linked { git_folder: common_folder(&target).to_owned(), is_relative }
            } else {
                GitLayout::Unconfirmed { target, is_relative }
            }
        }
        _ => GitLayout::SelfContained,
    }
}

/// Returns the git directory that holds the `HEAD` of the checkout that `workspace` is, or is a subfolder of.
pub fn head_folder(workspace: &Path, home: &Path) -> Option<PathBuf> {
    match detect(workspace, home) {
        GitLayout::Unconfirmed { .. } => None,
        GitLayout::Subfolder { index, .. } => index.parent().map(Path::to_owned),
        _ => Some(pointer_in(workspace).map_or_else(|| workspace.join(".git"), |(target, _)| target)),
    }
}

/// Finds the checkout that `workspace` is a subfolder of.
fn enclosing_checkout(workspace: &Path, home: &Path) -> Option<GitLayout> {
    // A repository at or above the home folder holds dotfiles, and is not the project's.
    let top = workspace
        .ancestors()
        .take_while(|folder| !home.starts_with(folder))
        .find(|folder| folder.join(".git").exists())?;
    let checkouts_git_folder = pointer_in(top).map_or_else(|| top.join(".git"), |(target, _)| target);
    let git_folder = common_folder(&checkouts_git_folder).to_owned();
    // Git itself distrusts a repository that someone else owns.
    let is_ours = top.join(".git").metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
    if !is_ours || !is_git_folder(&git_folder) || workspace.starts_with(&git_folder) {
        return None;
    }
    Some(GitLayout::Subfolder { top: top.to_owned(), git_folder, index: checkouts_git_folder.join("index") })
}

/// Returns where a checkout's `.git` file or symlink leads, and whether it uses a relative path.
fn pointer_in(checkout: &Path) -> Option<(PathBuf, bool)> {
    let pointer = checkout.join(".git");
    let written = match fs::read_link(&pointer) {
        Ok(target) => target,
        Err(_) => path_in(read_small(&pointer)?.strip_prefix(b"gitdir:")?),
    };
    Some((checkout.join(&written).canonicalize().ok()?, written.is_relative()))
}

/// Whether `git_folder` names `workspace` as its checkout, in a worktree's `gitdir` file or a submodule's
/// `core.worktree`.
fn points_back(git_folder: &Path, workspace: &Path) -> bool {
    let is_workspace = |path: &Path| git_folder.join(path).canonicalize().is_ok_and(|real| real == workspace);
    let as_worktree = || path_in(&read_small(&git_folder.join("gitdir"))?).parent().map(is_workspace);
    let as_submodule = || {
        let config = String::from_utf8(read_small(&git_folder.join("config"))?).ok()?;
        let (_, value) =
            config.lines().filter_map(|line| line.split_once('=')).find(|(key, _)| key.trim() == "worktree")?;
        Some(is_workspace(Path::new(value.trim().trim_matches('"'))))
    };
    is_git_folder(common_folder(git_folder)) && as_worktree().or_else(as_submodule) == Some(true)
}

/// Returns the repository's main git directory, which differs from `git_folder` for a linked worktree. It is derived
/// from the path alone, because an earlier guest could have rewritten the `commondir` file.
pub fn common_folder(git_folder: &Path) -> &Path {
    git_folder.parent().filter(|parent| parent.ends_with("worktrees")).and_then(Path::parent).unwrap_or(git_folder)
}

fn is_git_folder(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir()
}

fn path_in(line: &[u8]) -> PathBuf {
    OsStr::from_bytes(line.trim_ascii()).into()
}

fn read_small(path: &Path) -> Option<Vec<u8>> {
    untrusted::read_start(path, 1 << 20)
}
