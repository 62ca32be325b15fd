//! The user's leave for the guest to change a guarded file.

use std::path::{Path, PathBuf};

use vmtool_protocol::setup::WORKSPACE;
use vmtool_store::audit::record::Event;
use vmtool_vmm::control;

use super::{Session, SessionError};

impl Session {
    /// Opens guarded paths, each until the end of the first call that changes it.
    pub async fn approve(&self, paths: Vec<String>) -> Result<(), SessionError> {
        let paths: Vec<_> = paths.into_iter().map(|path| self.on_host(path)).collect::<Result<_, _>>()?;
        let vm = self.ready().await?;
        for path in paths {
            vm.ask_vmm(control::Approve(path.clone())).await?;
            self.refusals().approvable.retain(|refused| !Path::new(refused).starts_with(&path));
            self.audit.write(Event::Approval { path: path.to_string_lossy().into_owned() });
        }
        Ok(())
    }

    /// The user may well paste the guest's spelling.
    fn on_host(&self, given: String) -> Result<PathBuf, SessionError> {
        let (path, workspace) = (Path::new(&given), &self.settings.workspace);
        if given.is_empty() || path.iter().any(|part| part == "..") {
            return Err(SessionError::BadApproval(given));
        }
        let relative = path.strip_prefix(workspace).or_else(|_| path.strip_prefix(WORKSPACE));
        Ok(workspace.join(relative.unwrap_or(path)).components().collect())
    }
}
