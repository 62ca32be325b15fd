//! The agent's methods. Both ends come from one binary, so they can change freely.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::time::SystemTime;

use jsonrpsee::core::RpcResult;
use jsonrpsee::proc_macros::rpc;
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::tool::{BashArgs, EditArgs, FindArgs, GrepArgs, LsArgs, ReadArgs, ToolResult, WriteArgs};

/// A command's whole environment.
pub type Environment = BTreeMap<String, String>;

/// What comes with every call.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Call {
    /// By which `cancel` names it.
    pub id: u64,
    /// The host's time, which the guest's follows.
    pub now: SystemTime,
}

/// What to run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Program {
    /// A command for the shell.
    Shell(String),
    /// A program and its arguments.
    Direct(Vec<OsString>),
    /// The shell, reading its commands from the input.
    Interactive,
}

/// A terminal's size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
    pub width_in_pixels: u16,
    pub height_in_pixels: u16,
}

/// What the user does to a command in a terminal, besides typing.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum TerminalEvent {
    /// The window has this size now.
    Resized(WindowSize),
    /// It is to go on after it has stopped.
    Continued,
}

/// The host ports of a command's streams.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Streams {
    /// Without one, the command reads nothing.
    pub stdin: Option<u32>,
    /// Its output.
    pub stdout: u32,
    /// Without one, errors are merged into the output.
    pub stderr: Option<u32>,
    /// If given, the input and output are a terminal of this size.
    pub terminal: Option<WindowSize>,
}

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// With this code, which is 128 + n for signal n.
    Exited(u8),
    /// It was killed at its time limit.
    TimedOut,
    /// It was killed on request.
    Aborted,
}

impl Ending {
    /// The exit code, unless the command was killed by us.
    pub fn exit_code(self) -> Option<u8> {
        if let Self::Exited(code) = self { Some(code) } else { None }
    }
}

/// What the guest ran out of during a command, and what that has left running.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Aftermath {
    /// The kernel killed a process of this command.
    pub memory: bool,
    /// The command that had most was killed, which may be an earlier one's jobs.
    pub processes: bool,
    /// Some of its processes still run.
    pub has_jobs: bool,
}

/// A command's result, and what else there is to know of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "described above")]
pub struct Finished<T> {
    pub result: T,
    pub aftermath: Aftermath,
}

/// One host change for the agent to act out.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refresh {
    /// The share's number, a slash, and the path within it.
    pub path: Bytes,
    /// What to do there.
    pub action: Action,
}

/// See [`Refresh`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Action {
    RemoveFile,
    RemoveFolder,
    CreateFile,
    CreateFolder,
    CreateSymlink,
    CreateOther,
    DropCaches,
    AnnounceWrite,
    AnnounceAttributes,
}

/// A file whose bytes follow on a stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct CopiedFile {
    pub path: String,
    pub size: u64,
    pub executable: bool,
}

/// What the guest says on each connection that a [`Probe`] gets it.
pub const PROBE_GREETING: &[u8; 12] = b"vmtool probe";

/// Where the host's canaries would be, if the guest could reach them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Probe {
    /// Guest paths to read.
    pub read: Vec<String>,
    /// Guest paths to append to.
    pub write: Vec<String>,
    /// The environment that a command would get.
    pub env: Environment,
    /// A TCP port on the host's loopback.
    pub port: u16,
    /// A vsock port of the host's.
    pub vsock_port: u32,
}

/// What the guest says of itself between calls.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pulse {
    /// Its listening TCP ports, if they were wanted.
    pub listening: BTreeSet<u16>,
    /// No call and no background job is running.
    pub is_idle: bool,
}

/// In the file tools, `target` is the guest path that the arguments' `path` stands for.
#[rpc(client, server)]
pub trait Agent {
    /// Answered once the guest is ready; returns the path of its shell.
    #[method(name = "hello")]
    async fn hello(&self, call: Call) -> RpcResult<String>;

    /// Goes for the canaries, and returns all that it could read or print.
    #[method(name = "probe")]
    async fn probe(&self, probe: Probe) -> RpcResult<String>;

    /// The read tool.
    #[method(name = "read")]
    async fn read(&self, call: Call, target: String, args: ReadArgs) -> RpcResult<ToolResult>;

    /// The write tool.
    #[method(name = "write")]
    async fn write(&self, call: Call, target: String, args: WriteArgs) -> RpcResult<ToolResult>;

    /// The edit tool.
    #[method(name = "edit")]
    async fn edit(&self, call: Call, target: String, args: EditArgs) -> RpcResult<ToolResult>;

    /// The grep tool.
    #[method(name = "grep")]
    async fn grep(&self, call: Call, target: String, args: GrepArgs) -> RpcResult<ToolResult>;

    /// The find tool.
    #[method(name = "find")]
    async fn find(&self, call: Call, target: String, args: FindArgs) -> RpcResult<ToolResult>;

    /// The ls tool.
    #[method(name = "ls")]
    async fn ls(&self, call: Call, target: String, args: LsArgs) -> RpcResult<ToolResult>;

    /// The bash tool.
    #[method(name = "bash")]
    async fn bash(&self, call: Call, env: Environment, args: BashArgs) -> RpcResult<Finished<ToolResult>>;

    /// Runs a command with its bytes on streams of their own. It is answered when the command ends, which can be
    /// before its streams do.
    #[method(name = "exec")]
    async fn exec(
        &self,
        call: Call,
        program: Program,
        env: Environment,
        timeout: Option<f64>,
        streams: Streams,
    ) -> RpcResult<Finished<Ending>>;

    /// Passes an event on to the terminal of the `exec` call `id`.
    #[method(name = "tellTerminal")]
    async fn tell_terminal(&self, id: u64, event: TerminalEvent) -> RpcResult<()>;

    /// Waits until the command in that terminal stops, as by Ctrl+Z. False if it has ended instead.
    #[method(name = "awaitStop")]
    async fn await_stop(&self, id: u64) -> RpcResult<bool>;

    /// Aborts a call, which then answers as usual.
    #[method(name = "cancel")]
    async fn cancel(&self, id: u64) -> RpcResult<()>;

    /// Brings the guest's caches and watchers up to date.
    #[method(name = "refresh")]
    async fn refresh(&self, changes: Vec<Refresh>) -> RpcResult<()>;

    /// Starts to list up to `entries` names below `folder`, which is written as in [`Refresh`], to have them cached.
    #[method(name = "listAhead")]
    async fn list_ahead(&self, folder: Bytes, entries: usize) -> RpcResult<()>;

    /// Makes read-only files from the bytes that arrive from `port`, one file after the other.
    #[method(name = "copyIn")]
    async fn copy_in(&self, files: Vec<CopiedFile>, port: u32) -> RpcResult<()>;

    /// Moves the clock on if it lags.
    #[method(name = "pulse")]
    async fn pulse(&self, now: SystemTime, wants_ports: bool) -> RpcResult<Pulse>;

    /// Joins the stream at host port `stream` to the guest's server on `port`.
    #[method(name = "forward")]
    async fn forward(&self, port: u16, stream: u32) -> RpcResult<()>;

    /// Ends every process, and writes out what they had mapped and the kept disk. The VM can then be ended at once.
    /// It fails if the kept disk may lack something that was written to it.
    #[method(name = "shutDown")]
    async fn shut_down(&self) -> RpcResult<()>;
}
