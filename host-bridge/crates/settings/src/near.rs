//! The settings that the near side of `--remote` sends to the far side, beside its flags.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmtool_protocol::guest::Environment;

use crate::config::{Config, EnvConfig, EnvMode, GuardConfig, PolicyConfig};

/// What of the near side's settings no flag can say.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Near {
    pub guard: GuardConfig,
    pub policy: PolicyConfig,
    pub env_mode: EnvMode,
    pub env_deny: Vec<String>,
    /// What the user has passed by name.
    pub named_env: Environment,
    pub inherited_env: Environment,
    /// For the user, about their config and about what Pi runs on their machine.
    pub notices: Vec<String>,
    pub warnings: Vec<String>,
    /// The model may use that path too.
    pub workspace: PathBuf,
}

impl Near {
    /// To be laid over the far side's own.
    pub fn to_config(&self) -> Config {
        let Self { guard, policy, env_mode: mode, env_deny: deny, named_env: set, .. } = self.clone();
        Config { guard, policy, env: EnvConfig { mode, deny, set, allow: Vec::new() }, ..Config::default() }
    }
}
