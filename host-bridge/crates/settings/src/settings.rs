//! Resolves the flags and config files into the settings that a VM is started with.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use vmtool_base::user::{User, canonical_so_far};

use crate::base::BaseSettings;
use crate::config::{self, Mount, Workdir};
use crate::error::SettingsError;
use crate::forwarded::ForwardedSettings;
use crate::layers::{ConfigFiles, Layered};
use crate::options::{ForkName, Options};
use crate::paths::PathMap;
use crate::workdir::{self, Caller, Workdirs};
use crate::{mounts, pod, workspace};

/// What settings are resolved for. A few commands treat some settings differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A session that runs calls.
    Session,
    /// A program in the user's terminal, where nobody can be asked about a host. The hosts that a `--secret` flag names
    /// are allowed, unless a rule or a mapping already covers them.
    Terminal,
    /// A VM that only runs the probes. It gets no secret or key, and none of the ports or the disk that a live session may hold.
    Probe,
    /// An upload or a download, which writes the workspace even if a VM may not, and uses no mount.
    Transfer,
}

/// The checked settings of one workspace. They dereference to the [`BaseSettings`] that they extend.
pub struct Settings {
    base: BaseSettings,
    workspace: PathBuf,
    fork: Option<ForkName>,
    workdirs: Workdirs,
    paths: PathMap,
    mounts: Vec<Mount>,
    forwarded: Option<ForwardedSettings>,
}

impl Deref for Settings {
    type Target = BaseSettings;

    fn deref(&self) -> &BaseSettings {
        &self.base
    }
}

impl Settings {
    /// Reads the config files, and resolves the settings for this machine, whatever `--remote` says.
    pub fn resolve(options: &Options, user: User, purpose: Purpose) -> Result<Self, SettingsError> {
        Self::resolve_with(options, None, user, purpose)
    }

    pub(crate) fn resolve_with(
        options: &Options,
        forwarded: Option<ForwardedSettings>,
        user: User,
        purpose: Purpose,
    ) -> Result<Self, SettingsError> {
        let mut files = ConfigFiles::of_user(&user)?;
        let workspace = files.find_workspace(options)?;
        files = files.with_project(&workspace, &user)?;
        if let Some(forwarded) = &forwarded {
            files = files.with_forwarded(forwarded);
        }
        Self::new(options, files.with_options(options)?, workspace, forwarded, user, purpose)
    }

    pub(crate) fn new(
        options: &Options,
        mut layered: Layered,
        workspace: PathBuf,
        forwarded: Option<ForwardedSettings>,
        mut user: User,
        purpose: Purpose,
    ) -> Result<Self, SettingsError> {
        let config = &mut layered.config;
        pod::adapt_environment(&mut user, config);
        if canonical_so_far(&user.home).starts_with(&workspace) && config.force_workspace != Some(true) {
            return Err(SettingsError::WorkspaceHoldsHome(workspace));
        }
        let mut fork = options.fork().cloned();
        match purpose {
            Purpose::Session => {}
            Purpose::Terminal => {
                for flag in options.secrets() {
                    let (_, hosts) = config::parse_secret_flag(flag).map_err(SettingsError::BadSecret)?;
                    config.network.allow_unless_covered(hosts);
                }
            }
            Purpose::Probe => {
                config.network.publish.clear();
                config.network.secrets.clear();
                config.keep = None;
                config.ssh = Default::default();
                // A check must neither create the fork nor write to the workspace in its place.
                if fork.take().is_some() {
                    config.read_only = Some(true);
                    config.guest_dirs.clear();
                }
            }
            Purpose::Transfer => config.read_only = None,
        }

        let spellings = workspace::spellings(&workspace, config.workspace.as_deref(), &user);
        let client_env = forwarded.as_ref().map_or(&user.env, |forwarded| &forwarded.inherited_env);
        let is_auto_requested = client_env.get(workdir::DEFAULT_VARIABLE).is_some_and(|value| value == "auto");
        let default =
            if is_auto_requested || purpose == Purpose::Terminal { Workdir::Auto } else { Workdir::Workspace };
        let workdirs = Workdirs::choose(config, default, &workspace, &user);
        let mut paths = PathMap::new(spellings, user.home.clone(), workdirs.of(Caller::Session));
        if let Some(forwarded) = &forwarded {
            paths.add_spelling(&forwarded.workspace);
        }

        let given_mounts = config.mounts.clone();
        let mut mounts = resolve_mounts(&given_mounts)?;
        let base = BaseSettings::new(user, layered, Some(&workspace), &mounts)?;
        if purpose == Purpose::Transfer {
            mounts.clear();
        }
        if fork.is_some() {
            mounts::check_for_fork(&mounts, &workspace, base.user())?;
        }
        let writes_workspace = !base.read_only() && fork.is_none();
        mounts::check_all(&given_mounts, &mounts, &workspace, writes_workspace, &base)?;
        mounts.sort_by(|a, b| a.guest.cmp(&b.guest));

        let settings = Self { base, workspace, fork, workdirs, paths, mounts, forwarded };
        settings.check_nothing_private_is_shared()?;
        Ok(settings)
    }

    /// Resolves the settings for a command that starts no VM, and so works in any folder. If the current folder could be a
    /// workspace, its settings apply and its programs are not trusted.
    pub fn resolve_base(options: &Options, user: User) -> Result<BaseSettings, SettingsError> {
        if let Ok(settings) = Self::resolve(options, user.clone(), Purpose::Session) {
            return Ok(settings.base);
        }
        let layered = ConfigFiles::of_user(&user)?.with_options(options)?;
        let mounts = resolve_mounts(&layered.config.mounts)?;
        BaseSettings::new(user, layered, None, &mounts)
    }

    /// The canonical path of the workspace.
    pub fn workspace(&self) -> &Path {
        &self.workspace
    }

    /// The fork that takes the guest's changes to the workspace.
    pub fn fork(&self) -> Option<&ForkName> {
        self.fork.as_ref()
    }

    /// The guest path of the workspace at which `caller`'s commands start.
    pub fn workdir(&self, caller: Caller) -> &str {
        self.workdirs.of(caller)
    }

    /// Whether the guest has the workspace at `/workspace`. If not, `/workspace` is a parent of its host path.
    pub fn has_workspace_path(&self) -> bool {
        workdir::keeps_workspace_path(self.workdir(Caller::Session))
    }

    /// The translation from the paths that the model writes to guest paths.
    pub fn paths(&self) -> &PathMap {
        &self.paths
    }

    /// The other shared folders and files, each with a canonical host path and a guest path.
    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// What the local end has sent, if this process is the remote end of `--remote`.
    pub fn forwarded(&self) -> Option<&ForwardedSettings> {
        self.forwarded.as_ref()
    }

    /// The host paths of the workspace and the mounts.
    pub fn shared_paths(&self) -> impl Iterator<Item = &Path> {
        [self.workspace()].into_iter().chain(self.mounts.iter().map(|mount| mount.host.as_path()))
    }

    fn check_nothing_private_is_shared(&self) -> Result<(), SettingsError> {
        let private = self.user().canonical_private_paths();
        for path in self.shared_paths() {
            if let Some(folder) = private.iter().find(|folder| path.starts_with(folder)) {
                return Err(SettingsError::PrivatePathShared(path.to_owned(), folder.clone()));
            }
        }
        Ok(())
    }
}

fn resolve_mounts(given: &[Mount]) -> Result<Vec<Mount>, SettingsError> {
    given.iter().map(mounts::resolve).collect()
}
