//! `--remote`: a session on another machine, through any command that carries standard input and output.
//!
//! That command runs the fixed words `vmtool __far` there. All else travels as data, in frames.

pub mod far;
mod frames;
mod link;
mod requests;

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmtool_protocol::guest::Environment;
use vmtool_protocol::tool::ToolCall;

pub use link::Link;
pub use requests::serve;

use crate::config::{Config, EnvConfig, EnvMode, GuardConfig, PolicyConfig, Transport};
use crate::settings::Settings;
use crate::transfer::Direction;

pub struct Remote {
    pub transport: Transport,
    /// This machine's.
    pub settings: Settings,
    pub orders: Orders,
}

/// What the far side is told. It must refuse a field that it does not know, which could be a rule.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Orders {
    /// Absolute, or from the home folder there.
    pub workspace: PathBuf,
    pub flags: Vec<String>,
    pub near: Near,
}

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

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    Serve,
    Exec(Vec<OsString>),
    /// Its result is the output, as JSON.
    Tool(ToolCall),
    Transfer(Direction),
}
