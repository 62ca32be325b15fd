//! The client of a live session's [control socket](super::control).

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use jsonrpsee::core::ClientError;
use jsonrpsee::core::client::ClientT;
use jsonrpsee::rpc_params;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use vmtool_confine::passing;
use vmtool_protocol::client::{self, Client};
use vmtool_protocol::guest::TerminalEvent;
use vmtool_protocol::session::{AllowHost, Info};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::tool::{ToolCall, ToolResult};
use vmtool_sandbox::session::{Command, Outcome};

/// A session that is stopped, as by Ctrl+Z, is left out and does not hold us up.
const SESSION_PATIENCE: Duration = Duration::from_secs(5);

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
pub struct Attached(Client);

impl Attached {
    /// Also returns our ends of the standard input, output and error of the command that it may run.
    pub fn new(socket: std::os::unix::net::UnixStream) -> Result<(Self, [UnixStream; 3]), ControlError> {
        let pair = std::os::unix::net::UnixStream::pair;
        let (stdin, stdout, stderr) = (pair()?, pair()?, pair()?);
        passing::send(&socket, &[0], &[stdin.1.as_fd(), stdout.1.as_fd(), stderr.1.as_fd()])?;
        Ok((
            Self(client::connect(into_tokio(socket)?)),
            [into_tokio(stdin.0)?, into_tokio(stdout.0)?, into_tokio(stderr.0)?],
        ))
    }

    async fn request<T: serde::de::DeserializeOwned>(&self, method: &str, parameter: Value) -> Result<T, ControlError> {
        self.0.request(method, rpc_params![parameter]).await.map_err(|error| match error {
            ClientError::Call(failure) => ControlError::Failed(failure.message().to_owned()),
            _ => ControlError::Ended,
        })
    }

    pub async fn info(&self) -> Result<Info, ControlError> {
        self.request("info", Value::Null).await
    }

    pub async fn run(&self, command: Command) -> Result<Outcome, ControlError> {
        self.request("run", json!(command)).await
    }

    pub async fn tell_terminal(&self, event: TerminalEvent) -> Result<(), ControlError> {
        self.request("tellTerminal", json!(event)).await
    }

    /// Returns when the command in the terminal stops, and else never.
    pub async fn next_stop(&self) {
        if !matches!(self.request("awaitStop", Value::Null).await, Ok(true)) {
            std::future::pending().await
        }
    }

    pub async fn allow_host(&self, word: AllowHost) -> Result<(), ControlError> {
        self.request("allowHost", json!(word)).await
    }

    /// With its next result, if the session is of `workspace` and can be reached.
    pub async fn tell_model(&self, workspace: &Path, note: &str) {
        tokio::time::timeout(SESSION_PATIENCE, self.request::<()>("tellModel", json!([workspace, note]))).await.ok();
    }

    pub async fn call_tool(&self, tool: ToolCall) -> Result<ToolResult, ControlError> {
        self.request("tool", json!(tool)).await
    }
}

pub async fn describe_all(sockets: Vec<std::os::unix::net::UnixStream>) -> Vec<Info> {
    let mut sessions = Vec::new();
    for (session, _) in sockets.into_iter().flat_map(Attached::new) {
        sessions.extend(tokio::time::timeout(SESSION_PATIENCE, session.info()).await.ok().and_then(Result::ok));
    }
    sessions
}
