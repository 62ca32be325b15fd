//! The methods that run a process and control it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jsonrpsee::core::{RegisterMethodError, RpcResult};
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::{ExitReason, Program, TerminalEvent};
use vmtool_protocol::process::{Ended, OutputStream, Resize, Run, Signal, Spawned, Wait};
use vmtool_protocol::server::request_id;
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, CommandStdio, RunAs, SignalChannel, TerminalChannel};
use vmtool_settings::workdir::Caller;

use super::context::{Methods, RpcContext};
use super::params::invalid;
use super::streams::{Endpoints, Streams};

/// The most spawned processes that nobody has waited for yet.
const MAX_SPAWNED: usize = 4096;
const MAX_SIGNAL: u8 = 31;

/// The result of each spawned process that nobody has waited for, once it has one.
type Results = Arc<Mutex<HashMap<Value, watch::Receiver<Option<RpcResult<Ended>>>>>>;

/// Adds the methods.
pub fn register(methods: &mut Methods, streams: &Streams) -> Result<(), RegisterMethodError> {
    let results = Results::default();
    methods.add_with(
        "run",
        streams,
        |streams, context, run| async move { start(&streams, context, run, None)?.await },
    )?;
    methods.add_with("spawn", &(streams.clone(), results.clone()), |(streams, results), context, run| {
        spawn(streams, results, context, run)
    })?;
    methods.add_with("wait", &results, |results, _, Wait { id }| async move {
        let unknown = || failure(ErrorKind::NotFound, "no process was spawned with that id, or it has been waited for");
        let result = lock(&results).get(&id).cloned().ok_or_else(unknown)?;
        let ended = result_of(result).await;
        lock(&results).remove(&id);
        ended
    })?;
    methods.add_with("signal", streams, |streams, _, Signal { id, signal }| async move {
        if !(1..=MAX_SIGNAL).contains(&signal) {
            return Err(invalid(format!("`signal` must be a number from 1 to {MAX_SIGNAL}")));
        }
        let channel = streams.get(&id).and_then(|endpoints| endpoints.signals.clone());
        Ok(channel.map(|channel| channel.send(signal)).is_some())
    })?;
    methods.add_with("resize", streams, |streams, _, Resize { id, terminal }| async move {
        let channel = streams.get(&id).and_then(|endpoints| endpoints.terminal.clone());
        Ok(channel.map(|channel| channel.send(TerminalEvent::Resized(terminal.into()))).is_some())
    })
}

/// Registers the current request's streams and its cancellation, and returns the future that runs its process.
fn start(
    streams: &Streams,
    context: Arc<RpcContext>,
    run: Run,
    started: Option<oneshot::Sender<u32>>,
) -> RpcResult<impl Future<Output = RpcResult<Ended>> + use<>> {
    let Run { argv, command, cwd, env, user, timeout, stdin, merge_stderr, terminal, window, dropped } = run;
    if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(invalid(format!("{name:?} cannot be the name of a variable, since it is empty or has a =")));
    }
    let mut texts = argv.iter().flatten().chain(&command).chain(&cwd).chain(env.keys()).chain(env.values());
    if texts.any(|text| text.contains('\0')) {
        return Err(invalid("a command, a folder or a variable cannot hold a NUL character; send such data as input"));
    }
    let program = match (argv, command) {
        (Some(argv), None) if !argv.is_empty() => Program::Direct(argv.into_iter().map(Into::into).collect()),
        (None, Some(command)) => Program::Shell(command),
        _ => return Err(invalid("give either `command`, or `argv` with at least the program")),
    };
    let request = CommandRequest {
        timeout,
        merges_errors: merge_stderr || terminal.is_some(),
        added_env: env,
        dropped_env: dropped,
        run_as: RunAs { cwd, user },
        ..CommandRequest::new(program)
    };
    let terminal = terminal.map(|size| Arc::new(TerminalChannel::new(size.into())));
    let signals = Some(Arc::new(SignalChannel::new(started)));
    let mut endpoints = Endpoints::new(window, signals.clone(), terminal.clone());
    let stdin = (stdin || terminal.is_some()).then(|| Box::new(endpoints.open_input()) as _);
    let open = streams.open(endpoints)?;
    let session = context.session.clone();
    Ok(context.serve(move |cancel: CancellationToken| async move {
        let [stdout, stderr] = [OutputStream::Stdout, OutputStream::Stderr].map(|stream| open.sink(stream, &cancel));
        let stdio = CommandStdio { stdin, stdout, stderr: Some(stderr), terminal, signals };
        let CommandOutcome { exit_reason, notes, call, start_failure } =
            session.run(Caller::Session, request, stdio, &cancel).await?;
        let (timed_out, aborted) = (exit_reason == ExitReason::TimedOut, exit_reason == ExitReason::Aborted);
        Ok(Ended { exit_code: exit_reason.exit_code(), timed_out, aborted, start_failure, call, notes })
    }))
}

/// Starts a process, and answers once it runs or has ended.
async fn spawn(streams: Streams, results: Results, context: Arc<RpcContext>, run: Run) -> RpcResult<Spawned> {
    let id = request_id();
    if lock(&results).len() >= MAX_SPAWNED || lock(&results).contains_key(&id) {
        let message =
            format!("wait for earlier processes first; {MAX_SPAWNED} can be left, each with an id of its own");
        return Err(failure(ErrorKind::InvalidRequest, message));
    }
    let (started, pid) = oneshot::channel();
    let process = start(&streams, context.clone(), run, Some(started))?;
    let (sender, result) = watch::channel(None);
    lock(&results).insert(id.clone(), result.clone());
    context.background.spawn(async move { sender.send_replace(Some(process.await)) });
    if let Ok(pid) = pid.await {
        return Ok(Spawned { pid: Some(pid) });
    }
    // After an error, there is nothing to wait for.
    result_of(result).await.inspect_err(|_| drop(lock(&results).remove(&id)))?;
    Ok(Spawned { pid: None })
}

async fn result_of(mut result: watch::Receiver<Option<RpcResult<Ended>>>) -> RpcResult<Ended> {
    let ended = result.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
    ended.unwrap_or_else(|| Err(failure(ErrorKind::SessionEnded, "the session ended during this call")))
}
