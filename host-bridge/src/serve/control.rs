//! A live session's control socket, through which the same user's other commands use its VM.
//!
//! A client first passes three sockets for a command's standard streams, then speaks JSON-RPC. Both ends are vmtool.

use std::error::Error;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use jsonrpsee::RpcModule;
use jsonrpsee::core::client::ClientT;
use jsonrpsee::core::{ClientError, RegisterMethodError, RpcResult};
use jsonrpsee::rpc_params;
use serde_json::{Value, json};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::client::{self, Client};
use vmtool_protocol::guest::TerminalEvent;
use vmtool_protocol::server::{self, Outbox, failure};
use vmtool_protocol::session::{AllowHost, Info};
use vmtool_protocol::tool::{ToolCall, ToolResult};
use vmtool_vmm::passing;

use super::calls::Calls;
use super::registry::{Registration, Registry};
use crate::session::{Command, Outcome, Session, Stdio, TerminalLink};
use crate::vm::into_tokio;

/// A session that is stopped, as by Ctrl+Z, is left out and does not hold us up.
const SESSION_PATIENCE: Duration = Duration::from_secs(5);

/// Makes the session a live one until the registration is dropped. Its clients are served while the future is polled.
pub fn listen(session: Arc<Session>) -> Result<(impl Future<Output = ()>, Registration), Box<dyn Error>> {
    let (listener, registration) = Registry::open(&session.settings.user)?.register(&session.id)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let accepting = async move {
        let mut clients = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            while clients.try_join_next().is_some() {}
            if socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
                clients.spawn(serve_client(socket, session.clone()));
            }
        }
        clients.detach_all();
    };
    Ok((accepting, registration))
}

async fn serve_client(socket: UnixStream, session: Arc<Session>) -> io::Result<()> {
    let streams: [OwnedFd; 3] = socket.async_io(Interest::READABLE, || passing::receive(&socket, &mut [0])).await?;
    let [stdin, stdout, stderr] = streams.map(|stream| into_tokio(stream.into()));
    let stdio = Mutex::new(Some(Stdio {
        stdin: Some(Box::new(stdin?)),
        stdout: Box::new(stdout?),
        stderr: Some(Box::new(stderr?)),
        terminal: None,
    }));

    let connection = CancellationToken::new();
    let mut module = RpcModule::new(Calls::new(session, connection.clone()));
    let stdio = Arc::new(stdio);
    let terminal = register_terminal(&mut module).map_err(io::Error::other)?;
    let run = move |command: RpcResult<Command>, calls: Arc<Calls>| {
        let stdio = stdio.lock().ok().and_then(|mut stdio| stdio.take());
        let stdio = stdio.map(|stdio| Stdio { terminal: terminal.get().cloned(), ..stdio });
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

/// A client that tells a window's size before it runs its command gets a terminal.
fn register_terminal(module: &mut RpcModule<Calls>) -> Result<Arc<OnceLock<Arc<TerminalLink>>>, RegisterMethodError> {
    let terminal = Arc::<OnceLock<Arc<TerminalLink>>>::default();
    let (to_tell, to_await) = (terminal.clone(), terminal.clone());
    module.register_method("tellTerminal", move |params, _, _| -> RpcResult<()> {
        let event = params.one()?;
        if let TerminalEvent::Resized(size) = event {
            to_tell.get_or_init(|| TerminalLink::new(size).into());
        }
        to_tell.get().inspect(|terminal| terminal.tell(event));
        Ok(())
    })?;
    module.register_async_method("awaitStop", move |_, calls, _| {
        let terminal = to_await.get().cloned();
        async move { calls.connection.run_until_cancelled(terminal?.next_stop()).await.map(|()| true) }
    })?;
    Ok(terminal)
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

pub async fn describe_all(registry: &Registry) -> Vec<Info> {
    let mut sessions = Vec::new();
    for (session, _) in registry.live_sessions().into_iter().flat_map(Attached::new) {
        sessions.extend(tokio::time::timeout(SESSION_PATIENCE, session.info()).await.ok().and_then(Result::ok));
    }
    sessions
}
