//! The settings that the local end of `--remote` sends to the remote end besides its flags.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmtool_protocol::guest::Environment;

use crate::config::{Config, EnvConfig, EnvMode, GuardConfig, PolicyConfig};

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
}

impl ForwardedSettings {
    /// Returns the rules as a config, to be laid over the remote machine's own.
    pub(crate) fn to_config(&self) -> Config {
        let Self { guard, policy, env_mode: mode, env_deny: deny, named_env: set, .. } = self.clone();
        Config { guard, policy, env: EnvConfig { mode, deny, set, allow: Vec::new() }, ..Config::default() }
    }
}
