//! The client of a live session's [control socket](super::control).

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use jsonrpsee::core::ClientError;
use jsonrpsee::core::client::ClientT;
use jsonrpsee::rpc_params;
use jsonrpsee::types::ErrorCode;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use vmtool_confine::fd_passing;
use vmtool_protocol::client::{self, Client};
use vmtool_protocol::guest::TerminalEvent;
use vmtool_protocol::session::{AllowHost, Info, Publish, Published};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::tool::{ToolCall, ToolResult};
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, RunAs};
use vmtool_trace::OrTrace;

/// How long to wait for a session that we only query or notify. One that is stopped, as by Ctrl+Z, is then left out.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request to a live session failed.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("cannot talk to the session")]
    Connect(#[from] io::Error),
    #[error("{0}")]
    Failed(String),
    #[error("the session ended during this call")]
    Ended,
}

/// A connection to a live session.
pub struct ControlClient(Client);

impl ControlClient {
    /// Starts a client on `socket`. Also returns our ends of the standard input, output and error of the command that it
    /// may run.
    pub fn new(socket: std::os::unix::net::UnixStream) -> Result<(Self, [UnixStream; 3]), ControlError> {
        let pair = std::os::unix::net::UnixStream::pair;
        let (stdin, commands_stdin) = pair()?;
        let (stdout, commands_stdout) = pair()?;
        let (stderr, commands_stderr) = pair()?;
        fd_passing::send(&socket, &[0], &[commands_stdin.as_fd(), commands_stdout.as_fd(), commands_stderr.as_fd()])?;
        let client = Self(client::connect(into_tokio(socket)?));
        Ok((client, [into_tokio(stdin)?, into_tokio(stdout)?, into_tokio(stderr)?]))
    }

    async fn request<T: serde::de::DeserializeOwned>(&self, method: &str, parameter: Value) -> Result<T, ControlError> {
        self.0.request(method, rpc_params![parameter]).await.map_err(|error| match error {
            ClientError::Call(failure) if failure.code() == ErrorCode::MethodNotFound.code() => ControlError::Failed(
                "that session runs an earlier vmtool, which cannot do this; start a new one".to_owned(),
            ),
            ClientError::Call(failure) => ControlError::Failed(failure.message().to_owned()),
            _ => ControlError::Ended,
        })
    }

    pub async fn info(&self) -> Result<Info, ControlError> {
        self.request("info", Value::Null).await
    }

    /// Runs a command on the streams that [`Self::new`] returned. A connection can run only one.
    pub async fn run(&self, command: CommandRequest) -> Result<CommandOutcome, ControlError> {
        self.request(if command.run_as == RunAs::default() { "run" } else { "runAs" }, json!(command)).await
    }

    /// Sends an event to the command's terminal. A resize that is sent before [`Self::run`] asks for a terminal.
    pub async fn send_terminal_event(&self, event: TerminalEvent) -> Result<(), ControlError> {
        self.request("tellTerminal", json!(event)).await
    }

    /// Waits until the command in the terminal stops. If it ends instead, this never returns.
    pub async fn next_stop(&self) {
        if !matches!(self.request("awaitStop", Value::Null).await, Ok(true)) {
            std::future::pending().await
        }
    }

    pub async fn allow_host(&self, decision: AllowHost) -> Result<(), ControlError> {
        self.request("allowHost", json!(decision)).await
    }

    pub async fn publish(&self, port: Publish) -> Result<Published, ControlError> {
        self.request("publish", json!(port)).await
    }

    /// Adds a note to the session's next result, if the session works in `place` and answers in time. That is a
    /// workspace, or the folder of a fork.
    pub async fn add_note(&self, place: &Path, note: &str) {
        with_timeout(self.request::<()>("tellModel", json!([place, note])), "send a note to a live session").await;
    }

    pub async fn call_tool(&self, tool: ToolCall) -> Result<ToolResult, ControlError> {
        self.request("tool", json!(tool)).await
    }
}

/// Waits for an optional request, and traces why if it fails. `action` is as for [`OrTrace::ok_or_trace`].
async fn with_timeout<T>(request: impl Future<Output = Result<T, ControlError>>, action: &str) -> Option<T> {
    tokio::time::timeout(QUERY_TIMEOUT, request).await.ok_or_trace(action)?.ok_or_trace(action)
}

/// Returns the description of each session that answers in time.
pub async fn describe_all(sockets: Vec<std::os::unix::net::UnixStream>) -> Vec<Info> {
    let mut sessions = Vec::new();
    for (session, _) in sockets.into_iter().flat_map(ControlClient::new) {
        sessions.extend(with_timeout(session.info(), "describe a live session").await);
    }
    sessions
}
