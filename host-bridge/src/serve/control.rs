//! A live session's control socket, through which the same user's other commands use its VM.
//!
//! A client first passes three sockets for a command's standard streams, then speaks JSON-RPC. Both ends are vmtool.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jsonrpsee::RpcModule;
use jsonrpsee::core::client::ClientT;
use jsonrpsee::core::{ClientError, RpcResult};
use jsonrpsee::rpc_params;
use serde_json::{Value, json};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;
use vmtool_protocol::client::{self, Client};
use vmtool_protocol::server::{self, Outbox, failure};
use vmtool_protocol::session::{AllowHost, Info};
use vmtool_protocol::tool::{ToolCall, ToolResult};
use vmtool_vmm::passing;

use super::calls::Calls;
use super::registry::Registry;
use crate::session::{Command, Outcome, Session, Stdio};
use crate::vm::into_tokio;

/// A session that is stopped, as by Ctrl+Z, is left out and does not hold us up.
const SESSION_PATIENCE: Duration = Duration::from_secs(5);

pub async fn accept_all(listener: UnixListener, session: Arc<Session>) {
    while let Ok((socket, _)) = listener.accept().await {
        if socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
            tokio::spawn(serve_client(socket, session.clone()));
        }
    }
}

async fn serve_client(socket: UnixStream, session: Arc<Session>) -> io::Result<()> {
    let streams: [OwnedFd; 3] = socket.async_io(Interest::READABLE, || passing::receive(&socket, &mut [0])).await?;
    let [stdin, stdout, stderr] = streams.map(|stream| into_tokio(stream.into()));
    let stdio = Mutex::new(Some(Stdio {
        stdin: Some(Box::new(stdin?)),
        stdout: Box::new(stdout?),
        stderr: Some(Box::new(stderr?)),
    }));

    let connection = CancellationToken::new();
    let mut module = RpcModule::new(Calls::new(session, connection.clone()));
    let stdio = Arc::new(stdio);
    let run = move |command: RpcResult<Command>, calls: Arc<Calls>| {
        let stdio = stdio.lock().ok().and_then(|mut stdio| stdio.take());
        async move {
            let (command, stdio) = (command?, stdio.ok_or_else(|| failure("a connection runs one command"))?);
            let session = &calls.session;
            calls
                .serve(|cancel| async move { session.run(command, stdio, &cancel).await })
                .await
                .map(|outcome| json!(outcome))
        }
    };
    module.register_async_method("run", move |params, calls, _| run(params.one(), calls)).map_err(io::Error::other)?;
    module
        .register_async_method("info", |_, calls, _| async move { json!(calls.session.info().await) })
        .map_err(io::Error::other)?;
    let tool = |tool: RpcResult<ToolCall>, calls: Arc<Calls>| async move {
        let (tool, session) = (tool?, &calls.session);
        calls.serve(|cancel| async move { session.call_tool(tool, None, &cancel).await }).await
    };
    module
        .register_async_method("tool", move |params, calls, _| tool(params.one(), calls))
        .map_err(io::Error::other)?;
    module
        .register_method("allowHost", |params, calls, _| calls.allow_host(params.one()?))
        .map_err(io::Error::other)?;
    let tell_model = |(workspace, note): (PathBuf, String), session: &Session| {
        if workspace == session.settings.workspace {
            session.journalling.tell_model(note);
        }
    };
    module
        .register_method("tellModel", move |params, calls, _| params.one().map(|told| tell_model(told, &calls.session)))
        .map_err(io::Error::other)?;

    let (reader, writer) = socket.into_split();
    let running = server::serve(module, reader, Outbox::start(writer).0).await;
    connection.cancel();
    running.join_all().await;
    Ok(())
}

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

pub async fn describe_all(registry: &Registry) -> Vec<Info> {
    let mut sessions = Vec::new();
    for (session, _) in registry.live_sessions().into_iter().flat_map(Attached::new) {
        sessions.extend(tokio::time::timeout(SESSION_PATIENCE, session.info()).await.ok().and_then(Result::ok));
    }
    sessions
}
