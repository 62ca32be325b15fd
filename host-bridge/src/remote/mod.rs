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
use vmtool_protocol::tool::ToolCall;
use vmtool_settings::Settings;
use vmtool_settings::config::Transport;
use vmtool_settings::near::Near;

pub use link::Link;
pub use requests::serve;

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

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    Serve,
    Exec(Vec<OsString>),
    /// Its result is the output, as JSON.
    Tool(ToolCall),
    Transfer(Direction),
}
