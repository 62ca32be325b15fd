//! The inputs that a file tool needs besides its arguments.

use std::path::PathBuf;

use tokio_util::sync::CancellationToken;

use super::error::ToolError;

/// The paths and the cancellation token of one call.
#[derive(Debug, Clone)]
pub struct ToolContext {
    /// The absolute guest path that the call's `path` argument resolved to.
    pub target: PathBuf,
    /// Where the workspace is mounted. Results use this path.
    pub workspace: PathBuf,
    /// A second mount of the workspace, at its host path. Its parent folders hold copies of the ignore files that are
    /// above the workspace on the host.
    pub workspace_alias: PathBuf,
    /// The folder whose `.config` holds the user's global ignore files. The variable `HOME` must name it too.
    pub home: PathBuf,
    /// Aborts the call when it is cancelled.
    pub cancel: CancellationToken,
}

impl ToolContext {
    /// Fails if the call has been cancelled.
    pub(super) fn check_cancelled(&self) -> Result<(), ToolError> {
        if self.cancel.is_cancelled() { Err(ToolError::Aborted) } else { Ok(()) }
    }
}
