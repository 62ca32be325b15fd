//! Commands whose bytes flow on streams of their own.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::error::{ErrorKind, kind_from_guest};
use vmtool_protocol::guest::{AgentClient, Environment, ExitReason, Finished, ProcessContext, Program, Streams};
use vmtool_settings::workdir::Caller;
use vmtool_store::audit::CallOutcome;

use super::call::{self, Access, BLOCKED_EXIT_CODE, CallContext};
use super::denials::DenialScope;
use super::error::SessionError;
use super::signals::SignalChannel;
use super::streams::{self, OutputSink, copy_output};
use super::terminal::TerminalChannel;
use crate::note::Note;
use crate::vm::{Vm, VmError, new_call};

/// The most dropped variables that are listed in the audit log for one call.
const MAX_LOGGED_DROPS: usize = 64;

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
    /// Variables that a client adds, which are filtered.
    #[serde(default)]
    pub added_env: Environment,
    /// The names of added variables that the local end of `--remote` has dropped.
    #[serde(default)]
    pub dropped_env: Vec<String>,
    #[serde(default)]
    pub run_as: RunAs,
}

/// Where and as whom a command runs, if not as usual. It must keep its serialised form, as [`CommandRequest`] must.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunAs {
    /// A guest folder, which may be relative to the workspace.
    pub cwd: Option<String>,
    /// The name or the id of one of the guest's accounts.
    pub user: Option<String>,
}

impl CommandRequest {
    /// Returns the request to run `program` with the session's environment, time limit, folder and user.
    pub fn new(program: Program) -> Self {
        Self {
            program,
            env: None,
            explicit_env: Environment::new(),
            timeout: None,
            is_open_ended: false,
            merges_errors: false,
            added_env: Environment::new(),
            dropped_env: Vec::new(),
            run_as: RunAs::default(),
        }
    }
}

/// How a command ended, with the notes for the model. It must keep its serialised form, as [`CommandRequest`] must.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommandOutcome {
    #[serde(rename = "ending")]
    pub exit_reason: ExitReason,
    pub notes: Vec<String>,
    /// The call's name in the audit log and the journal.
    #[serde(default)]
    pub call: String,
    /// Why the program could not be started, if it could not.
    #[serde(default)]
    pub start_failure: Option<ErrorKind>,
}

/// The host's ends of a command's standard streams.
pub struct CommandStdio<S> {
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stdout: S,
    /// Without one, errors are merged into the output.
    pub stderr: Option<S>,
    /// If given, the command has a terminal for its input and output.
    pub terminal: Option<Arc<TerminalChannel>>,
    pub signals: Option<Arc<SignalChannel>>,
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
    let envs: Vec<_> = command.env.iter().chain([&command.explicit_env, &command.added_env]).collect();
    let RunAs { cwd, user } = &command.run_as;
    let arguments = serde_json::json!({"command": text, "timeout": timeout, "cwd": cwd, "user": user});
    let mut record = context.log_call("exec", arguments, &envs);
    let call = context.call_name(&record);
    let without_running =
        |exit_reason, notes| CommandOutcome { exit_reason, notes, call: call.clone(), start_failure: None };
    if let Err(blocked) = context.settings.policy().check_command(&text) {
        let notes = vec![call::record_blocked(blocked, &mut record)];
        return Ok(without_running(ExitReason::Exited(BLOCKED_EXIT_CODE), notes));
    }
    let Some(mut active) = context.begin(&record, caller, Access::Execute, &text, cancel).await? else {
        record.outcome = CallOutcome::Aborted;
        return Ok(without_running(ExitReason::Aborted, Vec::new()));
    };
    let added = context.settings.env().apply_to_added(&command.added_env);
    let dropped: Vec<_> = added.dropped.into_iter().map(|variable| variable.name).chain(command.dropped_env).collect();
    if !dropped.is_empty() {
        dropped.iter().take(MAX_LOGGED_DROPS).for_each(|name| record.add_denial("environment", None, Some(name)));
        active.add_note(Note::VariablesDropped(dropped));
    }
    let explicit_env = command.explicit_env.into_iter().chain(added.kept).collect();
    let process = active.process_context(command.env.as_ref(), explicit_env, command.run_as.cwd, command.run_as.user);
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
    let start_failure = finished.resources.start_failure.map(kind_from_guest);
    Ok(CommandOutcome { exit_reason: finished.result, notes, call, start_failure })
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
        if let Some((source, guest)) = stdio.stdin.zip(stdin) {
            // A cancelled command must be killed before it could take the end of its input for a real one.
            streams::copy_input(source, guest, &ended, &ended).await;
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
    let forward_signals = async {
        if let Some(signals) = &stdio.signals {
            ended.run_until_cancelled(signals.forward(&vm.agent, call.id)).await;
        }
    };
    let copy_all = async {
        let forward = async { tokio::join!(forward_terminal_events, forward_signals).0 };
        Ok(tokio::join!(copy_input, forward, copy_output(stdout, stdio.stdout, &ended), copy_errors))
    };
    // The call must be sent before any event of its terminal is.
    let (finished, ((), (), output, errors)) = tokio::try_join!(biased; run, copy_all)?;
    match output.zip(errors) {
        Some((output, errors)) => Ok((finished, output + errors)),
        None => Err(vm.stop_as_unresponsive().await),
    }
}
