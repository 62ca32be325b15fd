//! The transport of `--remote`, which is a command that the user has chosen.

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use vmtool_base::helper;
use vmtool_base::task::blocking;
use vmtool_settings::{RemoteSettings, config};
use vmtool_trace::OrTrace;

use super::{ErrorPrinter, Link, LinkError, Task, Transport, frames};

/// How long to wait for the end of the command's standard error, which ssh's shared connection can keep open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(200);
/// The exit code of a vmtool that does not know the `__far` argument.
const USAGE_ERROR: i32 = 125;
/// A shell's exit code for a command that it cannot find.
const COMMAND_NOT_FOUND: i32 = 127;

/// Why no link could be opened through the command.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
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
    #[error(transparent)]
    Link(LinkError),
}

/// Starts `command`, and opens a link through it.
pub async fn open(command: &config::Transport, remote: &Arc<RemoteSettings>, task: Task) -> Result<Link, CommandError> {
    let transport = start(command, remote.clone()).await?;
    Link::open(transport, remote, task).await.map_err(|error| match error {
        LinkError::NoGreeting { code: Some(USAGE_ERROR), .. } => {
            CommandError::Link(LinkError::Mismatch("too old to support --remote".to_owned()))
        }
        LinkError::NoGreeting { code: Some(COMMAND_NOT_FOUND), .. } => CommandError::NotInstalled(command.to_string()),
        LinkError::NoGreeting { cause, .. } => CommandError::Unreachable(command.to_string(), cause),
        other => CommandError::Link(other),
    })
}

/// The process is killed when the transport is dropped.
async fn start(words: &config::Transport, remote: Arc<RemoteSettings>) -> Result<Transport, CommandError> {
    let (name, arguments) = words.program_and_arguments();
    let name = name.to_owned();
    let program =
        blocking(move || remote.local().find_named_program(&name).ok_or(CommandError::NoProgram(name))).await?;
    let mut command = tokio::process::Command::from(helper::command(&program));
    command.args(arguments).args(["vmtool", helper::REMOTE_ROLE]).kill_on_drop(true);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((writer, reader), mut errors) = pipes.ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
    let stderr_copier = tokio::spawn(async move {
        let mut printer = ErrorPrinter::default();
        while let chunk @ [_, ..] = &frames::next_chunk(&mut errors).await[..] {
            printer.print(chunk);
        }
    });
    let exit = async move {
        let status = child.wait().await;
        tokio::time::timeout(STDERR_TIMEOUT, stderr_copier).await.ok_or_trace("read the transport's last errors");
        status.ok()?.code()
    };
    Ok(Transport {
        name: format!("through '{words}'"),
        reader: Box::new(reader),
        writer: Box::new(writer),
        exit: Box::pin(exit),
    })
}
