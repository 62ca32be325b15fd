//! The local end of the link, which carries the task's standard streams. The remote machine is not trusted.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use vmtool_base::shutdown::{self, Interrupted, SignalDeferral};
use vmtool_base::{output, terminal, text};
use vmtool_protocol::guest::TerminalEvent;
use vmtool_settings::RemoteSettings;
use vmtool_trace::OrTrace;

use super::Task;
use super::frames::{self, Frame, GREETING, VERSION, WINDOW};
use super::untrusted_text::{ErrorPrinter, TextFilter};

/// How long the remote end gets to greet us. It is long enough to type a password.
const GREETING_TIMEOUT: Duration = Duration::from_secs(120);
/// The most that a login script may print before the greeting.
const MAX_PREAMBLE: u64 = 64 << 10;
/// How long the transport gets to exit when it has no VM to shut down.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// A shell's exit code for a command whose reader has gone.
const BROKEN_PIPE: u8 = 141;
const OUR_VERSION: &str = env!("CARGO_PKG_VERSION");

/// Why a link could not be opened, or has ended early.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("cannot open the link")]
    Open(#[from] io::Error),
    /// `code` is the transport's exit code, if it has exited.
    #[error("vmtool did not answer on the remote machine ({cause})")]
    NoGreeting { code: Option<i32>, cause: String },
    #[error(
        "the versions do not match: the remote machine's vmtool is {0}, and this one is {OUR_VERSION} (link {VERSION}); install the same version on both machines"
    )]
    Mismatch(String),
    #[error("the link {0} was lost: {1}. The remote machine stops its VM, so what was running may not have finished")]
    Lost(String, String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

/// A connection to the standard input and output of `vmtool __far` on another machine. Dropping it closes it.
pub struct Transport {
    /// The words that follow "the link" in a message.
    pub name: String,
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// Completes when the connection has ended, with the remote command's exit code if that is known.
    pub exit: Pin<Box<dyn Future<Output = Option<i32>> + Send>>,
}

/// A connection to a remote vmtool that has greeted us, and is waiting for its task.
pub struct Link {
    transport: Transport,
    outgoing: mpsc::Receiver<Frame>,
    handle: Arc<LinkHandle>,
    /// Set for a command, whose standard error passes unchanged, as it does without a link. Otherwise it is made safe to print.
    has_raw_errors: bool,
    output_filter: Option<TextFilter>,
    /// Set if the task has a VM. A signal then closes the link, and the VM's shutdown is waited for.
    deferral: Option<SignalDeferral>,
}

/// Follows and controls a link while it is being relayed.
pub struct LinkHandle {
    outbox: mpsc::Sender<Frame>,
    /// No input is read until this is cancelled, which for a task without a terminal it is from the start.
    ready: CancellationToken,
    stops: Notify,
    closing: CancellationToken,
    has_been_active: AtomicBool,
}

impl LinkHandle {
    /// Waits until the user's terminal can be handed to the program.
    pub async fn terminal_ready(&self) {
        self.ready.cancelled().await;
    }

    pub async fn send_terminal_event(&self, event: TerminalEvent) {
        // This fails only if the link is lost, which the relay reports.
        self.outbox.send(Frame::Terminal(event)).await.ok();
    }

    /// Waits until the program stops, as by Ctrl+Z.
    pub async fn next_stop(&self) {
        self.stops.notified().await;
    }

    /// Ends the task early. The relay then fails as if the link had been lost.
    pub fn close(&self) {
        self.closing.cancel();
    }

    /// Whether the remote end has sent more than keepalives since the last call.
    pub fn take_activity(&self) -> bool {
        self.has_been_active.swap(false, Ordering::Relaxed)
    }
}

impl Link {
    /// Waits for the greeting. Nothing is sent until the remote end has shown that it is a vmtool that speaks our version
    /// of the link.
    pub async fn open(transport: Transport, remote: &RemoteSettings, task: Task) -> Result<Self, LinkError> {
        let mut reader = BufReader::new(transport.reader);
        match tokio::time::timeout(GREETING_TIMEOUT, read_greeting(&mut reader)).await {
            Ok(Some((link, _))) if link == VERSION => {}
            Ok(Some((link, version))) => return Err(LinkError::Mismatch(format!("{version} (link {link})"))),
            Ok(None) => {
                let code = tokio::time::timeout(EXIT_TIMEOUT, transport.exit).await.ok().flatten();
                let cause =
                    code.map_or("the reply did not come from vmtool".to_owned(), |code| format!("exit code {code}"));
                return Err(LinkError::NoGreeting { code, cause });
            }
            Err(_) => {
                let cause = format!("no reply within {} seconds", GREETING_TIMEOUT.as_secs());
                return Err(LinkError::NoGreeting { code: None, cause });
            }
        }
        tracing::debug!("the remote end has greeted us");
        let (outbox, outgoing) = mpsc::channel(4);
        let start = serde_json::to_vec(&(remote.request(), &task)).map_err(io::Error::other)?;
        outbox.try_send(Frame::Start(start)).map_err(io::Error::other)?;
        let handle = LinkHandle {
            outbox,
            ready: CancellationToken::new(),
            stops: Notify::new(),
            closing: CancellationToken::new(),
            has_been_active: AtomicBool::new(false),
        };
        if !matches!(&task, Task::Interactive(interactive) if interactive.size.is_some()) {
            handle.ready.cancel();
        }
        Ok(Self {
            transport: Transport { reader: Box::new(reader), ..transport },
            outgoing,
            handle: Arc::new(handle),
            has_raw_errors: task.is_command(),
            output_filter: None,
            deferral: task.has_vm().then(shutdown::defer_signals).transpose()?,
        })
    }

    pub fn handle(&self) -> Arc<LinkHandle> {
        self.handle.clone()
    }

    /// Has the control characters removed from the task's standard output.
    pub fn with_printable_output(self) -> Self {
        Self { output_filter: Some(TextFilter::default()), ..self }
    }

    /// Runs the task on these streams, and returns its exit code.
    pub async fn relay(
        self,
        input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> Result<u8, LinkError> {
        let Self { transport, outgoing, handle, has_raw_errors, mut output_filter, deferral } = self;
        let Transport { name, mut reader, writer, exit } = transport;
        let window = Semaphore::new(WINDOW);
        // A failed write does not end the relay, because what can still be read says why it failed.
        let send = async {
            let ((), written) = tokio::join!(send_input(input, &window, &handle), frames::write_all(outgoing, writer));
            written.ok_or_trace("write to the link");
            std::future::pending().await
        };
        let receive = async {
            let mut error_printer = ErrorPrinter::default();
            loop {
                match frames::read(&mut reader, || false).await? {
                    Frame::StdinAck if window.available_permits() < WINDOW => window.add_permits(1),
                    Frame::Stdout(bytes) => {
                        let filtered = output_filter.as_mut().map(|filter| filter.printable(&bytes).into_bytes());
                        if output.write_all(&filtered.unwrap_or(bytes)).await.and(output.flush().await).is_err() {
                            return Ok(None);
                        }
                    }
                    // While a program has the terminal, its own errors are part of its output, and these are vmtool's.
                    Frame::Stderr(bytes) if has_raw_errors && !terminal::is_raw(io::stderr()) => {
                        let mut errors = output::stderr();
                        // `output` records a failure, and fails the command in the end.
                        errors.write_all(&bytes).await.and(errors.flush().await).ok();
                    }
                    Frame::Stderr(bytes) => error_printer.print(&bytes),
                    Frame::TerminalReady => handle.ready.cancel(),
                    Frame::ProgramStopped => handle.stops.notify_one(),
                    Frame::Exit(code) => return Ok(Some(code)),
                    _ => return Err(frames::garbled()),
                }
                handle.has_been_active.store(true, Ordering::Relaxed);
            }
        };
        // `Ok(None)` means that we end the task, by closing the link: our output has closed, or we were told to stop. A task
        // without a VM goes on after a signal, since it may be the download that saves a session's work.
        let result: io::Result<Option<u8>> = tokio::select! {
            result = receive => result,
            never = send => never,
            () = handle.closing.cancelled() => Ok(None),
            () = shutdown::requested(), if deferral.is_some() => Ok(None),
        };
        drop((reader, output));
        let is_stopping_vm = deferral.is_some() && matches!(result, Ok(None));
        let timeout = if is_stopping_vm { shutdown::DEADLINE } else { EXIT_TIMEOUT };
        tokio::time::timeout(timeout, exit).await.ok_or_trace("wait for the transport to end");
        if deferral.is_some() {
            shutdown::check()?;
        }
        match result {
            Ok(None) if handle.closing.is_cancelled() => Err(LinkError::Lost(name, "it has been closed".to_owned())),
            Ok(code) => Ok(code.unwrap_or(BROKEN_PIPE)),
            Err(cause) => Err(LinkError::Lost(name, cause.to_string())),
        }
    }
}

/// Sends the task's input, as far as the window allows, until it ends or the link is lost.
async fn send_input(mut input: impl AsyncRead + Unpin, window: &Semaphore, handle: &LinkHandle) {
    handle.ready.cancelled().await;
    while let Ok(permit) = window.acquire().await {
        // The remote end's acknowledgement gives it back.
        permit.forget();
        let chunk = frames::next_chunk(&mut input).await;
        let is_last = chunk.is_empty();
        if handle.outbox.send(Frame::Stdin(chunk)).await.is_err() || is_last {
            return;
        }
    }
}

/// Skips to the greeting, and returns the versions of the link and of the remote vmtool.
async fn read_greeting(reader: impl AsyncBufRead + Unpin) -> Option<(String, String)> {
    let mut lines = reader.take(MAX_PREAMBLE).split(b'\n');
    loop {
        let line = String::from_utf8_lossy(&lines.next_segment().await.ok()??).into_owned();
        if let Some((link, version)) = line.strip_prefix(GREETING).and_then(|rest| rest.split_once(' ')) {
            return Some((text::excerpt(link), text::excerpt(version)));
        }
    }
}
