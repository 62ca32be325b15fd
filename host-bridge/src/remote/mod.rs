//! `--remote`: a session on another machine, through any command that carries standard input and output, such as ssh.
//!
//! That command is the transport, and the connection through it is the link. It always runs the same words on the remote
//! machine, `vmtool __far`. Everything else travels as data, in frames.

mod frames;
mod local_end;
pub mod remote_end;
mod rewriter;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::session::RunAs;

pub use local_end::Link;
pub use rewriter::serve;

use crate::transfer::Direction;

/// What the remote end runs. Other releases read it, so it must keep its serialised form.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    /// `vmtool serve`.
    Serve,
    /// `vmtool serve --temporary`.
    ServeTemporary,
    /// `vmtool exec`, with this program and its arguments.
    Exec(Vec<OsString>),
    /// The same with `--cwd` or `--user`, which an earlier release must refuse and not ignore.
    ExecAs(Vec<OsString>, RunAs),
    /// One tool call, whose result is written to standard output as JSON.
    Tool(ToolCall),
    /// The remote end's part of an upload or a download.
    Transfer(Direction),
}
