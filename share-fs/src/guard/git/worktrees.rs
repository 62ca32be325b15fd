//! Protects the records that a repository keeps of worktrees which the guest cannot see.
//!
//! The guest's git takes such a worktree for deleted, so `git worktree prune` and `git gc` would remove its index and `HEAD`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::guard::disk::Disk;
use crate::guard::edit::{Arrival, Edit};
use crate::guard::rules::{Breach, Rule};

/// In a worktree's records, the file that names its `.git` file.
const POINTER: &str = "gitdir";

pub(super) fn breach(disk: &Disk, edit: Edit<'_>, arrivals: &[Arrival]) -> Option<Breach> {
    // Git replaces `HEAD` and adds to the reflog of every worktree, as when it renames a branch.
    let is_reflog = |path: &Path| path.parent().is_some_and(|folder| folder.ends_with("logs"));
    let harmed = match edit {
        Edit::Remove(path) => Some(path),
        Edit::Modify { path, .. } => Some(path).filter(|path| !is_reflog(path)),
        Edit::Rename { to, .. } => Some(to).filter(|to| !to.ends_with("HEAD") && !is_reflog(to)),
        Edit::Create { .. } | Edit::Link { .. } => None,
    };
    let moved = arrivals.iter().filter_map(|arrival| arrival.from.as_deref());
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
        is_unseen.then(|| Breach { detail: Some(worktree), ..Rule::GitWorktree.at(folder) })
    })
}

/// Resolves `..`, which a relative pointer has. Git writes these pointers between paths without symlinks.
fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut resolved, part| {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(part),
        }
        resolved
    })
}
