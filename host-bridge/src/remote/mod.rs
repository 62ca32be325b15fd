//! `--remote`: a session on another machine, through any command that carries standard input and output.
//!
//! That command runs the fixed words `vmtool __far` there. All else travels as data, in frames.

pub mod far;
mod frames;
mod link;
mod requests;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use vmtool_protocol::tool::ToolCall;

pub use link::Link;
pub use requests::serve;

use crate::transfer::Direction;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    Serve,
    Exec(Vec<OsString>),
    /// Its result is the output, as JSON.
    Tool(ToolCall),
    Transfer(Direction),
}
