//! Detects a call that has wiped the workspace, as `rm -rf ~/*` does if the workspace is in the home folder.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use vmtool_base::text;
use vmtool_share_fs::AGENT_FILES;
use vmtool_share_fs::journal::{FileChange, FileChangeKind};
use vmtool_share_fs::overlay::Overlay;

use super::JournalStore;

const GIT_OBJECTS: &str = ".git/objects";

/// Whether `rm -rf *` would remove this entry. The wildcard skips hidden names, and the guard protects the coding
/// agent's own files.
fn is_removed_by_wipe(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    !name.as_encoded_bytes().starts_with(b".") && !AGENT_FILES.iter().any(|kept| name == *kept)
}

/// The workspace as the guest sees it.
enum View<'s> {
    Folder(&'s Path),
    Fork(Box<Overlay>),
}

impl<'s> View<'s> {
    fn of(store: &'s JournalStore) -> Option<Self> {
        match store.fork_overlay() {
            Some(spec) => Some(Self::Fork(Overlay::open(&store.workspace, spec).ok()?.into())),
            None => Some(Self::Folder(&store.workspace)),
        }
    }

    fn names_in(&self, folder: &str) -> Option<Vec<OsString>> {
        match self {
            Self::Folder(top) => {
                Some(fs::read_dir(top.join(folder)).ok()?.flatten().map(|one| one.file_name()).collect())
            }
            Self::Fork(overlay) => overlay.names_in(Path::new(folder)).ok(),
        }
    }

    /// Whether it holds nothing but what a wipe leaves behind.
    fn looks_empty(&self) -> bool {
        self.names_in("").is_some_and(|names| !names.iter().any(|name| is_removed_by_wipe(name.as_ref())))
    }

    fn has_lost_git_objects(&self) -> bool {
        self.names_in(".git").is_some_and(|names| !names.iter().any(|name| name == "objects"))
    }
}

/// Whether the workspace looks as if it could have been wiped. This quick test saves reading the journal after most
/// calls.
pub fn is_possible(store: &JournalStore) -> bool {
    View::of(store).is_some_and(|view| view.looks_empty() || view.has_lost_git_objects())
}

/// Returns a warning for the user if the `changes` of one call have emptied the workspace or deleted its git
/// repository.
pub fn warning(store: &JournalStore, changes: &[FileChange]) -> Option<String> {
    let is_deleted =
        |change: &&FileChange| change.kind == FileChangeKind::Deleted && change.path.starts_with(&store.workspace);
    let deleted: Vec<_> = changes.iter().filter(is_deleted).collect();
    let was_at_top =
        |change: &&FileChange| change.path.parent() == Some(&store.workspace) && is_removed_by_wipe(&change.path);
    let looks_empty = || View::of(store).is_some_and(|view| view.looks_empty());
    let what = if deleted.len() > 1 && deleted.iter().any(was_at_top) && looks_empty() {
        "EMPTIED THE WORKSPACE"
    } else if deleted.iter().any(|change| change.path == store.workspace.join(GIT_OBJECTS)) {
        "DELETED THE GIT REPOSITORY"
    } else {
        return None;
    };
    let count = text::count(deleted.iter().filter(|change| !change.is_folder()).count(), "file");
    let (place, flag) = match &store.fork {
        Some(name) => (format!(" in the fork {name}"), format!(" --fork {name}")),
        None => Default::default(),
    };
    Some(format!(
        "WARNING: THIS CALL {what}{place} ({count}). To bring it back, run 'vmtool undo{flag}', or /vmtool undo in Pi."
    ))
}
