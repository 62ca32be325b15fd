//! A client of the QEMU Machine Protocol (QMP). It is used only before the guest has been given any work.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

/// A connection to QEMU's monitor.
pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// The socket, on which a descriptor can be passed with a command.
    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    /// Sends commands without waiting for their replies. If one fails, the next wait for an event does.
    pub fn send(&mut self, commands: impl IntoIterator<Item = Value>) -> io::Result<()> {
        let lines: String = commands.into_iter().map(|command| format!("{command}\n")).collect();
        self.0.get_mut().write_all(lines.as_bytes())
    }

    /// Waits for the event `name`, and returns its data.
    pub fn wait_for_event(&mut self, name: &str) -> io::Result<Value> {
        for line in (&mut self.0).lines() {
            let mut message: Value = serde_json::from_str(&line?)?;
            if let Some(error) = message.get("error") {
                return Err(io::Error::other(format!("QEMU refused a command: {}", error["desc"])));
            }
            if message["event"] == name {
                return Ok(message["data"].take());
            }
        }
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "QEMU has exited"))
    }

    /// Waits until the migration that is under way has succeeded.
    pub fn wait_for_migration(&mut self) -> io::Result<()> {
        loop {
            match self.wait_for_event("MIGRATION")?["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => return Err(io::Error::other("QEMU's migration has failed")),
                _ => {}
            }
        }
    }
}

/// Builds a command. `arguments` is an object.
pub fn command(name: &str, arguments: Value) -> Value {
    json!({ "execute": name, "arguments": arguments })
}
