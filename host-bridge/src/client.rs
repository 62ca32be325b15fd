//! A `vmtool serve` process and its JSON-RPC. It has threads of its own, so that it suits callers with any runtime or none.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use vmtool_base::prompts::Notify;
use vmtool_base::sync::lock;
use vmtool_base::text;
use vmtool_protocol::frame::{FrameError, MAX_FRAME};
use vmtool_protocol::shape;

const MAX_LAST_WORDS: usize = 4096;
/// For the children of a dead process, which may keep its standard error open.
const LAST_WORDS_PATIENCE: Duration = Duration::from_millis(500);
const ORDERLY_END: &str = "the session has ended";

/// A result, or a message that names the cause.
pub type Answer = Result<Value, String>;

pub struct Connection {
    state: Arc<Mutex<State>>,
    reading: Mutex<Option<JoinHandle<()>>>,
}

struct State {
    /// The process ends when this is dropped.
    input: Option<mpsc::Sender<String>>,
    /// Cleared before the process is reaped, after which its id could be another's.
    pid: Option<Pid>,
    last_id: u64,
    waiting: HashMap<u64, Box<dyn FnOnce(Answer) + Send>>,
    /// Why the process has gone, once it has.
    end: Option<String>,
    last_words: Vec<u8>,
}

impl State {
    /// The process then aborts its calls, shuts its VM down, and exits within [`vmtool_base::shutdown::DEADLINE`].
    fn request_stop(&mut self) {
        self.input = None;
        if let Some(pid) = self.pid {
            rustix::process::kill_process(pid, Signal::TERM).ok();
        }
    }
}

impl Connection {
    pub fn start(mut command: Command, notify: Notify) -> Result<Self, String> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?;
        let (mut stdin, mut stderr) = child.stdin.take().zip(child.stderr.take()).ok_or(ORDERLY_END)?;
        let (input, lines) = mpsc::channel::<String>();
        thread::spawn(move || lines.iter().try_for_each(|line| stdin.write_all((line + "\n").as_bytes())));

        let state = State {
            input: Some(input),
            pid: Some(Pid::from_child(&child)),
            last_id: 0,
            waiting: HashMap::new(),
            end: None,
            last_words: Vec::new(),
        };
        let state = Arc::new(Mutex::new(state));
        let (for_words, for_answers, (is_speaking, has_spoken)) = (state.clone(), state.clone(), mpsc::channel::<()>());
        thread::spawn(move || {
            let (_is_speaking, mut chunk) = (is_speaking, [0; MAX_LAST_WORDS]);
            while let Ok(count @ 1..) = stderr.read(&mut chunk) {
                let words = &mut lock(&for_words).last_words;
                words.drain(..(words.len() + count).saturating_sub(MAX_LAST_WORDS));
                words.extend(&chunk[..count]);
            }
        });
        let reading = thread::spawn(move || {
            let is_well_formed = read_messages(&mut child, &for_answers, &*notify).is_some();
            if !is_well_formed {
                lock(&for_answers).request_stop();
            }
            lock(&for_answers).pid = None;
            let status = child.wait();
            has_spoken.recv_timeout(LAST_WORDS_PATIENCE).ok();
            let mut state = lock(&for_answers);
            let words = text::printable(String::from_utf8_lossy(&state.last_words).trim());
            let end = match status {
                _ if !is_well_formed => "vmtool serve broke the protocol, and was stopped".to_owned(),
                Ok(status) if status.success() => ORDERLY_END.to_owned(),
                Ok(status) if words.is_empty() => format!("vmtool serve has ended ({status})"),
                _ => words,
            };
            state.waiting.drain().for_each(|(_, reply)| reply(Err(end.clone())));
            (state.input, state.end) = (None, Some(end));
        });
        Ok(Self { state, reading: Mutex::new(Some(reading)) })
    }

    /// Sends a request, and returns its id. `reply` is called once, and must not block.
    pub fn begin(&self, method: &str, params: Value, reply: impl FnOnce(Answer) + Send + 'static) -> u64 {
        let mut state = lock(&self.state);
        state.last_id += 1;
        let id = state.last_id;
        let line = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string();
        match &state.input {
            // The server's refusal would have no id.
            _ if line.len() >= MAX_FRAME => reply(Err(FrameError::TooLong.to_string())),
            None => reply(Err(state.end.as_deref().unwrap_or(ORDERLY_END).to_owned())),
            Some(input) => {
                input.send(line).ok();
                state.waiting.insert(id, Box::new(reply));
            }
        }
        id
    }

    pub fn cancel(&self, id: u64) {
        self.begin("cancel", json!({"id": id}), drop);
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).end.is_some()
    }

    /// Like [`close`](Self::close), but waits for neither calls in flight nor a boot.
    pub fn terminate(&self) -> Result<(), String> {
        lock(&self.state).request_stop();
        self.close()
    }

    /// Waits until the process has gone.
    pub fn close(&self) -> Result<(), String> {
        lock(&self.state).input = None;
        lock(&self.reading).take().map(JoinHandle::join);
        lock(&self.state).end.clone().filter(|end| end != ORDERLY_END).map_or(Ok(()), Err)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close().ok();
    }
}

/// Until the output ends. `None` for a malformed message, which a far side could send.
fn read_messages(child: &mut Child, state: &Mutex<State>, notify: &dyn Fn(&str)) -> Option<()> {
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
        } else if let Some(reply) = message["id"].as_u64().and_then(|id| lock(state).waiting.remove(&id)) {
            let failure = message["error"]["message"].as_str().map(text::printable);
            reply(failure.map_or_else(|| Ok(message["result"].take()), Err));
        }
    }
}
