//! The folder walk that `grep` and `find` share.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ignore::{DirEntry, WalkBuilder, WalkState};

use super::context::ToolContext;
use super::error::ToolError;
use crate::mutex::lock;

/// Rewrites a path in the workspace to the same path below the workspace's alias. Other paths are returned unchanged.
///
/// A walk from there also finds the ignore files that are above the workspace on the host.
pub fn to_workspace_alias(context: &ToolContext, path: &Path) -> PathBuf {
    match path.strip_prefix(&context.workspace) {
        // Unlike `join`, this adds no trailing slash if `rest` is empty.
        Ok(rest) => context.workspace_alias.components().chain(rest.components()).collect(),
        Err(_) => path.to_owned(),
    }
}

/// Sets up a walk that includes hidden files, and obeys git's ignore files, `.ignore` and files named
/// `own_ignore_file`.
pub fn builder(root: &Path, own_ignore_file: &str) -> WalkBuilder {
    let mut builder = WalkBuilder::new(root);
    builder.hidden(false).add_custom_ignore_filename(own_ignore_file);
    builder
}

/// Calls `visit` for each entry, until it returns `Quit` or the call is cancelled.
pub fn run(
    context: &ToolContext,
    builder: &mut WalkBuilder,
    visit: impl FnMut(Result<DirEntry, ignore::Error>) -> WalkState + Send,
) -> Result<(), ToolError> {
    let visit = Mutex::new(visit);
    // The parallel walker finds ignore files in the folder listing that it reads anyway. The serial one looks up five
    // names in every folder, and each lookup is a round trip to the host. The single worker inherits the caller's uid.
    builder.threads(1).build_parallel().run(|| {
        Box::new(|entry| {
            if context.cancel.is_cancelled() {
                return WalkState::Quit;
            }
            lock(&visit)(entry)
        })
    });
    context.check_cancelled()
}
