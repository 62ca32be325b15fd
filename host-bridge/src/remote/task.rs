//! What the remote end is asked to run. Other releases read these types, so they must keep their serialised form.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use vmtool_protocol::guest::{Program, WindowSize};
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::session::RunAs;

use crate::transfer::Direction;

/// One command's work. A release refuses a task that it does not know.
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
    /// `vmtool run` or `vmtool shell`.
    Interactive(Interactive),
    Log(Log),
    Diff(Diff),
    Undo(Undo),
    Status(Status),
}

impl Task {
    /// Whether the task's standard streams are those of a command in a VM.
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Exec(_) | Self::ExecAs(..) | Self::Interactive(_))
    }

    /// Whether the task has a VM, which takes time to shut down.
    pub fn has_vm(&self) -> bool {
        !matches!(self, Self::Transfer(_) | Self::Log(_) | Self::Diff(_) | Self::Undo(_))
    }
}

/// The arguments of `vmtool run` and `vmtool shell`, and what they need to know of the user's terminal.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Interactive {
    pub program: Program,
    /// The live session whose VM is to be used.
    pub session: Option<String>,
    /// The value of `--timeout`, since the config's does not apply here.
    pub timeout: Option<f64>,
    /// The terminal's size at the start, if there is a terminal.
    pub size: Option<WindowSize>,
    /// Whether standard error is that terminal too.
    pub merges_errors: bool,
}

/// The arguments of `vmtool log`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Log {
    pub session: Option<String>,
    pub list: bool,
    pub json: bool,
}

/// The arguments of `vmtool diff`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    pub call: Option<String>,
    pub stat: bool,
    pub json: bool,
}

/// The arguments of `vmtool undo`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Undo {
    pub to: Option<String>,
    pub yes: bool,
    pub dry_run: bool,
    pub force: bool,
    /// Whether the user's standard input is a terminal, on which they can be asked.
    pub can_ask: bool,
    /// The flags that reach this journal again, each after a space, for the command that takes the undo back.
    pub flags: String,
}

/// The arguments of `vmtool status`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Status {
    pub json: bool,
    pub check: bool,
}
