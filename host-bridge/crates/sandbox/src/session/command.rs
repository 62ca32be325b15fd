//! Commands whose bytes flow on streams of their own. Each stream is read only as fast as its sink takes it.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, Ending, Environment, Finished, Program, Streams};
use vmtool_store::audit::CallOutcome;
use vmtool_trace::OrTrace;

use super::call::{self, Access, BLOCKED_EXIT_CODE, CallContext};
use super::denials::DenialScope;
use super::error::SessionError;
use super::terminal_link::TerminalLink;
use crate::vm::{GRACE, Vm, VmError, new_call};

const CHUNK: usize = 64 << 10;
/// The most output that may arrive after a command has ended. An honest guest sends only what was left in the pipe, and one
/// more second of its background jobs' output.
const MAX_LATE_OUTPUT: usize = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    /// The environment to filter, instead of the session's.
    pub env: Option<Environment>,
    /// Variables that the user has named, which are not filtered.
    pub explicit_env: Environment,
    pub timeout: Option<f64>,
    /// The session's time limit is meant for single commands, and not for a shell or an agent.
    #[serde(default)]
    pub is_open_ended: bool,
    /// Its errors go where its output does.
    #[serde(default)]
    pub merges_errors: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    pub notes: Vec<String>,
}

/// Where a command's output goes.
pub trait Sink: Send {
    fn accept(&mut self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> + Send;
}

impl<W: AsyncWrite + Send + Unpin + ?Sized> Sink for Box<W> {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }
}

pub struct Stdio<S> {
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stdout: S,
    /// Without one, errors are merged into the output.
    pub stderr: Option<S>,
    /// If given, the command has a terminal for its input and output.
    pub terminal: Option<Arc<TerminalLink>>,
}

pub async fn run(
    context: &CallContext,
    command: Command,
    mut stdio: Stdio<impl Sink>,
    cancel: &CancellationToken,
) -> Result<Outcome, SessionError> {
    let timeout = context.timeout(command.timeout)?.filter(|_| command.timeout.is_some() || !command.is_open_ended);
    if command.merges_errors {
        stdio.stderr = None;
    }
    let text = match &command.program {
        Program::Shell(script) => script.clone(),
        Program::Direct(words) => words.join(" ".as_ref()).to_string_lossy().into_owned(),
        Program::Interactive => "shell".to_owned(),
    };
    let envs: Vec<_> = command.env.iter().chain([&command.explicit_env]).collect();
    let mut record = context.log_call("exec", serde_json::json!({"command": text, "timeout": timeout}), &envs);
    if let Err(blocked) = context.settings.policy().check_command(&text) {
        let notes = vec![call::record_blocked(blocked, &mut record)];
        return Ok(Outcome { ending: Ending::Exited(BLOCKED_EXIT_CODE), notes });
    }
    let Some(active) = context.begin(&record, Access::Execute, &text, cancel).await? else {
        record.outcome = CallOutcome::Aborted;
        return Ok(Outcome { ending: Ending::Aborted, notes: Vec::new() });
    };
    let env = active.environment(command.env.as_ref(), command.explicit_env);
    let (finished, output_bytes) = run_in_guest(&active.vm, command.program, env, timeout, stdio, cancel).await?;
    record.exit_code = finished.result.exit_code();
    record.result_bytes = output_bytes;
    record.outcome = match finished.result {
        Ending::Exited(0) => CallOutcome::Ok,
        Ending::Exited(_) => CallOutcome::Error,
        Ending::TimedOut => CallOutcome::TimedOut,
        Ending::Aborted => CallOutcome::Aborted,
    };
    let notes = active.end(finished.aftermath, DenialScope::Command, &mut record).await;
    Ok(Outcome { ending: finished.result, notes })
}

/// Runs a program and copies its streams. Also returns how many bytes it printed.
async fn run_in_guest(
    vm: &Vm,
    program: Program,
    env: Environment,
    timeout: Option<f64>,
    stdio: Stdio<impl Sink>,
    cancel: &CancellationToken,
) -> Result<(Finished<Ending>, u64), VmError> {
    let offer_if = async |wanted: bool| if wanted { vm.offer_stream().await.map(Some) } else { Ok(None) };
    let (stdout_port, stdout) = vm.offer_stream().await?;
    let (stdin_port, stdin) = offer_if(stdio.stdin.is_some()).await?.unzip();
    let (stderr_port, stderr) = offer_if(stdio.stderr.is_some()).await?.unzip();
    let terminal = stdio.terminal.as_ref().map(|terminal| terminal.size());
    let streams = Streams { stdin: stdin_port, stdout: stdout_port, stderr: stderr_port, terminal };

    let call = new_call();
    let ended = CancellationToken::new();
    let run = async {
        let _ended = ended.clone().drop_guard();
        vm.supervise(call, timeout, cancel, vm.agent.exec(call, program, env, timeout, streams)).await
    };
    let copy_input = async {
        if let Some((mut source, mut guest)) = stdio.stdin.zip(stdin) {
            ended.run_until_cancelled(tokio::io::copy(&mut source, &mut guest)).await;
            // Closing the stream would withdraw its offer, which the guest may not have accepted yet.
            guest.shutdown().await.ok_or_trace("end the command's input");
            ended.cancelled().await;
        }
    };
    let copy_errors = async {
        match stderr.zip(stdio.stderr) {
            Some((guest, sink)) => copy_output(guest, sink, &ended).await,
            None => Some(0),
        }
    };
    let forward_terminal_events = async {
        if let Some(terminal) = &stdio.terminal {
            ended.run_until_cancelled(terminal.attend(&vm.agent, call.id)).await;
        }
    };
    let copy_all = async {
        Ok(tokio::join!(copy_input, forward_terminal_events, copy_output(stdout, stdio.stdout, &ended), copy_errors))
    };
    // The call must be sent before any event of its terminal is.
    let (finished, ((), (), output, errors)) = tokio::try_join!(biased; run, copy_all)?;
    match output.zip(errors) {
        Some((output, errors)) => Ok((finished, output + errors)),
        None => Err(vm.give_up().await),
    }
}

/// Copies one output stream, and returns its length. Returns `None` if the guest does not end the stream soon after the
/// command has `ended`.
async fn copy_output(mut guest: UnixStream, mut sink: impl Sink, ended: &CancellationToken) -> Option<u64> {
    let mut chunk = vec![0; CHUNK];
    let (mut total, mut late_bytes) = (0, 0);
    loop {
        let count = tokio::select! {
            biased;
            count = guest.read(&mut chunk) => count.unwrap_or(0),
            () = async { ended.cancelled().await; tokio::time::sleep(GRACE).await } => return None,
        };
        // If the sink has closed, so does the stream, and the command gets SIGPIPE as it would on the host.
        if count == 0 || sink.accept(&chunk[..count]).await.is_err() {
            return Some(total);
        }
        total += count as u64;
        if ended.is_cancelled() {
            late_bytes += count;
        }
        if late_bytes > MAX_LATE_OUTPUT {
            return None;
        }
    }
}
