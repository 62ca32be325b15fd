//! Notices a call that has wiped the workspace, as `rm -rf ~/*` does if the workspace lies in the home folder.

use std::fs;
use std::path::Path;

use vmtool_base::text;
use vmtool_share_fs::AGENT_FILES;
use vmtool_share_fs::journal::{Fate, FileChange};

use super::Store;

const OBJECTS: &str = ".git/objects";

/// A wildcard passes over hidden names, and the guard keeps the agent's own files.
fn is_ordinary(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    !name.as_encoded_bytes().starts_with(b".") && !AGENT_FILES.iter().any(|kept| name == *kept)
}

fn is_empty(workspace: &Path) -> bool {
    fs::read_dir(workspace).is_ok_and(|entries| !entries.flatten().any(|entry| is_ordinary(&entry.path())))
}

/// A quick test, which spares reading the journal after most calls.
pub fn is_possible(workspace: &Path) -> bool {
    is_empty(workspace) || (workspace.join(".git").is_dir() && !workspace.join(OBJECTS).exists())
}

/// What to tell the user, if these `changes` of one call are a wipe.
pub fn warning(store: &Store, changes: &[FileChange]) -> Option<String> {
    let is_deleted = |change: &&FileChange| change.fate == Fate::Deleted && change.path.starts_with(&store.workspace);
    let deleted: Vec<_> = changes.iter().filter(is_deleted).collect();
    let was_at_top = |change: &&FileChange| change.path.parent() == Some(&store.workspace) && is_ordinary(&change.path);
    let what = if deleted.len() > 1 && deleted.iter().any(was_at_top) && is_empty(&store.workspace) {
        "EMPTIED THE WORKSPACE"
    } else if deleted.iter().any(|change| change.path == store.workspace.join(OBJECTS)) {
        "DELETED THE GIT REPOSITORY"
    } else {
        return None;
    };
    let count = text::count(deleted.iter().filter(|change| !change.is_folder()).count(), "file");
    Some(format!("WARNING: THIS CALL {what} ({count}). To bring it back, run 'vmtool undo', or /vmtool undo in Pi."))
}
