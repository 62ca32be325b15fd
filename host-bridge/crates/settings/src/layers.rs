//! Merges the sources of settings. From the weakest to the strongest, they are the user's config, the project's file,
//! the config's `[projects]` entry, what the local end of `--remote` has forwarded, and the flags.

use std::path::{Path, PathBuf};

use vmtool_base::user::User;

use crate::config::{Config, ProjectFile, UndoConfig};
use crate::error::SettingsError;
use crate::forwarded::ForwardedSettings;
use crate::options::Options;
use crate::workspace::find_workspace;

/// All sources merged into one config, which has not yet been checked against the host.
pub struct Layered {
    pub config: Config,
    /// The `--env` flags.
    pub explicit_env: Vec<(String, Option<String>)>,
    /// What the user should be told about their config.
    pub notices: Vec<String>,
}

/// The config files, before any flag has been laid over them.
pub struct ConfigFiles {
    config: Config,
    notices: Vec<String>,
}

impl ConfigFiles {
    /// Reads the user's config.
    pub fn of_user(user: &User) -> Result<Self, SettingsError> {
        Ok(Self { config: Config::load(&user.config_file(), &user.home)?, notices: Vec::new() })
    }

    /// Returns the canonical workspace: the one in the flags, or else in the config, or else the current folder.
    pub fn find_workspace(&self, options: &Options) -> Result<PathBuf, SettingsError> {
        find_workspace(options.workspace().or(self.config.workspace.as_deref()))
    }

    /// Adds the settings that belong to one workspace.
    pub fn with_project(mut self, workspace: &Path, user: &User) -> Result<Self, SettingsError> {
        if let Some(project) = ProjectFile::load(workspace, &user.home)? {
            let is_approved = project.is_approved(&user.state());
            tracing::debug!(path = ?project.path, is_approved, "read the project's file");
            let keys = project.loosening_keys();
            if !is_approved && !keys.is_empty() {
                self.notices.push(format!(
                    "{} is not approved as it is now, so these keys are ignored: {}; review it with 'vmtool approve'",
                    project.path.display(),
                    keys.join(", ")
                ));
            }
            let project_config = if is_approved { project.full_config() } else { project.tightening_config() };
            self.config = project_config.laid_over(self.config);
        }
        self.config = self.config.with_project_overrides(workspace);
        Ok(self)
    }

    /// Adds the rules of the local end of `--remote`. Its notices replace ours, which would be about our copy of a
    /// project's file that the user approves on their own machine.
    pub fn with_forwarded(self, forwarded: &ForwardedSettings) -> Self {
        Self { config: forwarded.to_config().laid_over(self.config), notices: forwarded.notices.clone() }
    }

    /// Adds the flags, which are the last layer.
    pub fn with_options(self, options: &Options) -> Result<Layered, SettingsError> {
        let config = options.lay_over(self.config).map_err(SettingsError::BadSecret)?;
        Ok(Layered { config, explicit_env: options.env().to_vec(), notices: self.notices })
    }
}

/// Returns the `[undo]` settings of a canonical workspace, for a command that starts no VM.
pub fn undo_config(workspace: &Path, user: &User) -> Result<UndoConfig, SettingsError> {
    Ok(ConfigFiles::of_user(user)?.with_project(workspace, user)?.config.undo)
}
