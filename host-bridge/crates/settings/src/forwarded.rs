//! The settings that the local end of `--remote` sends to the remote end besides its flags.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmtool_egress::rules::Pattern;
use vmtool_protocol::guest::Environment;

use crate::config::{Config, EnvConfig, EnvMode, GuardConfig, PolicyConfig, SecretConfig};

/// The local settings for which there is no flag. Other releases read this, so a change needs a new link version.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ForwardedSettings {
    pub guard: GuardConfig,
    pub policy: PolicyConfig,
    pub env_mode: EnvMode,
    pub env_deny: Vec<String>,
    /// The variables that the user has passed by name.
    pub named_env: Environment,
    /// The other local variables that pass the filter and do not describe the local machine.
    pub inherited_env: Environment,
    /// What the user should be told about their config.
    pub notices: Vec<String>,
    /// What Pi still runs on the local machine.
    pub warnings: Vec<String>,
    /// The local path of the workspace, which the model may use too.
    pub workspace: PathBuf,
    /// It is sent only to a pod, so other machines still get what earlier releases sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<ForwardedToPod>,
}

/// What another machine takes from its own config, which a pod does not have.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ForwardedToPod {
    secrets: BTreeMap<String, SecretUse>,
    sudo: Option<bool>,
    snapshot: Option<bool>,
    /// The keys and values of git's config that name the user.
    pub git_identity: Vec<(String, String)>,
}

/// A secret without its source, since a pod has the value in a variable.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretUse {
    hosts: Vec<Pattern>,
    headers: Vec<String>,
    git: Option<String>,
}

impl ForwardedToPod {
    pub(crate) fn new(config: &Config) -> Self {
        let use_of = |SecretConfig { hosts, headers, git, .. }| SecretUse { hosts, headers, git: git.map(Into::into) };
        Self {
            secrets: config
                .network
                .secrets
                .iter()
                .map(|(name, secret)| (name.clone(), use_of(secret.clone())))
                .collect(),
            sudo: config.sudo,
            // A new pod has no snapshot, and would never use one that it made.
            snapshot: if config.kubernetes.pool.is_some() { config.snapshot } else { Some(false) },
            git_identity: Vec::new(),
        }
    }

    fn to_config(&self) -> Config {
        let mut config = Config { sudo: self.sudo, snapshot: self.snapshot, ..Config::default() };
        for (name, SecretUse { hosts, headers, git }) in self.secrets.clone() {
            let git = git.and_then(|server| server.parse().ok());
            config.network.secrets.insert(name, SecretConfig { hosts, headers, git, ..SecretConfig::default() });
        }
        config
    }
}

impl ForwardedSettings {
    /// Returns the rules as a config, to be laid over the remote machine's own.
    pub(crate) fn to_config(&self) -> Config {
        let Self { guard, policy, env_mode: mode, env_deny: deny, named_env: set, .. } = self.clone();
        let rest = self.pod.as_ref().map(ForwardedToPod::to_config).unwrap_or_default();
        Config { guard, policy, env: EnvConfig { mode, deny, set, allow: Vec::new() }, ..rest }
    }
}
