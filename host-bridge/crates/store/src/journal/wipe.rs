//! Detects a call that has wiped the workspace, as `rm -rf ~/*` does if the workspace is in the home folder.

use std::fs;
use std::path::Path;

use vmtool_base::text;
use vmtool_share_fs::AGENT_FILES;
use vmtool_share_fs::journal::{FileChange, FileChangeKind};

use super::JournalStore;

const GIT_OBJECTS: &str = ".git/objects";

/// Whether `rm -rf *` would remove this entry. The wildcard skips hidden names, and the guard protects the coding
/// agent's own files.
fn is_removed_by_wipe(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    !name.as_encoded_bytes().starts_with(b".") && !AGENT_FILES.iter().any(|kept| name == *kept)
}

/// Whether `workspace` holds nothing but what a wipe leaves behind.
fn looks_empty(workspace: &Path) -> bool {
    fs::read_dir(workspace).is_ok_and(|entries| !entries.flatten().any(|entry| is_removed_by_wipe(&entry.path())))
}

/// Whether the workspace looks as if it could have been wiped. This quick test saves reading the journal after most
/// calls.
pub fn is_possible(workspace: &Path) -> bool {
    looks_empty(workspace) || (workspace.join(".git").is_dir() && !workspace.join(GIT_OBJECTS).exists())
}

/// Returns a warning for the user if the `changes` of one call have emptied the workspace or deleted its git
/// repository.
pub fn warning(store: &JournalStore, changes: &[FileChange]) -> Option<String> {
    let is_deleted =
        |change: &&FileChange| change.kind == FileChangeKind::Deleted && change.path.starts_with(&store.workspace);
    let deleted: Vec<_> = changes.iter().filter(is_deleted).collect();
    let was_at_top =
        |change: &&FileChange| change.path.parent() == Some(&store.workspace) && is_removed_by_wipe(&change.path);
    let what = if deleted.len() > 1 && deleted.iter().any(was_at_top) && looks_empty(&store.workspace) {
        "EMPTIED THE WORKSPACE"
    } else if deleted.iter().any(|change| change.path == store.workspace.join(GIT_OBJECTS)) {
        "DELETED THE GIT REPOSITORY"
    } else {
        return None;
    };
    let count = text::count(deleted.iter().filter(|change| !change.is_folder()).count(), "file");
    Some(format!("WARNING: THIS CALL {what} ({count}). To bring it back, run 'vmtool undo', or /vmtool undo in Pi."))
}
