//! A live session's control socket, through which the same user's other commands use its VM.
//!
//! A client first passes three sockets for a command's standard streams, and then speaks JSON-RPC. Both ends are
//! vmtool, but they may be of different releases, so the methods must keep their names and forms.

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
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_confine::fd_passing;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::TerminalEvent;
use vmtool_protocol::server::{self, Outbox};
use vmtool_protocol::session::{Publish, Published};
use vmtool_protocol::socket::into_tokio;
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::note::Note;
use vmtool_sandbox::session::{CommandRequest, CommandStdio, Session, TerminalChannel};
use vmtool_settings::Settings;
use vmtool_settings::workdir::Caller;
use vmtool_store::fork::ForkStore;
use vmtool_trace::OrTrace;

use super::context::RpcContext;
use super::registry::{Registration, Registry};

/// The pause after an error of `accept`. One such as a lack of descriptors usually passes, and the client stays queued.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Makes the session a live one until the registration is dropped. Its clients are served while the returned future is
/// polled.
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
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            while clients.try_join_next().is_some() {}
            if socket.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
                let session = session.clone();
                clients.spawn(async move {
                    serve_client(socket, session).await.ok_or_trace("serve a client of the control socket")
                });
            }
        }
    };
    Ok((accepting, registration))
}

/// Serves one client until it disconnects, and then cancels its calls.
async fn serve_client(socket: UnixStream, session: Arc<Session>) -> io::Result<()> {
    let streams: [OwnedFd; 3] = socket.async_io(Interest::READABLE, || fd_passing::receive(&socket, &mut [0])).await?;
    let [stdin, stdout, stderr] = streams.map(|stream| into_tokio(stream.into()));
    let stdio = CommandStdio {
        stdin: Some(Box::new(stdin?)),
        stdout: Box::new(stdout?),
        stderr: Some(Box::new(stderr?)),
        terminal: None,
        signals: None,
    };
    let connection = CancellationToken::new();
    let module = methods(RpcContext::new(session, connection.clone()), stdio).map_err(io::Error::other)?;

    let (reader, writer) = socket.into_split();
    let running = server::serve(module, reader, Outbox::start(writer).0).await;
    connection.cancel();
    running.join_all().await;
    Ok(())
}

/// Returns the control socket's methods. The first `run` takes `stdio`.
fn methods(
    context: RpcContext,
    stdio: CommandStdio<Box<UnixStream>>,
) -> Result<RpcModule<RpcContext>, RegisterMethodError> {
    let mut module = RpcModule::new(context);
    let terminal = register_terminal(&mut module)?;
    let stdio = Arc::new(Mutex::new(Some(stdio)));
    module.register_async_method("run", move |params, context, _| {
        let stdio = lock(&stdio).take().map(|stdio| CommandStdio { terminal: terminal.get().cloned(), ..stdio });
        async move {
            let command: CommandRequest = params.one()?;
            let caller = if command.is_open_ended { Caller::Session } else { Caller::JoinedProgram };
            let stdio = stdio.ok_or_else(|| failure(ErrorKind::InvalidRequest, "a connection runs one command"))?;
            let session = &context.session;
            let outcome =
                context.serve(|cancel| async move { session.run(caller, command, stdio, &cancel).await }).await?;
            RpcResult::Ok(json!(outcome))
        }
    })?;
    // An earlier release would ignore a command's folder and user. It refuses this name instead.
    module.register_alias("runAs", "run")?;
    module.register_async_method("info", |_, context, _| async move { json!(context.session.info().await) })?;
    module.register_async_method("tool", |params, context, _| async move {
        let tool: ToolCall = params.one()?;
        let session = &context.session;
        context.serve(|cancel| async move { session.call_tool(Caller::JoinedProgram, tool, &cancel).await }).await
    })?;
    module.register_async_method("allowHost", |params, context, _| async move {
        context.allow_host(params.one()?).await
    })?;
    module.register_method("publish", |params, context, _| -> RpcResult<Published> {
        let Publish { port } = params.one()?;
        let wanted = port.parse().map_err(|why: String| failure(ErrorKind::InvalidRequest, why))?;
        context.session.network().ports.publish(wanted).map_err(|error| failure(ErrorKind::Other, error.to_string()))
    })?;
    module.register_method("tellModel", |params, context, _| -> RpcResult<()> {
        let (place, note): (PathBuf, String) = params.one()?;
        if place == place_of(context.session.settings()) {
            context.session.add_note(Note::Forwarded(note));
        }
        Ok(())
    })?;
    Ok(module)
}

/// Returns the folder that takes a session's changes: its fork's, or else the workspace.
fn place_of(settings: &Settings) -> PathBuf {
    match settings.fork() {
        Some(name) => ForkStore::of(settings.user(), settings.workspace()).folder_of(name),
        None => settings.workspace().to_owned(),
    }
}

/// Registers the methods for a terminal. A client gets one by sending a window size before it runs its command, which
/// fills the returned cell.
fn register_terminal(
    module: &mut RpcModule<RpcContext>,
) -> Result<Arc<OnceLock<Arc<TerminalChannel>>>, RegisterMethodError> {
    let terminal = Arc::<OnceLock<Arc<TerminalChannel>>>::default();
    let for_events = terminal.clone();
    module.register_method("tellTerminal", move |params, _, _| -> RpcResult<()> {
        let event = params.one()?;
        if let TerminalEvent::Resized(size) = event {
            for_events.get_or_init(|| TerminalChannel::new(size).into());
        }
        if let Some(terminal) = for_events.get() {
            terminal.send(event);
        }
        Ok(())
    })?;
    let for_stops = terminal.clone();
    // The answer is true at a stop, and null if there is no terminal or the client has gone.
    module.register_async_method("awaitStop", move |_, context, _| {
        let terminal = for_stops.get().cloned();
        async move { context.connection.run_until_cancelled(terminal?.next_stop()).await.map(|()| true) }
    })?;
    Ok(terminal)
}
