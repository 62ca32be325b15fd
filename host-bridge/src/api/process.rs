//! Processes in the public Rust interface.

use std::fmt;
use std::time::Duration;

use serde_json::json;
use vmtool_protocol::process::{Ended, OutputStream, Run, TerminalSize};

use super::Session;
use super::transfer::{Transfer, WINDOW};
use crate::error::{Error, ErrorKind};

/// A process to run in the VM.
#[derive(Debug, Clone)]
pub struct Command(Run);

impl Command {
    /// Prepares to run a program with its arguments, without a shell.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(Run { argv: Some(argv.into_iter().map(Into::into).collect()), ..Run::default() })
    }

    /// Prepares to run a line in the VM's shell.
    pub fn shell(line: impl Into<String>) -> Self {
        Self(Run { command: Some(line.into()), ..Run::default() })
    }

    /// Starts it in a folder of the VM, which may be relative to the workspace.
    #[must_use]
    pub fn cwd(self, folder: impl Into<String>) -> Self {
        Self(Run { cwd: Some(folder.into()), ..self.0 })
    }

    /// Adds a variable. One that the environment filter drops gets a note instead.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Runs it as one of the VM's accounts, given by its name or its id.
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        Self(Run { user: Some(user.into()), ..self.0 })
    }

    /// Kills it, and all that it has started, after `limit`.
    #[must_use]
    pub fn timeout(self, limit: Duration) -> Self {
        Self(Run { timeout: Some(limit.as_secs_f64()), ..self.0 })
    }

    /// Keeps its standard input open for [`Process::write_stdin`]. Otherwise that input is empty.
    #[must_use]
    pub fn stdin(self) -> Self {
        Self(Run { stdin: true, ..self.0 })
    }

    /// Gives it a terminal, whose input is open and whose output counts as [`Stream::Stdout`].
    #[must_use]
    pub fn terminal(self, rows: u16, columns: u16) -> Self {
        Self(Run { terminal: Some(TerminalSize { rows, columns }), ..self.0 })
    }
}

/// One of a process's output streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// How a process ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Exit {
    /// The exit code, which is 128 + n for signal n. It is `None` after a timeout or [`Process::kill`].
    pub code: Option<u8>,
    /// Whether it was killed at its time limit.
    pub timed_out: bool,
    /// Why the program could not be started, if it could not. The code is then 126 or 127, as in a shell.
    pub start_failure: Option<ErrorKind>,
    /// The call's name, for [`Session::diff`] and [`Session::undo`].
    pub call: String,
    /// What vmtool has to tell the model, such as why something was refused.
    pub notes: Vec<String>,
}

/// How a process ended, with the output that had not been read before.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub exit: Exit,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

/// A process in the VM, which several threads can use at once. Dropping it kills the process.
///
/// As with a pipe, the process waits while a few MiB of its output are unread.
pub struct Process<'s>(Transfer<'s>);

impl Session {
    /// Starts a process, and returns at once. If it cannot be started, [`Process::wait`] says so.
    pub fn spawn(&self, command: &Command) -> Process<'_> {
        Process(Transfer::begin(&self.connection, "run", json!(Run { window: Some(WINDOW), ..command.0.clone() })))
    }

    /// Runs a process to its end, and returns all its output. An exit code other than 0 is not an `Err`.
    pub fn run(&self, command: &Command) -> Result<Output, Error> {
        self.spawn(command).wait()
    }
}

impl Process<'_> {
    /// Sends bytes to its standard input, and waits while the process is behind. Returns whether it still takes input.
    pub fn write_stdin(&self, bytes: &[u8]) -> Result<bool, Error> {
        self.0.send(bytes)
    }

    /// Ends its standard input.
    pub fn close_stdin(&self) -> Result<(), Error> {
        self.0.end_input()
    }

    /// Waits for its next output. There is none once it has ended.
    pub fn read(&self) -> Option<(Stream, Vec<u8>)> {
        let chunk = self.0.next_chunk()?;
        Some((if chunk.stream == OutputStream::Stderr { Stream::Stderr } else { Stream::Stdout }, chunk.data.0))
    }

    /// Sends a signal, by its number, to its process group. Returns whether it was still running.
    pub fn signal(&self, signal: u8) -> Result<bool, Error> {
        self.0.control("signal", json!({"signal": signal}))
    }

    /// Changes the size of its terminal. Returns whether it was still running, and has one.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<bool, Error> {
        self.0.control("resize", json!({"terminal": TerminalSize { rows, columns }}))
    }

    /// Kills it, and all that it has started.
    pub fn kill(&self) {
        self.0.cancel();
    }

    /// Waits until it has ended, and collects its remaining output in memory.
    pub fn wait(self) -> Result<Output, Error> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while let Some((stream, bytes)) = self.read() {
            if stream == Stream::Stdout { &mut stdout } else { &mut stderr }.extend(bytes);
        }
        let Ended { exit_code, timed_out, start_failure, call, notes, .. } = self.0.finish()?;
        Ok(Output { exit: Exit { code: exit_code, timed_out, start_failure, call, notes }, stdout, stderr })
    }
}

impl fmt::Debug for Process<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Process").finish_non_exhaustive()
    }
}
