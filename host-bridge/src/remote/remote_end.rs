//! The remote end of the link. It runs one task with new standard streams, carries those in frames, and stops the task
//! if the link is lost.

use std::cell::Cell;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use vmtool_base::shutdown;
use vmtool_protocol::guest::TerminalEvent;
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::RemoteRequest;
use vmtool_trace::OrTrace;

use super::Task;
use super::frames::{self, Frame, GREETING, VERSION};

/// How long a transfer gets to remove its partial file after the link is lost.
const TRANSFER_CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(3);
/// The stack of the task's thread, which is as large as a main thread's.
const STACK_SIZE: usize = 8 << 20;
const OUR_VERSION: &str = env!("CARGO_PKG_VERSION");

/// The content of the start frame, or a message that says why it cannot be understood.
pub type StartRequest = Result<(RemoteRequest, Task), String>;

/// The user's terminal at the other end of the link. Its bytes travel on the task's standard streams.
pub struct LinkedTerminal {
    pub events: mpsc::UnboundedReceiver<TerminalEvent>,
    pub control: TerminalControl,
}

/// Tells the local end what to do with the user's terminal.
pub struct TerminalControl(mpsc::UnboundedSender<Frame>);

impl TerminalControl {
    /// Has the terminal handed to the program.
    pub fn report_ready(&self) {
        // This fails only if the link is lost, which stops the task.
        self.0.send(Frame::TerminalReady).ok();
    }

    /// Has the terminal handed back to the user's shell, because the program has stopped.
    pub fn report_stop(&self) {
        self.0.send(Frame::ProgramStopped).ok();
    }
}

/// Serves the link on this process's standard input and output. `work` runs the task on a thread of its own, and returns
/// its exit code.
pub async fn serve(work: impl FnOnce(StartRequest, LinkedTerminal) -> u8 + Send + 'static) -> io::Result<()> {
    // The link gets its own descriptors, because the task's streams are about to take the standard ones.
    let mut reader = BufReader::with_capacity(256 << 10, duplicate(io::stdin().as_fd())?);
    let mut writer = duplicate(io::stdout().as_fd())?;
    // containerd ends a command's input as soon as either of its outputs is closed.
    let _original_stderr = io::stderr().as_fd().try_clone_to_owned()?;
    // The first line break ends whatever a login script has printed.
    writer.write_all(format!("\n{GREETING}{VERSION} {OUR_VERSION}\n").as_bytes()).await?;
    writer.flush().await?;
    let start = read_start(&mut reader).await?;
    let is_command = start.as_ref().is_ok_and(|(_, task)| task.is_command());
    let is_transfer = matches!(start, Ok((_, Task::Transfer(_))));

    let (event_sender, events) = mpsc::unbounded_channel();
    let (control, mut terminal_frames) = mpsc::unbounded_channel();
    let terminal = LinkedTerminal { events, control: TerminalControl(control) };
    let is_local_end_stopped = Cell::new(false);
    let (streams, mut exit_code) = spawn_task(move || work(start, terminal))?;
    let to_close_on_loss = streams.try_clone()?;
    let mut stdin = into_tokio(streams.stdin)?;
    let stdout = into_tokio(streams.stdout)?;
    let stderr = into_tokio(streams.stderr)?;

    let (outbox, outgoing) = mpsc::channel(4);
    // The link's window bounds this queue.
    let (input_sender, input_chunks) = mpsc::unbounded_channel();
    let run_task = async {
        // The outbox moves in here, so that the writer ends after the exit code.
        let outbox = outbox;
        let send_both = async {
            tokio::join!(send_output(stdout, Frame::Stdout, &outbox), send_output(stderr, Frame::Stderr, &outbox))
        };
        let send_terminal_frames = async {
            while let Some(frame) = terminal_frames.recv().await {
                is_local_end_stopped.set(matches!(frame, Frame::ProgramStopped));
                // This fails only if the link is lost, which the writer reports.
                outbox.send(frame).await.ok();
            }
            std::future::pending().await
        };
        tokio::select! {
            _ = send_both => {}
            () = send_terminal_frames => {}
            () = feed_input(input_chunks, &mut stdin, &outbox) => {}
        }
        let code = (&mut exit_code).await.map_err(io::Error::other)?;
        outbox.send(Frame::Exit(code)).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    };
    let receive_input = async {
        // A send fails only when the task has ended, and takes nothing more.
        loop {
            match frames::read(&mut reader, || is_local_end_stopped.get()).await {
                Ok(Frame::Stdin(chunk)) => input_sender.send(chunk).ok(),
                Ok(Frame::Terminal(event)) => {
                    if matches!(event, TerminalEvent::Continued) {
                        is_local_end_stopped.set(false);
                    }
                    event_sender.send(event).ok()
                }
                _ => return,
            };
        }
    };
    let has_finished = tokio::select! {
        sent = async { tokio::try_join!(run_task, frames::write_all(outgoing, writer)) } => sent.is_ok(),
        () = receive_input => false,
    };

    if !has_finished && !exit_code.is_terminated() {
        shutdown::request();
        // A command's input stays open, so that it does not take a lost link for the end of that input and carry on.
        if !is_command {
            to_close_on_loss.stdin.shutdown(Shutdown::Both)?;
        }
        to_close_on_loss.stdout.shutdown(Shutdown::Both)?;
        to_close_on_loss.stderr.shutdown(Shutdown::Both)?;
        let timeout = if is_transfer { TRANSFER_CLEAN_UP_TIMEOUT } else { shutdown::DEADLINE };
        tokio::time::timeout(timeout, exit_code).await.ok_or_trace("wait for the task to stop");
    }
    Ok(())
}

fn duplicate(stream: BorrowedFd<'_>) -> io::Result<tokio::fs::File> {
    Ok(tokio::fs::File::from_std(stream.try_clone_to_owned()?.into()))
}

async fn read_start(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<StartRequest> {
    let Frame::Start(json) = frames::read(reader, || false).await? else { return Err(frames::garbled()) };
    Ok(serde_json::from_slice(&json).map_err(|error| {
        format!(
            "the versions do not match: the remote machine's vmtool, {OUR_VERSION}, does not understand the request \
            ({error}); install the same version on both machines"
        )
    }))
}

/// Our ends of the task's standard streams.
struct TaskStreams {
    stdin: UnixStream,
    stdout: UnixStream,
    stderr: UnixStream,
}

impl TaskStreams {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { stdin: self.stdin.try_clone()?, stdout: self.stdout.try_clone()?, stderr: self.stderr.try_clone()? })
    }
}

/// Replaces this process's standard streams with sockets, and starts `work` on a thread. Returns the other ends of those
/// sockets, and the receiver of the exit code, which fails if `work` panics.
fn spawn_task(work: impl FnOnce() -> u8 + Send + 'static) -> io::Result<(TaskStreams, oneshot::Receiver<u8>)> {
    let (stdin, tasks_stdin) = UnixStream::pair()?;
    let (stdout, tasks_stdout) = UnixStream::pair()?;
    let (stderr, tasks_stderr) = UnixStream::pair()?;
    rustix::stdio::dup2_stdin(&tasks_stdin)?;
    rustix::stdio::dup2_stdout(&tasks_stdout)?;
    rustix::stdio::dup2_stderr(&tasks_stderr)?;
    let (code_sender, exit_code) = oneshot::channel();
    std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // Closing would not end the streams, because helper processes hold copies of them.
        for stream in [tasks_stdout, tasks_stderr] {
            stream.shutdown(Shutdown::Write).ok_or_trace("end the task's output");
        }
        if let Ok(code) = result {
            // The receiver has gone if the link was lost and the wait has timed out.
            code_sender.send(code).ok();
        }
    })?;
    Ok((TaskStreams { stdin, stdout, stderr }, exit_code))
}

/// Writes each chunk to the task's input and acknowledges it, until an empty chunk ends the input. It never returns.
async fn feed_input(
    mut chunks: mpsc::UnboundedReceiver<Vec<u8>>,
    stdin: &mut tokio::net::UnixStream,
    outbox: &mpsc::Sender<Frame>,
) {
    while let Some(chunk) = chunks.recv().await.filter(|chunk| !chunk.is_empty()) {
        stdin.write_all(&chunk).await.ok_or_trace("write to the task's input");
        // This fails only if the link is lost, which the writer reports.
        outbox.send(Frame::StdinAck).await.ok();
    }
    stdin.shutdown().await.ok_or_trace("end the task's input");
    std::future::pending().await
}

/// Sends one of the task's output streams in frames, until it ends or the link is lost.
async fn send_output(mut stream: impl AsyncRead + Unpin, wrap: fn(Vec<u8>) -> Frame, outbox: &mpsc::Sender<Frame>) {
    loop {
        let chunk = frames::next_chunk(&mut stream).await;
        if chunk.is_empty() || outbox.send(wrap(chunk)).await.is_err() {
            return;
        }
    }
}
