//! The folder walk that grep and find share, and its way through the workspace's alias.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use ignore::{DirEntry, WalkBuilder, WalkState};

use super::{Context, Failure};

/// The name of `path` from which the host's outer ignore files can be seen.
pub fn through_alias(context: &Context, path: &Path) -> PathBuf {
    rebase(path, &context.workspace, &context.workspace_alias).unwrap_or_else(|| path.to_owned())
}

/// What `path` becomes when the folder `from` is called `to`, if it lies in that folder.
pub fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    let rest = path.strip_prefix(from).ok()?;
    Some(to.components().chain(rest.components()).collect())
}

/// A walk that includes hidden files and obeys git's ignore files, `.ignore` and files named `own_ignore_file`.
pub fn builder(root: &Path, own_ignore_file: &str) -> WalkBuilder {
    let mut builder = WalkBuilder::new(root);
    builder.hidden(false).add_custom_ignore_filename(own_ignore_file);
    builder
}

/// Hands `visit` each entry until it says to quit.
pub fn run(
    context: &Context,
    builder: &mut WalkBuilder,
    visit: impl FnMut(Result<DirEntry, ignore::Error>) -> WalkState + Send,
) -> Result<(), Failure> {
    let visit = Mutex::new(visit);
    // The parallel walker spots ignore files in the listing that it has anyway. The serial one probes five names in
    // every folder, and each probe is a round trip to the host. Its one thread inherits the caller's uid.
    builder.threads(1).build_parallel().run(|| {
        Box::new(|entry| {
            if context.cancel.is_cancelled() {
                return WalkState::Quit;
            }
            visit.lock().unwrap_or_else(PoisonError::into_inner)(entry)
        })
    });
    context.check_cancelled()
}
