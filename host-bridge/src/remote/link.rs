//! The near end of the link. The far side is not trusted.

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

use super::Task;
use super::frames::{self, Frame, GREETING, VERSION, WINDOW};

/// Long enough to type a password.
const GREETING_PATIENCE: Duration = Duration::from_secs(120);
/// What a login script may print first.
const MAX_PREAMBLE: u64 = 64 << 10;
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// ssh's shared connection can keep the standard error open.
const LAST_WORDS_PATIENCE: Duration = Duration::from_millis(200);
/// A shell's code for a command whose reader has gone.
const BROKEN_PIPE: u8 = 141;
const OURS: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("--remote needs {0}, which is not on PATH or lies in the workspace; install it elsewhere")]
    NoProgram(String),
    #[error("cannot start the command of --remote")]
    Start(#[from] io::Error),
    #[error(
        "'{0}' did not reach vmtool ({1}); check that '{0} vmtool --version' works, with no login script in the way"
    )]
    Unreached(String, String),
    #[error(
        "the far side has no vmtool on its PATH; install it there, or write --remote '{0} env PATH=FOLDER:/usr/bin:/bin'"
    )]
    NotInstalled(String),
    #[error(
        "the versions do not match: the far side's vmtool is {0}, and this one is {OURS} (link {VERSION}); install the same on both"
    )]
    Mismatch(String),
    #[error("the link through '{0}' was lost: {1}. The far VM ends, and what was running may have been cut short")]
    Lost(String, String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

pub struct Link {
    transport: Transport,
    reader: BufReader<ChildStdout>,
    writer: ChildStdin,
    start: Vec<u8>,
    /// A command's errors pass untouched, as they do without a link.
    has_raw_errors: bool,
    /// Set if the task has a VM, whose shutdown is waited for.
    deferral: Option<SignalDeferral>,
}

/// It is killed when this is dropped.
struct Transport {
    name: String,
    child: Child,
    complaints: JoinHandle<()>,
}

impl Transport {
    /// Lets it have its say, and returns its exit code.
    async fn end(&mut self, patience: Duration) -> Option<i32> {
        let status = tokio::time::timeout(patience, self.child.wait()).await;
        tokio::time::timeout(LAST_WORDS_PATIENCE, &mut self.complaints).await.ok();
        status.ok()?.ok()?.code()
    }
}

impl Link {
    /// Nothing is sent until the far side has shown that it is a vmtool that speaks our version.
    pub async fn open(remote: Arc<RemoteSettings>, task: Task) -> Result<Self, LinkError> {
        let name = remote.transport().to_string();
        let (_, arguments) = remote.transport().program_and_arguments();
        let settings = remote.clone();
        let program = blocking(move || find(settings.transport().program_and_arguments().0, settings.local())).await?;
        let mut command = tokio::process::Command::from(helper::tool(&program));
        command.args(arguments).args(["vmtool", helper::FAR_ROLE]).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((writer, reader), mut errors) = pipes.ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
        let complaints = tokio::spawn(async move {
            while let chunk @ [_, ..] = &frames::next_chunk(&mut errors).await[..] {
                show(chunk);
            }
        });
        let (mut transport, mut reader) = (Transport { name: name.clone(), child, complaints }, BufReader::new(reader));
        match tokio::time::timeout(GREETING_PATIENCE, greeting(&mut reader)).await {
            Ok(Some((link, _))) if link == VERSION => {}
            Ok(Some((link, version))) => return Err(LinkError::Mismatch(format!("{version} (link {link})"))),
            Ok(None) => {
                return Err(match transport.end(EXIT_PATIENCE).await {
                    Some(125) => LinkError::Mismatch("one from before --remote".to_owned()),
                    Some(127) => LinkError::NotInstalled(name),
                    Some(code) => LinkError::Unreached(name, format!("exit code {code}")),
                    None => LinkError::Unreached(name, "it gave no greeting".to_owned()),
                });
            }
            Err(_) => return Err(LinkError::Unreached(name, "it stayed silent".to_owned())),
        }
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
        let ((outbox, waiting), window) = (mpsc::channel(4), Semaphore::new(WINDOW));
        let feed = async {
            outbox.send(Frame::Start(start)).await.ok()?;
            loop {
                window.acquire().await.ok()?.forget();
                let chunk = frames::next_chunk(&mut input).await;
                let is_last = chunk.is_empty();
                outbox.send(Frame::Input(chunk)).await.ok().filter(|()| !is_last)?;
            }
        };
        // If a write fails, what can still be read says why.
        let send = async {
            let _: (Option<()>, _) = tokio::join!(feed, frames::write_all(waiting, writer));
            std::future::pending().await
        };
        let receive = async {
            loop {
                match frames::read(&mut reader).await? {
                    Frame::Taken if window.available_permits() < WINDOW => window.add_permits(1),
                    Frame::Output(bytes) => {
                        if output.write_all(&bytes).await.and(output.flush().await).is_err() {
                            return Ok(None);
                        }
                    }
                    Frame::Errors(bytes) if has_raw_errors => {
                        let mut errors = output::stderr();
                        errors.write_all(&bytes).await.and(errors.flush().await).ok();
                    }
                    Frame::Errors(bytes) => show(&bytes),
                    Frame::Exit(code) => return Ok(Some(code)),
                    _ => return Err(frames::garbled()),
                }
            }
        };
        // Without an exit code, it is we who end the task, by closing the link.
        let ending: io::Result<Option<u8>> = tokio::select! {
            ending = receive => ending,
            never = send => never,
            () = shutdown::requested() => Ok(None),
        };
        drop((reader, output));
        let is_stopping_vm = deferral.is_some() && matches!(ending, Ok(None));
        transport.end(if is_stopping_vm { shutdown::DEADLINE } else { EXIT_PATIENCE }).await;
        shutdown::check()?;
        let code = ending.map_err(|cause| LinkError::Lost(transport.name.clone(), cause.to_string()))?;
        Ok(code.unwrap_or(BROKEN_PIPE))
    }
}

/// Not one that a VM, or a download, could have put there.
fn find(program: &str, settings: &BaseSettings) -> Result<PathBuf, LinkError> {
    let named =
        || std::path::absolute(expand_home(program, &settings.user().home)).ok().filter(|_| program.contains('/'));
    let is_safe = |path: &PathBuf| host_tools::is_beyond_reach(path, settings.guest_controlled());
    settings
        .find_program(program)
        .or_else(|| named().filter(is_safe))
        .ok_or_else(|| LinkError::NoProgram(program.to_owned()))
}

/// The versions of the link and of the far vmtool.
async fn greeting(reader: impl AsyncBufRead + Unpin) -> Option<(String, String)> {
    let mut lines = reader.take(MAX_PREAMBLE).split(b'\n');
    loop {
        let line = String::from_utf8_lossy(&lines.next_segment().await.ok()??).into_owned();
        if let Some((link, version)) = line.strip_prefix(GREETING).and_then(|rest| rest.split_once(' ')) {
            return Some((text::excerpt(link), text::excerpt(version)));
        }
    }
}

fn show(bytes: &[u8]) {
    write!(io::stderr(), "{}", text::printable(&String::from_utf8_lossy(bytes))).ok();
}
