//! A live session's control socket, through which the same user's other commands use its VM.
//!
//! A client first passes three sockets for a command's standard streams, then speaks JSON-RPC. Both ends are vmtool.

use std::error::Error;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use jsonrpsee::RpcModule;
use jsonrpsee::core::{RegisterMethodError, RpcResult};
use serde_json::json;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use vmtool_base::task::blocking;
use vmtool_confine::passing;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::TerminalEvent;
use vmtool_protocol::server::{self, Outbox};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::note::Note;
use vmtool_sandbox::session::{Command, Session, Stdio, TerminalLink};

use super::calls::Calls;
use super::registry::{Registration, Registry};

/// An error of `accept`, such as a lack of descriptors, usually passes, and the client stays queued meanwhile.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Makes the session a live one until the registration is dropped. Its clients are served while the future is polled.
pub async fn listen(session: Arc<Session>) -> Result<(impl Future<Output = ()>, Registration), Box<dyn Error>> {
    let (listener, registration) = {
        let session = session.clone();
        blocking(move || Registry::open(session.settings().user())?.register(session.id())).await?
    };
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let accepting = async move {
        let mut clients = JoinSet::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            while clients.try_join_next().is_some() {}
            if socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
                clients.spawn(serve_client(socket, session.clone()));
            }
        }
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
            let (command, stdio) =
                (command?, stdio.ok_or_else(|| failure(ErrorKind::InvalidRequest, "a connection runs one command"))?);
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
        calls.serve(|cancel| async move { session.call_tool(tool, &cancel).await }).await
    };
    module
        .register_async_method("tool", move |params, calls, _| tool(params.one(), calls))
        .map_err(io::Error::other)?;
    module
        .register_async_method("allowHost", |params, calls, _| async move { calls.allow_host(params.one()?).await })
        .map_err(io::Error::other)?;
    let tell_model = |(workspace, note): (PathBuf, String), session: &Session| {
        if workspace == session.settings().workspace() {
            session.tell_model(Note::Forwarded(note));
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
