//! Finds the git directories that lie outside the workspace. The workspace's own `.git` is the guest's to write, so
//! what it says counts only where the repository outside says the same.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// How the workspace relates to a repository.
#[derive(Debug, PartialEq, Eq)]
pub enum Layout {
    /// It is a whole repository, or in none.
    SelfContained,
    /// A linked worktree or a submodule, whose repository points back at it.
    Linked { git_folder: PathBuf, is_relative: bool },
    /// It points at a repository that does not point back.
    Unconfirmed { target: PathBuf, is_relative: bool },
    /// A folder within the checkout at `top`.
    Subfolder { top: PathBuf, git_folder: PathBuf, index: PathBuf },
}

pub fn detect(workspace: &Path, home: &Path) -> Layout {
    if workspace.join(".git").symlink_metadata().is_ok() {
        return match pointer_in(workspace) {
            Some((target, is_relative)) if !target.starts_with(workspace) => {
                if points_back(&target, workspace) {
                    return Layout::Linked { git_folder: common_folder(&target).to_owned(), is_relative };
                }
                Layout::Unconfirmed { target, is_relative }
            }
            _ => Layout::SelfContained,
        };
    }
    let enclosing = || {
        // A repository of dotfiles is not the project's, and git itself distrusts one that someone else owns.
        let top = workspace
            .ancestors()
            .take_while(|folder| !home.starts_with(folder))
            .find(|folder| folder.join(".git").exists())?;
        let own = pointer_in(top).map_or_else(|| top.join(".git"), |(target, _)| target);
        let git_folder = common_folder(&own).to_owned();
        let is_ours = top.join(".git").metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
        (is_ours && is_git_folder(&git_folder) && !workspace.starts_with(&git_folder)).then(|| Layout::Subfolder {
            top: top.to_owned(),
            git_folder,
            index: own.join("index"),
        })
    };
    enclosing().unwrap_or(Layout::SelfContained)
}

/// Where a checkout's `.git` file or symlink leads, and whether it says so by a relative path.
fn pointer_in(checkout: &Path) -> Option<(PathBuf, bool)> {
    let pointer = checkout.join(".git");
    let written =
        fs::read_link(&pointer).ok().or_else(|| Some(path_in(read_small(&pointer)?.strip_prefix(b"gitdir:")?)))?;
    Some((checkout.join(&written).canonicalize().ok()?, written.is_relative()))
}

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

/// Told from the place alone: an earlier guest could have rewritten the `commondir` file.
fn common_folder(git_folder: &Path) -> &Path {
    git_folder.parent().filter(|parent| parent.ends_with("worktrees")).and_then(Path::parent).unwrap_or(git_folder)
}

fn is_git_folder(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir()
}

fn path_in(line: &[u8]) -> PathBuf {
    OsStr::from_bytes(line.trim_ascii()).into()
}

/// A regular file of modest size, never through a symlink and never blocking on a FIFO.
fn read_small(path: &Path) -> Option<Vec<u8>> {
    let file = fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let mut content = Vec::new();
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    file.take(1 << 20).read_to_end(&mut content).ok()?;
    Some(content)
}
