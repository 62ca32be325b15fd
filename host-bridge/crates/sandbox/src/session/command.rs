//! Commands whose bytes flow on streams of their own. Each stream is read only as fast as its sink takes it.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, Environment, ExitReason, Finished, ProcessContext, Program, Streams};
use vmtool_settings::workdir::Caller;
use vmtool_store::audit::CallOutcome;
use vmtool_trace::OrTrace;

use super::call::{self, Access, BLOCKED_EXIT_CODE, CallContext};
use super::denials::DenialScope;
use super::error::SessionError;
use super::terminal::TerminalChannel;
use crate::vm::{GRACE_PERIOD, Vm, VmError, new_call};

const CHUNK: usize = 64 << 10;
/// The most output that may arrive after a command has ended. An honest guest sends only what was left in the pipe, and one
/// more second of its background jobs' output.
const MAX_LATE_OUTPUT: usize = 1 << 30;

/// A command to run in the guest. It travels on the control socket, between releases, so it must keep its serialised form.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommandRequest {
    pub program: Program,
    /// The environment to filter, instead of the session's.
    pub env: Option<Environment>,
    /// Variables that the user has named, which are not filtered.
    pub explicit_env: Environment,
    /// The time limit in seconds. Without one, the session's applies.
    pub timeout: Option<f64>,
    /// Set for a shell or a whole agent, to which the session's time limit does not apply.
    #[serde(default)]
    pub is_open_ended: bool,
    /// Whether its standard error goes to its standard output.
    #[serde(default)]
    pub merges_errors: bool,
}

/// How a command ended, with the notes for the model. It must keep its serialised form, as [`CommandRequest`] must.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommandOutcome {
    #[serde(rename = "ending")]
    pub exit_reason: ExitReason,
    pub notes: Vec<String>,
}

/// Where a command's output goes.
pub trait OutputSink: Send {
    /// Takes the next bytes. An error closes the command's stream.
    fn accept(&mut self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> + Send;
}

impl<W: AsyncWrite + Send + Unpin + ?Sized> OutputSink for Box<W> {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }
}

/// The host's ends of a command's standard streams.
pub struct CommandStdio<S> {
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stdout: S,
    /// Without one, errors are merged into the output.
    pub stderr: Option<S>,
    /// If given, the command has a terminal for its input and output.
    pub terminal: Option<Arc<TerminalChannel>>,
}

/// Runs a command as one call: it is logged, checked against the policy and journalled.
pub async fn run(
    context: &CallContext,
    caller: Caller,
    command: CommandRequest,
    mut stdio: CommandStdio<impl OutputSink>,
    cancel: &CancellationToken,
) -> Result<CommandOutcome, SessionError> {
    let is_unlimited = command.is_open_ended && command.timeout.is_none();
    let timeout = if is_unlimited { None } else { context.timeout(command.timeout)? };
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
        return Ok(CommandOutcome { exit_reason: ExitReason::Exited(BLOCKED_EXIT_CODE), notes });
    }
    let Some(active) = context.begin(&record, caller, Access::Execute, &text, cancel).await? else {
        record.outcome = CallOutcome::Aborted;
        return Ok(CommandOutcome { exit_reason: ExitReason::Aborted, notes: Vec::new() });
    };
    let process = active.process_context(command.env.as_ref(), command.explicit_env);
    let (finished, output_bytes) = run_in_guest(&active.vm, command.program, process, timeout, stdio, cancel).await?;
    record.exit_code = finished.result.exit_code();
    record.result_bytes = output_bytes;
    record.outcome = match finished.result {
        ExitReason::Exited(0) => CallOutcome::Ok,
        ExitReason::Exited(_) => CallOutcome::Error,
        ExitReason::TimedOut => CallOutcome::TimedOut,
        ExitReason::Aborted => CallOutcome::Aborted,
    };
    let notes = active.end(finished.resources, DenialScope::Command, &mut record).await;
    Ok(CommandOutcome { exit_reason: finished.result, notes })
}

/// Runs a program and copies its streams. Also returns how many bytes it printed.
async fn run_in_guest(
    vm: &Vm,
    program: Program,
    process: ProcessContext,
    timeout: Option<f64>,
    stdio: CommandStdio<impl OutputSink>,
    cancel: &CancellationToken,
) -> Result<(Finished<ExitReason>, u64), VmError> {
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
        vm.supervise(call, timeout, cancel, vm.agent.exec(call, program, process, timeout, streams)).await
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
            ended.run_until_cancelled(terminal.forward_events(&vm.agent, call.id)).await;
        }
    };
    let copy_all = async {
        Ok(tokio::join!(copy_input, forward_terminal_events, copy_output(stdout, stdio.stdout, &ended), copy_errors))
    };
    // The call must be sent before any event of its terminal is.
    let (finished, ((), (), output, errors)) = tokio::try_join!(biased; run, copy_all)?;
    match output.zip(errors) {
        Some((output, errors)) => Ok((finished, output + errors)),
        None => Err(vm.stop_as_unresponsive().await),
    }
}

/// Copies one output stream, and returns its length. Returns `None` if the guest does not end the stream soon after the
/// command has `ended`.
async fn copy_output(mut guest: UnixStream, mut sink: impl OutputSink, ended: &CancellationToken) -> Option<u64> {
    let mut chunk = vec![0; CHUNK];
    let mut total = 0;
    let mut late_bytes = 0;
    loop {
        let count = tokio::select! {
            biased;
            count = guest.read(&mut chunk) => count.unwrap_or(0),
            () = async { ended.cancelled().await; tokio::time::sleep(GRACE_PERIOD).await } => return None,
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
