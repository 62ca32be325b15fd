//! Undoes held changes. They are not the user's files, so they never stand in the way of an undo.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::Conflict;
use super::disk::UndoDisk;
use super::shadow_tree::{ShadowTree, When};
use crate::journal::step::timestamp_to_millis;

/// Returns whether `path` is in the view of an overlay of held changes.
pub fn contains(disk: &UndoDisk<'_>, path: &Path) -> bool {
    disk.views.containing(path).is_some_and(|(overlay, _)| !overlay.spec().is_fork())
}

pub fn is_about_existence(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists | io::ErrorKind::DirectoryNotEmpty)
}

/// Drops the conflicts of held changes.
///
/// Where the view shows a host file that has changed after `since`, the undo leaves that in view. Putting back what was
/// there earlier would hold a change that reverts the user's.
pub fn drop_conflicts(
    disk: &UndoDisk<'_>,
    tree: &mut ShadowTree<'_>,
    conflicts: &mut BTreeMap<PathBuf, Conflict>,
    since: u64,
) {
    conflicts.retain(|path, _| !contains(disk, path));
    let is_users = |path: &Path| {
        let found = contains(disk, path).then(|| disk.find(path).ok()).flatten();
        found.is_some_and(|it| it.origin.is_some() && timestamp_to_millis(it.stat.stamp.ctime) >= since)
    };
    for entry in tree.list(When::Present).into_iter().filter(|entry| is_users(&entry.path)) {
        let file = &mut tree.files[entry.id];
        file.wanted = file.present.clone();
        file.restores_mtime = false;
        tree.set(&entry.location, Some(entry.id));
    }
}

/// Drops the held changes that an undo has made needless, and tells running VMs about all that it did to overlays.
pub fn finish(disk: &UndoDisk<'_>) -> io::Result<()> {
    for overlay in disk.views.iter() {
        if !overlay.spec().is_fork() && overlay.has_own_changes() {
            overlay.drop_needless_changes(|_| true)?;
        }
        overlay.publish()?;
    }
    Ok(())
}
