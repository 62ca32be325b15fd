//! A `vmtool serve` process and its JSON-RPC. It has threads of its own, so that it suits callers with any runtime or none.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use vmtool_base::prompts::Notify;
use vmtool_base::sync::lock;
use vmtool_base::text;
use vmtool_protocol::error::kind_of;
use vmtool_protocol::frame::{FrameError, MAX_FRAME};
use vmtool_protocol::process::Chunk;
use vmtool_protocol::shape;
use vmtool_trace::OrTrace;

use crate::error::{Error, ErrorKind};

const MAX_STDERR_TAIL: usize = 4096;
/// How long to wait for the end of a dead process's standard error, which its children may keep open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);
const ORDERLY_END: &str = "the session has ended";

type ReplyHandler = Box<dyn FnOnce(Result<Value, Error>) + Send>;

/// A running `vmtool serve`. Dropping it closes the process's input, and waits until it has exited.
pub struct Connection {
    state: Arc<Mutex<ConnectionState>>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct ConnectionState {
    /// The queue of lines for the process, which ends when this is dropped.
    input: Option<mpsc::Sender<String>>,
    /// Cleared before the process is reaped, after which its id could be another's.
    pid: Option<Pid>,
    last_id: u64,
    pending: HashMap<u64, ReplyHandler>,
    /// Where the `output` notifications of each request go.
    outputs: HashMap<u64, mpsc::Sender<Chunk>>,
    /// Whether the process has answered any request. If it dies before that, it has failed to start.
    has_answered: bool,
    /// Why the process has gone, once it has.
    end_cause: Option<String>,
    stderr_tail: Vec<u8>,
}

impl ConnectionState {
    /// Asks the process to abort its calls, shut its VM down, and exit within [`vmtool_base::shutdown::DEADLINE`].
    fn request_stop(&mut self) {
        self.input = None;
        if let Some(pid) = self.pid {
            rustix::process::kill_process(pid, Signal::TERM).ok_or_trace("stop vmtool serve");
        }
    }

    /// The error for a request that can no longer be answered.
    fn end_error(&self) -> Error {
        let cause = self.end_cause.as_deref().unwrap_or(ORDERLY_END);
        let has_started = self.has_answered || cause == ORDERLY_END;
        Error::new(if has_started { ErrorKind::SessionEnded } else { ErrorKind::StartFailed }, cause)
    }
}

impl Connection {
    /// Starts `command`, which must run `vmtool serve`. `notify` gets its notices.
    pub fn start(mut command: Command, notify: Notify) -> Result<Self, Error> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| {
            Error::new(ErrorKind::StartFailed, format!("cannot run {}: {error}", command.get_program().display()))
        })?;
        let (mut stdin, stderr) = child.stdin.take().zip(child.stderr.take()).expect("both were piped");
        let (input, lines) = mpsc::channel::<String>();
        thread::spawn(move || lines.iter().try_for_each(|line| stdin.write_all((line + "\n").as_bytes())));

        let state = ConnectionState { input: Some(input), pid: Some(Pid::from_child(&child)), ..Default::default() };
        let state = Arc::new(Mutex::new(state));
        let (stderr_open, stderr_closed) = mpsc::channel::<()>();
        let for_stderr = state.clone();
        thread::spawn(move || {
            read_stderr(stderr, &for_stderr);
            drop(stderr_open);
        });
        let for_reader = state.clone();
        let reader = thread::spawn(move || read_until_exit(child, &for_reader, &*notify, &stderr_closed));
        Ok(Self { state, reader: Mutex::new(Some(reader)) })
    }

    /// Sends a request, and returns its id. `reply` is called once, and must not block.
    pub fn begin(&self, method: &str, params: Value, reply: impl FnOnce(Result<Value, Error>) + Send + 'static) -> u64 {
        self.begin_with_output(method, params, None, reply)
    }

    /// Like [`Self::begin`]. The request's output goes to `output`, which is dropped after its last piece.
    pub fn begin_with_output(
        &self,
        method: &str,
        params: Value,
        output: Option<mpsc::Sender<Chunk>>,
        reply: impl FnOnce(Result<Value, Error>) + Send + 'static,
    ) -> u64 {
        let mut state = lock(&self.state);
        state.last_id += 1;
        let id = state.last_id;
        let line = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string();
        match &state.input {
            // The server's refusal would have no id.
            _ if line.len() >= MAX_FRAME => {
                reply(Err(Error::new(ErrorKind::InvalidRequest, FrameError::TooLong.to_string())));
            }
            None => reply(Err(state.end_error())),
            Some(input) => {
                // If the process has gone, the reader is about to fail every pending request.
                input.send(line).ok();
                state.pending.insert(id, Box::new(reply));
                state.outputs.extend(output.map(|output| (id, output)));
            }
        }
        id
    }

    /// Sends a request, and waits for its result.
    pub fn request(&self, method: &str, params: Value) -> Result<Value, Error> {
        let (reply, answer) = Answer::channel();
        self.begin(method, params, reply);
        answer.wait()
    }

    /// Asks the process to abort the request `id`, which is then answered as usual.
    pub fn cancel(&self, id: u64) {
        self.begin("cancel", json!({"id": id}), drop);
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).end_cause.is_some()
    }

    /// Like [`close`](Self::close), but waits for neither running calls nor a boot.
    pub fn terminate(&self) -> Result<(), Error> {
        lock(&self.state).request_stop();
        self.close()
    }

    /// Closes the process's input, and waits until it has exited.
    pub fn close(&self) -> Result<(), Error> {
        lock(&self.state).input = None;
        if let Some(reader) = lock(&self.reader).take() {
            // A panic has been printed already.
            reader.join().ok();
        }
        let state = lock(&self.state);
        if state.end_cause.as_ref().is_some_and(|cause| cause != ORDERLY_END) { Err(state.end_error()) } else { Ok(()) }
    }
}

/// The result of a request, which may not have come yet.
pub struct Answer(mpsc::Receiver<Result<Value, Error>>);

impl Answer {
    /// Returns a function for [`Connection::begin`], and the answer that it delivers.
    pub fn channel() -> (impl FnOnce(Result<Value, Error>) + Send + 'static, Self) {
        let (sender, receiver) = mpsc::channel();
        // The receiver is gone if the caller has lost interest.
        (move |result| drop(sender.send(result)), Self(receiver))
    }

    pub fn wait(&self) -> Result<Value, Error> {
        self.0.recv().map_err(|error| Error::new(ErrorKind::SessionEnded, error.to_string()))?
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close().ok_or_trace("end vmtool serve cleanly");
    }
}

/// Copies the process's traces into our log, and keeps the end of what else it prints.
fn read_stderr(stderr: ChildStderr, state: &Mutex<ConnectionState>) {
    let mut stderr = BufReader::new(stderr);
    let mut line = Vec::new();
    while let Ok(1..) = stderr.by_ref().take(MAX_STDERR_TAIL as u64).read_until(b'\n', &mut line) {
        if !vmtool_trace::relay("serve", &String::from_utf8_lossy(&line)) {
            let tail = &mut lock(state).stderr_tail;
            tail.extend(&line);
            tail.drain(..tail.len().saturating_sub(MAX_STDERR_TAIL));
        }
        line.clear();
    }
}

/// Delivers the process's messages until it exits, and then fails the requests that it has left unanswered.
fn read_until_exit(
    mut child: Child,
    state: &Mutex<ConnectionState>,
    notify: &dyn Fn(&str),
    stderr_closed: &mpsc::Receiver<()>,
) {
    let is_well_formed = read_messages(&mut child, state, notify).is_some();
    if !is_well_formed {
        lock(state).request_stop();
    }
    lock(state).pid = None;
    let status = child.wait();
    // Nothing is ever sent: this returns when the sender is dropped, or at the timeout.
    stderr_closed.recv_timeout(STDERR_TIMEOUT).ok();
    let mut state = lock(state);
    let printed = text::printable(String::from_utf8_lossy(&state.stderr_tail).trim());
    state.input = None;
    state.end_cause = Some(match status {
        _ if !is_well_formed => "vmtool serve sent a malformed message, and was stopped".to_owned(),
        Ok(status) if status.success() => ORDERLY_END.to_owned(),
        Ok(status) if printed.is_empty() => format!("vmtool serve has ended ({status})"),
        _ => printed,
    });
    state.outputs.clear();
    for reply in std::mem::take(&mut state.pending).into_values() {
        reply(Err(state.end_error()));
    }
}

/// Reads until the output ends. Returns `None` for a malformed message, which a remote machine could send.
fn read_messages(child: &mut Child, state: &Mutex<ConnectionState>, notify: &dyn Fn(&str)) -> Option<()> {
    let mut output = BufReader::new(child.stdout.take()?);
    loop {
        let mut line = Vec::new();
        output.by_ref().take(MAX_FRAME as u64).read_until(b'\n', &mut line).ok()?;
        if !line.ends_with(b"\n") {
            return (line.len() < MAX_FRAME).then_some(());
        }
        shape::check(&line, shape::REQUEST).ok()?;
        let mut message: Value = serde_json::from_slice(&line).ok().filter(Value::is_object)?;
        if message["method"] == "notice" {
            notify(&text::printable(message["params"]["message"].as_str()?));
        } else if message["method"] == "output" {
            let output = message["params"]["id"].as_u64().and_then(|id| lock(state).outputs.get(&id).cloned());
            if let Some(output) = output {
                // The receiver is gone if the caller has lost interest.
                output.send(serde_json::from_value(message["params"].take()).ok()?).ok();
            }
        } else if let Some(id) = message["id"].as_u64() {
            let reply = {
                let mut state = lock(state);
                state.has_answered = true;
                state.outputs.remove(&id);
                state.pending.remove(&id)
            };
            let Some(reply) = reply else { continue };
            reply(match message["error"]["message"].as_str() {
                Some(cause) => Err(Error::new(kind_of(&message["error"]), text::printable(cause))),
                None => Ok(message["result"].take()),
            });
        }
    }
}
