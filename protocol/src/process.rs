//! The messages of `vmtool serve` for processes and for streams. Clients depend on these: fields may only be added.
//!
//! A process or a transfer is named by the id of the request that has started it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bytes::Bytes;
use crate::error::ErrorKind;
use crate::guest::{Environment, WindowSize};

/// Parameters of `run` and `spawn`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Run {
    /// The program and its arguments. Exactly one of this and `command` must be given.
    pub argv: Option<Vec<String>>,
    /// A command for the shell.
    pub command: Option<String>,
    /// The guest folder to start in, which may be relative to the workspace.
    pub cwd: Option<String>,
    /// Variables to add to the session's. They pass the environment filter.
    pub env: Environment,
    /// The name or the id of the guest's account to run as.
    pub user: Option<String>,
    /// Seconds after which its whole process tree is killed.
    pub timeout: Option<f64>,
    /// Whether its standard input comes from `input` requests. Otherwise it is empty, unless there is a terminal.
    pub stdin: bool,
    /// Whether its standard error goes to its standard output.
    pub merge_stderr: bool,
    /// If given, its standard streams are a terminal of this size.
    pub terminal: Option<TerminalSize>,
    /// How many bytes of output may be sent before the client has acknowledged them.
    pub window: Option<u32>,
    /// The variables that the local end of `--remote` has dropped from `env`.
    #[serde(rename = "unstable/dropped", skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<String>,
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

impl From<TerminalSize> for WindowSize {
    fn from(TerminalSize { rows, columns }: TerminalSize) -> Self {
        Self { rows, columns, width_in_pixels: 0, height_in_pixels: 0 }
    }
}

/// Result of `spawn`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spawned {
    /// The process's id in the guest, or null if it has ended already.
    pub pid: Option<u32>,
}

/// Result of `run` and `wait`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ended {
    /// The exit code, or null if vmtool has killed the process.
    pub exit_code: Option<u8>,
    /// It reached its time limit.
    pub timed_out: bool,
    /// It was cancelled.
    pub aborted: bool,
    /// Why the program could not be started, if it could not. The exit code is then 126 or 127, as in a shell.
    pub start_failure: Option<ErrorKind>,
    /// The call's name, as `diff` and `undo` take it.
    pub call: String,
    /// Lines for the model, each starting with `[vmtool`.
    pub notes: Vec<String>,
}

/// Which of a process's output streams some bytes are from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputStream {
    /// Standard output, a terminal's output, or the content of a file.
    Stdout,
    /// Standard error.
    Stderr,
}

/// The `output` notification of every method but `exec`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Chunk {
    /// The id of the request.
    pub id: Value,
    /// Where the bytes are from.
    pub stream: OutputStream,
    /// The next bytes.
    pub data: Bytes,
}

/// Parameters of `input`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Input {
    /// The id of the request that takes the input.
    pub id: Value,
    /// The next bytes.
    #[serde(default)]
    pub data: Bytes,
    /// Whether the input ends after them.
    #[serde(default)]
    pub end: bool,
}

/// Parameters of `acknowledge`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Acknowledge {
    /// The id of a request that has a `window`.
    pub id: Value,
    /// How many more bytes of its output the client has consumed.
    pub bytes: u32,
}

/// Parameters of `signal`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Signal {
    /// The id of the `run` or `spawn` request.
    pub id: Value,
    /// The signal's number on Linux, from 1 to 31.
    pub signal: u8,
}

/// Parameters of `resize`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resize {
    /// The id of the `run` or `spawn` request.
    pub id: Value,
    /// The new size.
    pub terminal: TerminalSize,
}

/// Parameters of `wait`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wait {
    /// The id of the `spawn` request.
    pub id: Value,
}
