//! Decides whether a VM runs here, through `--remote` or in a pod, and divides the settings between the two machines.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::user::{User, canonical_so_far, expand_home};
use vmtool_egress::rules::Rule;
use vmtool_protocol::setup::WORKSPACE;

use crate::base::BaseSettings;
use crate::config::Transport;
use crate::error::SettingsError;
use crate::forwarded::{ForwardedSettings, ForwardedToPod};
use crate::layers::{ConfigFiles, Layered};
use crate::options::Options;
use crate::pod::{POD_WORKSPACE, PodSettings};
use crate::settings::{Purpose, Settings};
use crate::{pi_on_host, workdir};

/// Where a command's VM runs, with the settings for that.
pub enum Placement {
    Local(Box<Settings>),
    Remote(Box<RemoteSettings>),
}

impl Placement {
    /// Reads the config files, and resolves the settings for whichever machine they and the flags choose.
    pub fn resolve(options: &Options, user: User, purpose: Purpose) -> Result<Self, SettingsError> {
        let mut files = ConfigFiles::of_user(&user)?;
        let workspace = files.find_workspace(options);
        if let Ok(workspace) = &workspace {
            files = files.with_project(workspace, &user)?;
        }
        let layered = files.with_options(options)?;
        if layered.config.namespace.is_some() {
            if options.keeps_disk() {
                return Err(SettingsError::KeptDiskInPod);
            }
            let route = Route::Pod(PodSettings::new(&layered.config, options.asks_for_emulation()).into());
            return Ok(Self::Remote(RemoteSettings::new(options, layered, route, Some(workspace?), user)?.into()));
        }
        match layered.config.remote.clone().filter(|transport| !transport.is_empty()) {
            Some(transport) => {
                // The folder that `--workspace` names has to exist only on the remote machine.
                let is_only_remote = options.workspace().is_some_and(|folder| !folder.exists());
                let workspace = if is_only_remote { None } else { Some(workspace?) };
                let route = Route::Command(transport);
                Ok(Self::Remote(RemoteSettings::new(options, layered, route, workspace, user)?.into()))
            }
            None if options.lacks_transport() => Err(SettingsError::NoTransport),
            None => Ok(Self::Local(Settings::new(options, layered, workspace?, None, user, purpose)?.into())),
        }
    }

    /// The settings for what runs on this machine.
    pub fn base(&self) -> &BaseSettings {
        match self {
            Self::Local(settings) => settings,
            Self::Remote(remote) => remote.local(),
        }
    }

    /// The canonical workspace on this machine, unless it exists only on the remote one.
    pub fn local_workspace(&self) -> Option<&Path> {
        match self {
            Self::Local(settings) => Some(settings.workspace()),
            Self::Remote(remote) => remote.local_workspace(),
        }
    }
}

/// How the remote machine is reached.
pub enum Route {
    /// Through the command of `--remote`.
    Command(Transport),
    /// It is a Kubernetes pod.
    Pod(Box<PodSettings>),
}

/// The settings of the local end of a link.
pub struct RemoteSettings {
    local: BaseSettings,
    local_workspace: Option<PathBuf>,
    route: Route,
    request: RemoteRequest,
}

impl RemoteSettings {
    fn new(
        options: &Options,
        mut layered: Layered,
        route: Route,
        local_workspace: Option<PathBuf>,
        user: User,
    ) -> Result<Self, SettingsError> {
        let config = layered.config.clone();
        // The remote machine reads its own value of a secret. The local value must not travel as a variable.
        let is_secret = |name: &String| config.network.secrets.contains_key(name);
        layered.config.env.deny.extend(config.network.secrets.keys().cloned());
        layered.config.env.set.retain(|name, _| !is_secret(name));
        layered.explicit_env.retain(|(name, _)| !is_secret(name));
        let local = BaseSettings::new(user, layered, local_workspace.as_deref(), &[])?;

        let workspace = match (&route, &config.remote_workspace, &local_workspace) {
            (Route::Pod(_), ..) => POD_WORKSPACE.into(),
            (_, Some(named), _) => named.clone(),
            (_, None, Some(local_workspace)) => relative_to_home(local_workspace, local.user()),
            (_, None, None) => config.workspace.clone().unwrap_or_default(),
        };
        let (flags, pod) = match &route {
            Route::Command(_) => (options.for_remote_machine(&config), None),
            Route::Pod(pod) => (options.for_pod(&config, pod), Some(ForwardedToPod::new(&config))),
        };
        let flags = flags.to_arguments()?;
        let mut env = local.env().for_remote(&local.user().env);
        if let Some(default) = local.user().env.get(workdir::DEFAULT_VARIABLE) {
            env.inherited.insert(workdir::DEFAULT_VARIABLE.to_owned(), default.clone());
        }
        let forwarded = ForwardedSettings {
            guard: config.guard,
            policy: config.policy,
            env_mode: config.env.mode,
            env_deny: config.env.deny,
            named_env: env.named,
            inherited_env: env.inherited,
            notices: local.notices().to_vec(),
            warnings: pi_on_host::warnings_for_client(local.user(), local_workspace.as_deref()),
            workspace: local_workspace.clone().unwrap_or_else(|| WORKSPACE.into()),
            pod,
        };
        Ok(Self { local, local_workspace, route, request: RemoteRequest { workspace, flags, forwarded } })
    }

    /// The settings for what runs on this machine.
    pub fn local(&self) -> &BaseSettings {
        &self.local
    }

    /// The canonical workspace on this machine, unless it exists only on the remote one.
    pub fn local_workspace(&self) -> Option<&Path> {
        self.local_workspace.as_deref()
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Adds what a pod cannot know by itself: the keys and values of git's config that name the user, and the hosts that
    /// they have allowed for the project.
    pub fn add_for_pod(&mut self, git_identity: Vec<(String, String)>, allowed_hosts: &[Rule]) {
        if let Some(pod) = &mut self.request.forwarded.pod {
            pod.git_identity = git_identity;
            self.request.flags.extend(allowed_hosts.iter().map(|rule| format!("--allow-host={rule}")));
        }
    }

    /// What is sent to the remote machine.
    pub fn request(&self) -> &RemoteRequest {
        &self.request
    }
}

/// Writes a path in the home folder with `~`, so that it names the same place in the remote home folder.
fn relative_to_home(path: &Path, user: &User) -> PathBuf {
    match path.strip_prefix(canonical_so_far(&user.home)) {
        Ok(rest) => Path::new("~").join(rest),
        Err(_) => path.to_owned(),
    }
}

/// All the settings that cross the link. The remote end refuses a field that it does not know, since that could be a rule.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteRequest {
    workspace: PathBuf,
    flags: Vec<String>,
    #[serde(rename = "near")]
    forwarded: ForwardedSettings,
}

impl RemoteRequest {
    /// The remote workspace as it was requested: absolute, or relative to the remote home folder.
    pub fn requested_workspace(&self) -> &Path {
        &self.workspace
    }

    /// Whether the remote machine is a pod that has been made for the session.
    pub fn is_for_pod(&self) -> bool {
        self.forwarded.pod.is_some()
    }

    /// At the remote end, replaces the workspace with the absolute path `workspace`.
    pub fn with_workspace(self, workspace: PathBuf) -> Self {
        Self { workspace, ..self }
    }

    /// At the remote end, returns the absolute path of the workspace, which may not exist yet.
    pub fn workspace_for(&self, user: &User) -> PathBuf {
        user.home.join(expand_home(&self.workspace, &user.home))
    }

    /// At the remote end, resolves the request together with that machine's config files.
    pub fn resolve(self, user: User, purpose: Purpose) -> Result<Settings, SettingsError> {
        let options = Options::from_arguments(&self.flags).map_err(SettingsError::UnknownArgument)?;
        let options = options.with_workspace(Some(self.workspace_for(&user)));
        Settings::resolve_with(&options, Some(self.forwarded), user, purpose)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_of_link_version_1_is_read_and_written_unchanged() {
        let sent = json!({
            "workspace": "~/project",
            "flags": ["--read-only", "--memory=1G"],
            "near": {
                "guard": {"denyWrite": ["a"], "allowWrite": [], "denyRead": [], "allowRead": [], "allowGitConfig": []},
                "policy": {"allowTools": ["ls"], "denyCommands": [], "denyPaths": []},
                "envMode": "denylist",
                "envDeny": ["B"],
                "namedEnv": {"C": "d"},
                "inheritedEnv": {"LANG": "C"},
                "notices": [],
                "warnings": [],
                "workspace": "/home/user/project",
            },
        });
        assert_eq!(json!(RemoteRequest::deserialize(&sent).unwrap()), sent);
    }
}
