//! The workspace as the destination of a merge. All of it is read and written through the file server's code, so the
//! guard, the hidden paths and the journal apply as they do to a VM.

use std::fs::File;
use std::io;
use std::path::Path;

use vmtool_settings::Settings;
use vmtool_share_fs::overlay::OverlaySpec;
use vmtool_share_fs::{LocalShare, Rules, Share};

use super::error::MergeError;
use crate::host_call::HostCall;
use crate::{create_held_overlay, held_overlay};

/// A workspace, with what a VM would get of it.
pub struct Destination<'s> {
    pub settings: &'s Settings,
    pub rules: Rules,
    /// Returns a writable share of the workspace or of its repository, without the paths that are hidden from a VM.
    pub share_of: Box<dyn Fn(&Path) -> Share + Send + Sync>,
    pub new_session_id: fn() -> String,
}

impl<'s> Destination<'s> {
    /// Waits until no merge or transfer writes to the workspace, and keeps them out until the result is dropped.
    pub(crate) fn lock(&self) -> Result<File, MergeError> {
        let folder = File::open(self.settings.workspace()).map_err(MergeError::Workspace)?;
        folder.lock().map(|()| folder).map_err(MergeError::Workspace)
    }

    /// Opens `folder` as it is on the host. A change to a guarded file is refused.
    pub(crate) fn open(&self, folder: &Path) -> Result<LocalShare, MergeError> {
        self.open_with(folder, None)
    }

    /// Opens the workspace as a VM sees it, so that a change to a guarded file is held if the config allows that.
    pub(crate) fn open_holding(&self) -> Result<LocalShare, MergeError> {
        let (user, workspace) = (self.settings.user(), self.settings.workspace());
        let is_used = self.rules.hold || held_overlay(user, workspace).folder.exists();
        let overlay = is_used.then(|| create_held_overlay(user, workspace)).transpose();
        self.open_with(workspace, overlay.map_err(MergeError::Workspace)?)
    }

    fn open_with(&self, folder: &Path, overlay: Option<OverlaySpec>) -> Result<LocalShare, MergeError> {
        let share = Share { overlay, ..(self.share_of)(folder) };
        LocalShare::open(share, Some(self.rules.clone()))
            .map_err(|error| MergeError::Workspace(io::Error::other(error)))
    }

    pub(crate) fn new_call(&self, tool: &'static str, subject: &str) -> HostCall<'s> {
        HostCall {
            settings: self.settings,
            is_in_fork: false,
            session_id: (self.new_session_id)(),
            tool,
            label: format!("{tool} {subject}"),
        }
    }
}
