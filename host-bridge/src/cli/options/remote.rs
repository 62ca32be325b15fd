//! What of the options and the config goes to the far side of `--remote`, and how it is taken there.

use std::error::Error;
use std::path::{Path, PathBuf};

use clap::Parser;
use vmtool_base::stored::make_private_folder;
use vmtool_base::user::{User, canonical_so_far};
use vmtool_settings::Settings;
use vmtool_settings::config::{Backend, Config, Transport};
use vmtool_settings::host_side;
use vmtool_settings::near::Near;

use super::Options;
use crate::remote::{Orders, Remote};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

impl Options {
    pub fn for_transfer(
        workspace: Option<PathBuf>,
        remote: Option<Transport>,
        remote_workspace: Option<PathBuf>,
    ) -> Self {
        Self { workspace, remote, remote_workspace, ..Self::default() }
    }

    /// `None` if the VM is to run on this machine.
    pub fn to_remote(&self, user: &User) -> Result<Option<Remote>, Box<dyn Error>> {
        // A session's folder need exist only there. Our cache then stands in for it here.
        let absent = self.workspace.clone().filter(|folder| !folder.exists());
        let stand_in =
            absent.as_ref().map(|_| make_private_folder(&user.cache()).map(|()| user.cache())).transpose()?;
        let here = Self { workspace: stand_in.or(self.workspace.clone()), ..self.clone() };
        let (mut config, notices) = here.lay_over_files(user)?;
        let Some(transport) = config.remote.take().filter(|transport| !transport.is_empty()) else {
            return match (&self.remote_workspace, &self.remote) {
                (Some(_), None) => Err("--remote-workspace needs --remote, as in --remote 'ssh HOST'".into()),
                _ => Ok(None),
            };
        };

        // A secret's value is the far side's own. Ours stays here, whatever its name.
        let is_secret = |name: &String| config.network.secrets.contains_key(name);
        let mut near_config = Config { mounts: Vec::new(), force_workspace: Some(true), ..config.clone() };
        near_config.env.deny.extend(config.network.secrets.keys().cloned());
        near_config.env.set.retain(|name, _| !is_secret(name));
        let explicit: Vec<_> = self.env.iter().filter(|(name, _)| !is_secret(name)).cloned().collect();
        let settings = Settings { notices, ..Settings::resolve(user.clone(), near_config, &explicit)? };

        let mirrored = settings.workspace.strip_prefix(canonical_so_far(&user.home));
        let mirrored = mirrored.map_or_else(|_| settings.workspace.clone(), |rest| Path::new("~").join(rest));
        let workspace = config.remote_workspace.clone().or(absent).unwrap_or(mirrored);
        let (named_env, inherited_env) = settings.env.for_far_side(&user.env);
        let flags = self.with_portable_keys(&config).to_flags()?;
        let Config { guard, policy, env, .. } = config;
        let near = Near {
            guard,
            policy,
            env_mode: env.mode,
            env_deny: env.deny,
            named_env,
            inherited_env,
            notices: settings.notices.clone(),
            warnings: host_side::warnings_for_client(&settings),
            workspace: settings.workspace.clone(),
        };
        Ok(Some(Remote { transport, settings, orders: Orders { workspace, flags, near } }))
    }

    /// All flags travel. Of the config, what describes this machine does not.
    fn with_portable_keys(&self, config: &Config) -> Self {
        Self {
            backend: self.backend.or(config.backend.filter(|backend| *backend == Backend::Kvm)),
            timeout: config.timeout,
            root: config.root == Some(true),
            read_only: config.read_only == Some(true),
            strict_sync: config.strict_sync == Some(true),
            no_undo: !config.undo.is_enabled(),
            allow_hosts: config.network.allow_hosts.clone(),
            image: config.image.clone(),
            keep: config.keep.clone(),
            guest_dirs: config.guest_dirs.clone(),
            // These go by other ways.
            env: Vec::new(),
            allow_tools: None,
            remote: None,
            remote_workspace: None,
            ..self.clone()
        }
    }

    pub fn from_near_side(workspace: PathBuf, flags: Vec<String>, near: Near) -> Result<Self, String> {
        let Flags { options } =
            Flags::try_parse_from(["vmtool".to_owned()].into_iter().chain(flags)).map_err(|error| {
                let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
                format!(
                    "the versions do not match, as vmtool {} says: {cause}; install the same on both",
                    env!("CARGO_PKG_VERSION")
                )
            })?;
        Ok(Self { workspace: Some(workspace), near: Some(near), ..options })
    }

    /// For `vmtool pi`, whose extension names this machine's folder.
    pub fn with_remote_workspace(self, remote_workspace: PathBuf) -> Self {
        Self { remote_workspace: Some(remote_workspace), ..self }
    }
}
