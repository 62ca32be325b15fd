//! The local end of the link. It starts the transport, and carries the task's standard streams. The remote machine is
//! not trusted.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use vmtool_base::shutdown::{self, Interrupted, SignalDeferral};
use vmtool_base::task::blocking;
use vmtool_base::user::expand_home;
use vmtool_base::{helper, output, text};
use vmtool_settings::{BaseSettings, RemoteSettings, host_tools};
use vmtool_trace::OrTrace;

use super::Task;
use super::frames::{self, Frame, GREETING, VERSION, WINDOW};

/// How long the remote end gets to greet us. It is long enough to type a password.
const GREETING_TIMEOUT: Duration = Duration::from_secs(120);
/// The most that a login script may print before the greeting.
const MAX_PREAMBLE: u64 = 64 << 10;
/// How long the transport gets to exit when it has no VM to shut down.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for the end of the transport's standard error, which ssh's shared connection can keep open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(200);
/// A shell's exit code for a command whose reader has gone.
const BROKEN_PIPE: u8 = 141;
/// The exit code of a vmtool that does not know the `__far` argument.
const USAGE_ERROR: i32 = 125;
/// A shell's exit code for a command that it cannot find.
const COMMAND_NOT_FOUND: i32 = 127;
const OUR_VERSION: &str = env!("CARGO_PKG_VERSION");

/// Why a link could not be opened, or has ended early.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("--remote needs {0}, which is not on PATH or lies in the workspace; install it elsewhere")]
    NoProgram(String),
    #[error("cannot start the command of --remote")]
    Start(#[from] io::Error),
    #[error(
        "'{0}' did not reach vmtool ({1}); check that '{0} vmtool --version' works, with no login script in the way"
    )]
    Unreachable(String, String),
    #[error(
        "the remote machine has no vmtool on its PATH; install it there, or write --remote '{0} env PATH=FOLDER:/usr/bin:/bin'"
    )]
    NotInstalled(String),
    #[error(
        "the versions do not match: the remote machine's vmtool is {0}, and this one is {OUR_VERSION} (link {VERSION}); install the same version on both machines"
    )]
    Mismatch(String),
    #[error(
        "the link through '{0}' was lost: {1}. The remote machine stops its VM, so what was running may not have finished"
    )]
    Lost(String, String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

/// A connection to a remote vmtool that has greeted us, and is waiting for its task.
pub struct Link {
    transport: TransportProcess,
    reader: BufReader<ChildStdout>,
    writer: ChildStdin,
    /// The body of the start frame.
    start: Vec<u8>,
    /// Set for a command, whose standard error passes unchanged, as it does without a link. Otherwise it is made safe to print.
    has_raw_errors: bool,
    /// Set if the task has a VM, whose shutdown is waited for.
    deferral: Option<SignalDeferral>,
}

/// The process of the `--remote` command. It is killed when this is dropped.
struct TransportProcess {
    /// The command, for messages.
    name: String,
    child: Child,
    /// The task that shows its standard error to the user.
    stderr_copier: JoinHandle<()>,
}

impl TransportProcess {
    /// Waits up to `timeout` for it to exit, lets its last errors reach the user, and returns its exit code.
    async fn wait(&mut self, timeout: Duration) -> Option<i32> {
        let status = tokio::time::timeout(timeout, self.child.wait()).await;
        tokio::time::timeout(STDERR_TIMEOUT, &mut self.stderr_copier)
            .await
            .ok_or_trace("read the transport's last errors");
        status.ok()?.ok()?.code()
    }
}

impl Link {
    /// Starts the transport, and waits for the greeting. Nothing is sent until the remote end has shown that it is a vmtool
    /// that speaks our version of the link.
    pub async fn open(remote: Arc<RemoteSettings>, task: Task) -> Result<Self, LinkError> {
        let name = remote.transport().to_string();
        let (_, arguments) = remote.transport().program_and_arguments();
        let settings = remote.clone();
        let program =
            blocking(move || find_program(settings.transport().program_and_arguments().0, settings.local())).await?;
        let mut command = tokio::process::Command::from(helper::command(&program));
        command.args(arguments).args(["vmtool", helper::REMOTE_ROLE]).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((writer, reader), mut errors) = pipes.ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
        let stderr_copier = tokio::spawn(async move {
            while let chunk @ [_, ..] = &frames::next_chunk(&mut errors).await[..] {
                print_errors(chunk);
            }
        });
        let mut transport = TransportProcess { name: name.clone(), child, stderr_copier };
        let mut reader = BufReader::new(reader);
        match tokio::time::timeout(GREETING_TIMEOUT, read_greeting(&mut reader)).await {
            Ok(Some((link, _))) if link == VERSION => {}
            Ok(Some((link, version))) => return Err(LinkError::Mismatch(format!("{version} (link {link})"))),
            Ok(None) => {
                return Err(match transport.wait(EXIT_TIMEOUT).await {
                    Some(USAGE_ERROR) => LinkError::Mismatch("too old to support --remote".to_owned()),
                    Some(COMMAND_NOT_FOUND) => LinkError::NotInstalled(name),
                    Some(code) => LinkError::Unreachable(name, format!("exit code {code}")),
                    None => LinkError::Unreachable(name, "the reply did not come from vmtool".to_owned()),
                });
            }
            Err(_) => {
                return Err(LinkError::Unreachable(
                    name,
                    format!("no reply within {} seconds", GREETING_TIMEOUT.as_secs()),
                ));
            }
        }
        tracing::debug!("the remote end has greeted us");
        let start = serde_json::to_vec(&(remote.request(), &task)).map_err(io::Error::other)?;
        let deferral = if matches!(task, Task::Transfer(_)) { None } else { Some(shutdown::defer_signals()?) };
        Ok(Self { transport, reader, writer, start, has_raw_errors: matches!(task, Task::Exec(_)), deferral })
    }

    /// Runs the task on these streams, and returns its exit code.
    pub async fn relay(
        self,
        mut input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> Result<u8, LinkError> {
        let Self { mut transport, mut reader, writer, start, has_raw_errors, deferral } = self;
        let (outbox, outgoing) = mpsc::channel(4);
        let window = Semaphore::new(WINDOW);
        let feed = async {
            if outbox.send(Frame::Start(start)).await.is_err() {
                return;
            }
            while let Ok(permit) = window.acquire().await {
                // The remote end's acknowledgement gives it back.
                permit.forget();
                let chunk = frames::next_chunk(&mut input).await;
                let is_last = chunk.is_empty();
                if outbox.send(Frame::Stdin(chunk)).await.is_err() || is_last {
                    return;
                }
            }
        };
        // A failed write does not end the relay, because what can still be read says why it failed.
        let send = async {
            let ((), written) = tokio::join!(feed, frames::write_all(outgoing, writer));
            written.ok_or_trace("write to the link");
            std::future::pending().await
        };
        let receive = async {
            loop {
                match frames::read(&mut reader).await? {
                    Frame::StdinAck if window.available_permits() < WINDOW => window.add_permits(1),
                    Frame::Stdout(bytes) => {
                        if output.write_all(&bytes).await.and(output.flush().await).is_err() {
                            return Ok(None);
                        }
                    }
                    Frame::Stderr(bytes) if has_raw_errors => {
                        let mut errors = output::stderr();
                        // `output` records a failure, and fails the command in the end.
                        errors.write_all(&bytes).await.and(errors.flush().await).ok();
                    }
                    Frame::Stderr(bytes) => print_errors(&bytes),
                    Frame::Exit(code) => return Ok(Some(code)),
                    _ => return Err(frames::garbled()),
                }
            }
        };
        // `Ok(None)` means that we end the task, by closing the link: our output has closed, or we were told to stop.
        let result: io::Result<Option<u8>> = tokio::select! {
            result = receive => result,
            never = send => never,
            () = shutdown::requested() => Ok(None),
        };
        drop((reader, output));
        let is_stopping_vm = deferral.is_some() && matches!(result, Ok(None));
        transport.wait(if is_stopping_vm { shutdown::DEADLINE } else { EXIT_TIMEOUT }).await;
        shutdown::check()?;
        let code = result.map_err(|cause| LinkError::Lost(transport.name.clone(), cause.to_string()))?;
        Ok(code.unwrap_or(BROKEN_PIPE))
    }
}

/// Finds the transport's program, by name or by path. It refuses one that a VM or a download could have put there.
fn find_program(program: &str, settings: &BaseSettings) -> Result<PathBuf, LinkError> {
    let named =
        || std::path::absolute(expand_home(program, &settings.user().home)).ok().filter(|_| program.contains('/'));
    let is_safe = |path: &PathBuf| host_tools::is_outside_guest_control(path, settings.guest_controlled());
    settings
        .find_program(program)
        .or_else(|| named().filter(is_safe))
        .ok_or_else(|| LinkError::NoProgram(program.to_owned()))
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

/// Writes untrusted bytes to standard error, without their control characters.
fn print_errors(bytes: &[u8]) {
    // If standard error cannot be written, there is nowhere to report that.
    write!(io::stderr(), "{}", text::printable(&String::from_utf8_lossy(bytes))).ok();
}
