//! The JSON-RPC methods that the bridge calls on the guest's agent.
//!
//! Both ends come from one binary, so the methods can change freely. However, [`Program`], [`ExitReason`],
//! [`TerminalEvent`] and [`WindowSize`] also travel on a session's control socket, between releases, and must keep
//! their serialised form.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::time::SystemTime;

use jsonrpsee::core::RpcResult;
use jsonrpsee::proc_macros::rpc;
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::error::ErrorKind;
use crate::files::{FileFailure, FileRequest, FileResult};
use crate::tool::{BashArgs, ToolCall, ToolResult};

/// A command's whole environment.
pub type Environment = BTreeMap<String, String>;

/// What a command starts with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessContext {
    /// Its current folder.
    pub workdir: String,
    /// Its environment.
    pub env: Environment,
    /// The name or the id of the account to run as, if it is not the usual one.
    pub user: Option<String>,
}

/// The data that is sent with every call.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Call {
    /// The id by which `cancel` refers to the call.
    pub id: u64,
    /// The host's time, which the guest's clock follows.
    pub now: SystemTime,
}

/// What a command runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Program {
    /// A command for the shell.
    Shell(String),
    /// A program and its arguments.
    Direct(Vec<OsString>),
    /// The shell, reading its commands from the input.
    Interactive,
}

/// A terminal's size, as in `struct winsize`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// The height in characters.
    pub rows: u16,
    /// The width in characters.
    pub columns: u16,
    /// The width in pixels, or 0 if the terminal does not report it.
    pub width_in_pixels: u16,
    /// The height in pixels, or 0 if the terminal does not report it.
    pub height_in_pixels: u16,
}

/// What the user does to a command in a terminal, besides typing.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum TerminalEvent {
    /// The window has been resized.
    Resized(WindowSize),
    /// The user has resumed the stopped command, as with `fg`.
    Continued,
}

/// The host's vsock ports to which the agent connects a command's standard streams.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Streams {
    /// The port of standard input. Without one, the input is empty.
    pub stdin: Option<u32>,
    /// The port of standard output.
    pub stdout: u32,
    /// The port of standard error. Without one, errors are merged into the output.
    pub stderr: Option<u32>,
    /// If given, the input and output are a terminal of this size.
    pub terminal: Option<WindowSize>,
}

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitReason {
    /// It exited with this code. If signal n killed it, the code is 128 + n.
    Exited(u8),
    /// It was killed at its time limit.
    TimedOut,
    /// It was killed on request.
    Aborted,
}

impl ExitReason {
    /// Returns the exit code, unless vmtool killed the command.
    pub fn exit_code(self) -> Option<u8> {
        if let Self::Exited(code) = self { Some(code) } else { None }
    }
}

/// What the guest ran out of during a command, and whether the command has left processes behind.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ResourceReport {
    /// The kernel's OOM killer killed a process of this command.
    pub out_of_memory: bool,
    /// The guest neared its process limit, so the command with the most processes was killed. That may have been an
    /// earlier command whose background jobs were still running.
    pub out_of_processes: bool,
    /// Some of the command's processes are still running, as background jobs.
    pub has_jobs: bool,
    /// Why the program could not be started, if it could not.
    pub start_failure: Option<ErrorKind>,
}

/// The agent's answer for a command that has ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finished<T> {
    /// The bash tool's result, or the [`ExitReason`] for `exec`.
    pub result: T,
    /// What the bridge needs for the call's notes and for the journal.
    pub resources: ResourceReport,
}

/// One change that the host has made in a share. The agent replays it, so that the guest's kernel updates its caches and
/// wakes its inotify watchers. The file server does not pass the replay on to the host's files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refresh {
    /// The share's number, a slash, and the path within it.
    pub path: Bytes,
    /// What to do at that path.
    pub action: RefreshAction,
}

/// The operation with which the agent replays a [`Refresh`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum RefreshAction {
    /// Unlinks anything but a folder.
    RemoveFile,
    /// Removes a folder.
    RemoveFolder,
    /// Creates a regular file.
    CreateFile,
    /// Creates a folder.
    CreateFolder,
    /// Creates a symlink.
    CreateSymlink,
    /// Creates a special file, such as a FIFO or a socket.
    CreateOther,
    /// Drops the cached attributes, and the cached content or listing.
    DropCaches,
    /// Raises the inotify events of a write.
    AnnounceWrite,
    /// Raises the inotify event of a change of attributes.
    AnnounceAttributes,
}

/// What the guest has cached about one path in a share, and must no longer use.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StalePath {
    /// The path, as [`Refresh::path`] has it.
    pub path: Bytes,
    /// Whether its attributes, and its content or listing, are out of date.
    pub drop_caches: bool,
    /// The names in this folder that the host has created, removed or replaced. They are sorted, and a slash follows each.
    pub changed_names: Bytes,
}

/// A host file that `copy_in` creates in the guest. Its content follows on a stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopiedFile {
    /// The absolute path, which is the same on the host and in the guest.
    pub path: String,
    /// How many bytes of the stream belong to this file.
    pub size: u64,
    /// Whether the copy gets execute permission.
    pub executable: bool,
}

/// What the guest sends on each connection that it manages to make during a [`Probe`].
pub const PROBE_GREETING: &[u8; 12] = b"vmtool probe";

/// The canaries that the guest must try to reach, to show that it cannot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Probe {
    /// Guest paths to read.
    pub read: Vec<String>,
    /// Guest paths to append to.
    pub write: Vec<String>,
    /// The environment that a command would get.
    pub env: Environment,
    /// A TCP port on the host's loopback, to connect to.
    pub port: u16,
    /// A vsock port of the host, to connect to.
    pub vsock_port: u32,
}

/// The guest's answer to a heartbeat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The TCP ports that it listens on, if the bridge asked for them.
    pub listening: BTreeSet<u16>,
    /// No call and no background job is running.
    pub is_idle: bool,
}

/// The programs that the guest needs for Docker.
pub const DOCKER_PROGRAMS: [&str; 5] = ["docker", "dockerd", "containerd", "runc", "iptables"];

/// How the guest's Docker daemon is to be started.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DockerSetup {
    /// The `PATH` on which its programs are.
    pub path: String,
    /// The variables that name vmtool's certificates, which containers get too.
    pub trust_variables: Environment,
    /// The images to get from the host before the first client is served.
    pub images: Vec<String>,
}

/// A request on a stream that `serve_tools` has opened.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToolRequest {
    /// Runs any tool but `bash`.
    Run {
        /// The call, which `cancel` can abort even before this request has arrived.
        call: Call,
        /// The guest path that the arguments' `path` stands for.
        target: String,
        /// The tool and its arguments.
        tool: ToolCall,
    },
    /// Does nothing, and gets an empty result.
    Ping,
}

/// The result of a [`ToolRequest`], or why the agent has none.
pub type ToolReply = Result<ToolResult, String>;

/// The agent's methods.
#[rpc(client, server)]
pub trait Agent {
    /// Waits until the guest is ready, and returns the path of its shell.
    #[method(name = "hello")]
    async fn hello(&self, call: Call) -> RpcResult<String>;

    /// Tries to reach the canaries, and returns all that it could read or print.
    #[method(name = "probe")]
    async fn probe(&self, probe: Probe) -> RpcResult<String>;

    /// Connects to the host's vsock port `port`, and from then on answers each line of [`ToolRequest`] there with a line
    /// of [`ToolReply`].
    #[method(name = "serveTools")]
    async fn serve_tools(&self, port: u32) -> RpcResult<()>;

    /// The bash tool.
    #[method(name = "bash")]
    async fn bash(&self, call: Call, process: ProcessContext, args: BashArgs) -> RpcResult<Finished<ToolResult>>;

    /// Runs a command with its bytes on streams of their own. It is answered when the command ends, which can be
    /// before its streams do.
    #[method(name = "exec")]
    async fn exec(
        &self,
        call: Call,
        program: Program,
        process: ProcessContext,
        timeout: Option<f64>,
        streams: Streams,
    ) -> RpcResult<Finished<ExitReason>>;

    /// Returns the process id of the `exec` call `id`, unless that has ended.
    #[method(name = "processId")]
    async fn process_id(&self, id: u64) -> RpcResult<Option<u32>>;

    /// Sends a signal to the process group of the `exec` call `id`.
    #[method(name = "signal")]
    async fn signal(&self, id: u64, signal: u8) -> RpcResult<()>;

    /// Carries out an operation on a file or a folder.
    #[method(name = "accessFile")]
    async fn access_file(&self, call: Call, request: FileRequest) -> RpcResult<Result<FileResult, FileFailure>>;

    /// Passes an event on to the terminal of the `exec` call `id`.
    #[method(name = "terminalEvent")]
    async fn terminal_event(&self, id: u64, event: TerminalEvent) -> RpcResult<()>;

    /// Waits until the command of the `exec` call `id` is stopped, as by Ctrl+Z. Returns false if it ends instead.
    #[method(name = "awaitStop")]
    async fn await_stop(&self, id: u64) -> RpcResult<bool>;

    /// Aborts a call, which then answers as usual.
    #[method(name = "cancel")]
    async fn cancel(&self, id: u64) -> RpcResult<()>;

    /// Brings the guest's caches and watchers up to date.
    #[method(name = "refresh")]
    async fn refresh(&self, changes: Vec<Refresh>) -> RpcResult<()>;

    /// Brings only the guest's caches up to date, which is much quicker. Returns `false` if a process watches for events,
    /// so that `refresh` is needed after all.
    #[method(name = "invalidate")]
    async fn invalidate(&self, paths: Vec<StalePath>) -> RpcResult<bool>;

    /// Brings the guest's caches of its root up to date. This raises no events.
    #[method(name = "refreshRoot")]
    async fn refresh_root(&self, paths: Vec<StalePath>) -> RpcResult<()>;

    /// Rewrites the paths in the records of git worktrees and in those worktrees' `.git` files, so that they start with
    /// `to` instead of `from`. `folders` are the `worktrees` folders that hold the records.
    #[method(name = "repointWorktrees")]
    async fn repoint_worktrees(&self, folders: Vec<String>, from: String, to: String) -> RpcResult<()>;

    /// Starts to list up to `entries` names below `folder` in the background, to fill the guest's cache. The folder is
    /// written as in [`Refresh::path`].
    #[method(name = "listAhead")]
    async fn list_ahead(&self, folder: Bytes, entries: usize) -> RpcResult<()>;

    /// Makes read-only files from the bytes that arrive from `port`, one file after the other.
    #[method(name = "copyIn")]
    async fn copy_in(&self, files: Vec<CopiedFile>, port: u32) -> RpcResult<()>;

    /// Moves the guest's clock forward to `now` if it lags, and reports what the guest is doing.
    #[method(name = "heartbeat")]
    async fn heartbeat(&self, now: SystemTime, wants_ports: bool) -> RpcResult<Heartbeat>;

    /// Connects the host's vsock port `stream` to the server on the guest's TCP port `port`.
    #[method(name = "forward")]
    async fn forward(&self, port: u16, stream: u32) -> RpcResult<()>;

    /// Listens on Docker's socket, and starts the daemon when a client connects. Returns those of the [`DOCKER_PROGRAMS`]
    /// that the guest lacks for now.
    #[method(name = "enableDocker")]
    async fn enable_docker(&self, setup: DockerSetup) -> RpcResult<Vec<String>>;

    /// Ends every process, writes back the files that they had mapped, and flushes the kept disk. The VM can then be
    /// ended at once. It fails if the kept disk may lack something that was written to it.
    #[method(name = "shutDown")]
    async fn shut_down(&self) -> RpcResult<()>;
}
