//! The far end of the link. It gives its task new standard streams, and stops it when the link is lost.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use vmtool_base::shutdown;
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::RemoteRequest;

use super::Task;
use super::frames::{self, Frame, GREETING, VERSION};

/// For a transfer whose streams have closed to remove its partial file.
const TRANSFER_CLEAN_UP: Duration = Duration::from_secs(3);
/// As much as a main thread has.
const STACK: usize = 8 << 20;

/// `work` runs on a thread of its own, and gives the exit code. It is told if the orders cannot be understood.
pub async fn attend(work: impl FnOnce(Result<(RemoteRequest, Task), String>) -> u8 + Send + 'static) -> io::Result<()> {
    let copy = |stream: BorrowedFd<'_>| stream.try_clone_to_owned().map(|copy| tokio::fs::File::from_std(copy.into()));
    let (mut reader, writer) =
        (BufReader::with_capacity(256 << 10, copy(io::stdin().as_fd())?), copy(io::stdout().as_fd())?);
    let ours = env!("CARGO_PKG_VERSION");
    // On a line of its own, whatever a login script has printed.
    writeln!(io::stdout(), "\n{GREETING}{VERSION} {ours}")?;
    let Frame::Start(start) = frames::read(&mut reader).await? else { return Err(frames::garbled()) };
    let start: Result<(RemoteRequest, Task), _> = serde_json::from_slice(&start);
    let is_command = matches!(start, Ok((_, Task::Exec(_))));
    let last_steps = if matches!(start, Ok((_, Task::Transfer(_)))) { TRANSFER_CLEAN_UP } else { shutdown::DEADLINE };
    let start = start.map_err(|error| format!("the versions do not match: the far side's vmtool, {ours}, cannot follow its orders ({error}); install the same on both"));

    let (input, output, errors) = (UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?);
    rustix::stdio::dup2_stdin(&input.1)?;
    rustix::stdio::dup2_stdout(&output.1)?;
    rustix::stdio::dup2_stderr(&errors.1)?;
    let (ended, mut code) = oneshot::channel();
    let cuttable = [input.0.try_clone()?, output.0.try_clone()?, errors.0.try_clone()?];
    std::thread::Builder::new().stack_size(STACK).spawn(move || {
        let code = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(start)));
        // Closing would not do, as helpers have copies.
        output.1.shutdown(Shutdown::Write).and(errors.1.shutdown(Shutdown::Write)).ok();
        code.map(|code| ended.send(code))
    })?;

    let ((outbox, waiting), (chunks, mut waiting_chunks)) = (mpsc::channel(4), mpsc::unbounded_channel::<Vec<u8>>());
    let (mut input, output, errors) = (into_tokio(input.0)?, into_tokio(output.0)?, into_tokio(errors.0)?);
    let feed = async |outbox: &mpsc::Sender<Frame>| {
        while let Some(chunk) = waiting_chunks.recv().await.filter(|chunk| !chunk.is_empty()) {
            input.write_all(&chunk).await.ok();
            outbox.send(Frame::Taken).await.ok();
        }
        input.shutdown().await.ok();
        std::future::pending::<()>().await;
    };
    let report = async {
        let (outbox, mut feed) = (outbox, feed);
        tokio::select! {
            _ = async { tokio::join!(carry(output, Frame::Output, &outbox), carry(errors, Frame::Errors, &outbox)) } => {}
            () = feed(&outbox) => {}
        }
        outbox
            .send(Frame::Exit((&mut code).await.map_err(io::Error::other)?))
            .await
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    };
    let listen = async {
        while let Ok(Frame::Input(chunk)) = frames::read(&mut reader).await {
            chunks.send(chunk).ok();
        }
    };
    let is_done = tokio::select! {
        sent = async { tokio::try_join!(report, frames::write_all(waiting, writer)) } => sent.is_ok(),
        () = listen => false,
    };
    if !is_done && !code.is_terminated() {
        shutdown::request();
        // A command must not take a lost link for the end of its input, which is the first stream.
        cuttable.iter().skip(is_command.into()).try_for_each(|stream| stream.shutdown(Shutdown::Both))?;
        tokio::time::timeout(last_steps, code).await.ok();
    }
    Ok(())
}

async fn carry(mut stream: impl AsyncRead + Unpin, wrap: fn(Vec<u8>) -> Frame, outbox: &mpsc::Sender<Frame>) {
    loop {
        let chunk = frames::next_chunk(&mut stream).await;
        if chunk.is_empty() || outbox.send(wrap(chunk)).await.is_err() {
            return;
        }
    }
}
