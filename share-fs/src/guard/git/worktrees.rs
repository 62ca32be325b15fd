//! Protects the records that a repository keeps of worktrees which the guest cannot see.
//!
//! To the guest's git such a worktree seems deleted, so `git worktree prune` and `git gc` would remove
//! its index and `HEAD`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::guard::disk::GuardDisk;
use crate::guard::edit::{Edit, NewName};
use crate::guard::rules::{Rule, Violation};

/// The file in a worktree's records that holds the path of its `.git` file.
const POINTER: &str = "gitdir";

/// Returns a violation if `edit` would damage the records of a worktree that exists outside the writable shares.
pub(super) fn violation(disk: &GuardDisk, edit: Edit<'_>, new_names: &[NewName]) -> Option<Violation> {
    // Git replaces the `HEAD` and adds to the reflog of every worktree when it renames a branch, so those stay allowed.
    let is_reflog = |path: &Path| path.parent().is_some_and(|folder| folder.ends_with("logs"));
    let harmed = match edit {
        Edit::Remove(path) => Some(path),
        Edit::Modify { path, .. } => Some(path).filter(|path| !is_reflog(path)),
        Edit::Rename { to, .. } => Some(to).filter(|to| !to.ends_with("HEAD") && !is_reflog(to)),
        Edit::Create { .. } | Edit::Link { .. } => None,
    };
    let moved = new_names.iter().filter_map(|new_name| new_name.from.as_deref());
    let records = harmed
        .into_iter()
        .chain(moved)
        .filter(|path| path.extension() != Some("lock".as_ref()))
        .flat_map(Path::ancestors);
    records.filter(|folder| folder.parent().is_some_and(|parent| parent.ends_with("worktrees"))).find_map(|folder| {
        let pointer = disk.read(&folder.join(POINTER)).ok()?;
        let git_file = normalize(&folder.join(OsStr::from_bytes(pointer.trim_ascii_end())));
        let is_unseen =
            git_file.ends_with(".git") && !disk.is_writable(&git_file) && disk.stat(&git_file).ok()?.is_some();
        let worktree = git_file.parent()?.to_string_lossy().into_owned();
        is_unseen.then(|| Violation { detail: Some(worktree), ..Rule::GitWorktree.at(folder) })
    })
}

/// Resolves the `..` in a relative pointer.
/// That needs no lookups, since git writes these pointers between paths without symlinks.
fn normalize(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
    }
    resolved
}
