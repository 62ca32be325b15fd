//! Tells what a call did to git's refs, from its records alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::record::Record;
use super::{FileChange, Journal, JournalError};
use crate::git_refs::{self, PACKED};

/// The net change of one ref. A missing value means that there is no such ref.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RefChange {
    /// The git folder's path on the host.
    pub git_dir: PathBuf,
    /// The ref's full name, such as `refs/heads/main`.
    pub name: PathBuf,
    /// Its value before the call.
    pub before: Option<String>,
    /// Its value after the call.
    pub after: Option<String>,
}

/// Returns the git folder in which the file at `path` holds the ref `name`.
fn git_dir_of<'p>(path: &'p Path, name: &Path) -> Option<&'p Path> {
    git_refs::splits(path).find(|(_, file)| *file == name || *file == PACKED).map(|(git_dir, _)| git_dir)
}

impl Journal {
    /// Returns the refs that `call` has changed, in order. `changes` are that call's changes of files.
    ///
    /// The journal does not know the values of refs in reftables, or in files that were written without git's lock.
    pub fn ref_changes_of(&self, call: &str, changes: &[FileChange]) -> Result<Vec<RefChange>, JournalError> {
        if changes.iter().all(|change| git_refs::splits(&change.path).next().is_none()) {
            return Ok(Vec::new());
        }
        let mut values = BTreeMap::new();
        for step in self.steps_of(call) {
            for record in self.read(step)?.changes {
                let (path, updates, is_git_dir) = match record {
                    Record::Removed { path, refs: Some(updates), .. }
                    | Record::Renamed { to: path, refs: Some(updates), .. } => (path.0, updates, false),
                    Record::Restored { git_dir, updates } => (git_dir.0, updates, true),
                    _ => continue,
                };
                for update in updates.into_iter().filter(|update| git_refs::is_ref_name(&update.name.0)) {
                    let git_dir = if is_git_dir { Some(&*path) } else { git_dir_of(&path, &update.name.0) };
                    if let Some(git_dir) = git_dir {
                        values.entry((git_dir.to_owned(), update.name.0)).or_insert((update.before, None)).1 =
                            update.after;
                    }
                }
            }
        }
        let changed = values.into_iter().filter(|(_, (before, after))| before != after);
        Ok(changed.map(|((git_dir, name), (before, after))| RefChange { git_dir, name, before, after }).collect())
    }
}
