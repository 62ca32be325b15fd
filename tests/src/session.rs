//! A client of `vmtool serve`.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use base64::Engine;
use serde_json::{Value, json};

use crate::find_helper;

/// How long to wait for a message. It is long because the rig runs a VM inside an emulated one.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(900);

/// A running `vmtool serve`, or another JSON-RPC server on standard streams. Dropping it closes the process's input,
/// and waits for the process to end.
pub struct Session {
    /// The process.
    pub child: Child,
    /// The messages of the `notice` notifications so far.
    pub notices: Vec<String>,
    receipts: VecDeque<String>,
    messages: Receiver<Value>,
    last_id: u64,
    /// The responses that `finish` has not returned yet, by request id.
    responses: HashMap<u64, Value>,
    /// The output of each `exec` request, by request id.
    outputs: HashMap<u64, Vec<u8>>,
}

impl Session {
    /// Starts `command`, which must speak the protocol.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || {
            for line in lines {
                if sender.send(serde_json::from_str(&line).unwrap()).is_err() {
                    break;
                }
            }
        });
        Self {
            child,
            notices: Vec::new(),
            receipts: VecDeque::new(),
            messages,
            last_id: 0,
            responses: HashMap::new(),
            outputs: HashMap::new(),
        }
    }

    /// Waits until the VM is up, and returns the id that `--session` takes.
    pub fn id(&mut self) -> String {
        self.call("info", json!({}))["id"].as_str().unwrap().to_owned()
    }

    /// Returns the process id of the helper with `role`, which is `__vmm` or `__egress`.
    #[track_caller]
    pub fn helper_pid(&self, role: &str) -> u32 {
        find_helper(self.child.id(), role).unwrap()
    }

    /// Sends one line as it is.
    pub fn send_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Waits for the next message, whatever it is.
    pub fn next_message(&mut self) -> Value {
        self.messages.recv_timeout(MESSAGE_TIMEOUT).expect("vmtool serve ended or fell silent")
    }

    /// Sends a request and returns its id.
    pub fn begin(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send_line(&json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}).to_string());
        self.last_id
    }

    /// Waits for one message, and stores it according to its kind.
    fn receive_message(&mut self) {
        let message = self.next_message();
        let params = &message["params"];
        match message["method"].as_str() {
            Some("notice") => self.notices.push(params["message"].as_str().unwrap().to_owned()),
            Some("receipt") => self.receipts.push_back(params["message"].as_str().unwrap().to_owned()),
            Some("output") => {
                let bytes = base64::prelude::BASE64_STANDARD.decode(params["data"].as_str().unwrap()).unwrap();
                self.outputs.entry(params["id"].as_u64().unwrap()).or_default().extend(bytes);
            }
            _ => {
                self.responses.insert(message["id"].as_u64().unwrap(), message);
            }
        }
    }

    /// Waits for the message of a `receipt` notification.
    pub fn next_receipt(&mut self) -> String {
        while self.receipts.is_empty() {
            self.receive_message();
        }
        self.receipts.pop_front().unwrap()
    }

    /// Waits for the whole response to a request.
    pub fn finish(&mut self, id: u64) -> Value {
        while !self.responses.contains_key(&id) {
            self.receive_message();
        }
        self.responses.remove(&id).unwrap()
    }

    /// Returns what an `exec` request has printed so far.
    pub fn output(&self, id: u64) -> String {
        String::from_utf8_lossy(self.outputs.get(&id).map_or(&[], Vec::as_slice)).into_owned()
    }

    /// Starts a command, waits until it has printed `ready`, and returns its request id.
    pub fn begin_until_ready(&mut self, command: &str) -> u64 {
        let id = self.begin("exec", json!({"command": command}));
        while !self.output(id).contains("ready") {
            assert!(!self.responses.contains_key(&id), "{}{}", self.output(id), self.responses[&id]);
            self.receive_message();
        }
        id
    }

    /// Sends a request, checks that it gets no error response, and returns its result.
    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        let id = self.begin(method, params);
        let response = self.finish(id);
        assert!(response.get("result").is_some(), "{response}");
        response["result"].clone()
    }

    /// Calls a tool, and returns the text of its result.
    #[track_caller]
    pub fn text(&mut self, tool: &str, arguments: Value) -> String {
        self.call(tool, arguments)["content"][0]["text"].as_str().unwrap().to_owned()
    }

    /// Runs each script, and checks that it fails with a note that names `rule`.
    #[track_caller]
    pub fn denied(&mut self, rule: &str, scripts: &[impl AsRef<str>]) {
        for script in scripts {
            let script = script.as_ref();
            let result = self.call("bash", json!({"command": format!("set -e\n{script}")}));
            let text = result["content"][0]["text"].as_str().unwrap();
            let has_note = text.contains(&format!("\n\n[vmtool: rule {rule} refused "));
            assert!(result["isError"] == true && has_note, "expected {rule} for: {script}\n{text}");
        }
    }

    /// Runs a script, checks that it succeeds and that its only note is about held changes, and returns that note.
    #[track_caller]
    pub fn held(&mut self, script: &str) -> String {
        let id = self.begin("exec", json!({"command": format!("set -e\n{script}")}));
        let result = self.finish(id)["result"].clone();
        let note = result["notes"][0].as_str().unwrap_or_default();
        let is_held = note.starts_with("[vmtool: held ") && result["notes"][1].is_null();
        assert!(result["exitCode"] == 0 && is_held, "{script}\n{}{result}", self.output(id));
        note.to_owned()
    }

    /// Runs a script, checks that it succeeds and gets no note, and returns its output.
    #[track_caller]
    pub fn allowed(&mut self, script: &str) -> String {
        let id = self.begin("exec", json!({"command": format!("set -e\n{script}")}));
        let response = self.finish(id);
        let result = &response["result"];
        assert!(result["exitCode"] == 0 && result["notes"] == json!([]), "{script}\n{}{response}", self.output(id));
        self.output(id)
    }

    /// Runs a script with `set -e`, checks that it succeeds, and returns its output.
    ///
    /// In the script, `not COMMAND` asserts that a command fails. `! COMMAND` would not, since `set -e` ignores it.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        let id = self.begin("exec", json!({"command": format!("set -e; not() {{ ! \"$@\"; }}\n{script}")}));
        let response = self.finish(id);
        assert_eq!(response["result"]["exitCode"], 0, "{script}\n{}{response}", self.output(id));
        self.output(id)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.child.wait().ok();
    }
}
