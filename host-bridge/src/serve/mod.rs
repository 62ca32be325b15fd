//! `vmtool serve`: one session as JSON-RPC on standard input and output, for as long as that input is open.

mod context;
pub mod control;
pub mod control_client;
mod files;
mod forks;
mod history;
mod journal;
mod methods;
mod params;
mod processes;
pub mod registry;
mod review;
mod streams;

use std::error::Error;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use vmtool_base::{output, shutdown, stdio_socket, text};
use vmtool_protocol::server::{self, Outbox};
use vmtool_protocol::session::Notice;
use vmtool_sandbox::session::Session;
use vmtool_settings::Settings;
use vmtool_trace::OrTrace;

use context::RpcContext;

/// How long calls in flight may go on once the input has ended and the VM is up.
const LAST_CALLS_TIMEOUT: Duration = Duration::from_secs(3);
/// How long they get to answer when they are then cancelled, and how long the last messages get to be written.
const WIND_DOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs the session until its input ends, its output closes or a shutdown is requested.
pub async fn serve(settings: Settings) -> Result<(), Box<dyn Error>> {
    let (outbox, writing) = Outbox::start(output::stdout());
    let (notices, mut waiting_notices) = mpsc::unbounded_channel();
    let notify = move |message: &str| {
        // The receiver goes only when the session has ended.
        notices.send(message.to_owned()).ok();
    };
    let session = Arc::new(Session::new(settings, Arc::new(notify)).await?);
    let _deferral = shutdown::defer_signals()?;
    let output_closed = output_closed()?;
    let (accepting, registration) = control::listen(session.clone()).await?;

    let mut background = tokio::task::JoinSet::new();
    background.spawn(accepting);
    let booting = session.clone();
    // If this fails, so will the first call, which tries again and can say why.
    let boot = tokio::spawn(async move {
        booting.ready().await.map_err(|error| text::describe(&error)).ok_or_trace("boot ahead of the first call")
    });
    let for_notices = outbox.clone();
    background.spawn(async move {
        while let Some(message) = waiting_notices.recv().await {
            for_notices.notify("notice", Notice { message }).await.ok_or_trace("send a notice to the client");
        }
    });

    let connection = CancellationToken::new();
    let context = RpcContext::new(session.clone(), connection.clone());
    let spawned = context.background.clone();
    let methods = methods::all(context, outbox.clone())?;
    let mut running = server::serve_until(methods, stdio_socket::stdin(), outbox, shutdown::requested()).await;
    let last_calls_timeout = async {
        boot.await.ok_or_trace("wait for the first boot");
        tokio::time::sleep(LAST_CALLS_TIMEOUT).await;
    };
    // A script that has piped its requests in still reads, so quick calls are answered even if the VM has yet to boot.
    tokio::select! {
        () = async { while running.join_next().await.is_some() {} } => {}
        () = last_calls_timeout => {}
        _ = output_closed => {}
        () = shutdown::requested() => {}
    }
    connection.cancel();
    spawned.close();
    let wind_down = async { tokio::join!(running.join_all(), spawned.wait()) };
    tokio::time::timeout(WIND_DOWN_TIMEOUT, wind_down).await.ok_or_trace("wait for the cancelled calls");
    session.end().await;
    background.shutdown().await;
    session.flush_audit_log().await;
    registration.remove().await;
    tokio::time::timeout(WIND_DOWN_TIMEOUT, writing).await.ok_or_trace("write the last messages");
    Ok(shutdown::check()?)
}

/// Returns a receiver that completes when nobody can read our output any more.
pub fn output_closed() -> io::Result<oneshot::Receiver<()>> {
    let (closed, receiver) = oneshot::channel();
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    std::thread::Builder::new().spawn(move || {
        // With no event asked for, only an error or a hang-up ends the wait.
        while rustix::event::poll(&mut [PollFd::new(&output, PollFlags::empty())], None).is_err() {}
        closed.send(())
    })?;
    Ok(receiver)
}
