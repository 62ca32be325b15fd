//! The temporary workspace, config and state in which the self-test runs vmtool, and its sessions there.

use std::error::Error;
use std::fs;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use vmtool_base::user::User;
use vmtool_base::{helper, shutdown};
use vmtool_protocol::session::Info;
use vmtool_protocol::tool::{Content, ToolResult};
use vmtool_settings::VmSize;

use crate::client::Connection;

/// The name and port under which the guest reaches a server that sends back what it gets.
pub const ECHO_SERVER: (&str, u16) = ("echo.test", 7);
/// No script takes nearly this many seconds, even under two layers of emulation.
const SCRIPT_TIMEOUT: u32 = 600;

/// The result of a step of the self-test.
pub type Outcome<T> = Result<T, Box<dyn Error>>;

/// How a VM starts.
#[derive(Clone, Copy)]
pub enum Start {
    /// From the snapshot, if the machine has one.
    Default,
    Cold,
}

impl Start {
    /// The name of the folder that holds its config.
    fn config_folder(self) -> &'static str {
        match self {
            Self::Default => "config",
            Self::Cold => "config-cold",
        }
    }
}

/// Dropping it removes its folder.
pub struct TestBed {
    folder: TempDir,
    pub workspace: PathBuf,
    pub size: VmSize,
    /// The option that leads [`ECHO_SERVER`] to its port on the host's loopback.
    echo_mapping: String,
}

impl TestBed {
    pub fn new(user: &User, machine: &str, size: VmSize) -> Outcome<Self> {
        // /tmp is often in RAM, where a sync costs nothing.
        let parent = Path::new(user.env.get("TMPDIR").filter(|path| !path.is_empty()).map_or("/var/tmp", |path| path));
        let folder = tempfile::Builder::new().prefix("vmtool-self-test-").tempdir_in(parent).map_err(|error| {
            format!("cannot make a folder in {}: {error}; set TMPDIR to one that you can write", parent.display())
        })?;
        let workspace = folder.path().join("workspace");
        fs::create_dir(&workspace)?;
        for (start, more) in [(Start::Default, ""), (Start::Cold, "snapshot = false\n")] {
            let config = folder.path().join(start.config_folder()).join("vmtool");
            fs::create_dir_all(&config)?;
            let keys = format!("backend = '{machine}'\ncpus = {}\nmemory = '{}'\n{more}", size.cpus, size.memory);
            fs::write(config.join("config.toml"), keys)?;
        }
        let (name, port) = ECHO_SERVER;
        let echo_mapping = format!("--map-host={name}:{port}=127.0.0.1:{}", start_echo_server()?);
        Ok(Self { folder, workspace, size, echo_mapping })
    }

    fn vmtool(&self, start: Start) -> Command {
        let mut command = helper::command("/proc/self/exe".as_ref());
        command.arg0("vmtool").current_dir(&self.workspace);
        command.env("XDG_CONFIG_HOME", self.folder.path().join(start.config_folder()));
        command.env("XDG_STATE_HOME", self.folder.path().join("state"));
        command
    }

    /// Runs vmtool to its end, and returns its output.
    pub fn run(&self, start: Start, arguments: &[&str]) -> Outcome<String> {
        shutdown::check()?;
        let output = self.vmtool(start).args(arguments).stderr(Stdio::piped()).output()?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(
                format!("'vmtool {}' failed ({}): {}", arguments.join(" "), output.status, stderr.trim()).into()
            );
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn make_snapshot(&self) -> Outcome<()> {
        self.run(Start::Default, &["setup"]).map(drop)
    }

    /// Starts a session, and waits until its VM is up.
    pub fn serve(&self, start: Start) -> Outcome<Guest> {
        let mut command = self.vmtool(start);
        command.args(["serve", "--root", &self.echo_mapping]);
        let connection = Connection::start(command, Arc::new(|_| ()))?;
        Ok(Guest { info: request(&connection, "info", json!({}))?, connection })
    }
}

/// Starts a server for one connection, and returns its port.
fn start_echo_server() -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    let echo = move || listener.accept().and_then(|(stream, _)| io::copy(&mut &stream, &mut &stream));
    std::thread::Builder::new().spawn(echo)?;
    Ok(port)
}

/// A running session, whose commands run as the guest's root.
pub struct Guest {
    connection: Connection,
    pub info: Info,
}

impl Guest {
    pub fn request<T: DeserializeOwned>(&self, method: &str, params: Value) -> Outcome<T> {
        request(&self.connection, method, params)
    }

    /// Calls a tool, and returns its text. It is an error if the tool reports one.
    pub fn tool(&self, name: &str, arguments: Value) -> Outcome<String> {
        let ToolResult { content, is_error, .. } = self.request(name, arguments)?;
        let Some(Content::Text { text }) = content.into_iter().next() else { return Err("a tool gave no text".into()) };
        if is_error { Err(text.into()) } else { Ok(text) }
    }

    /// Runs a bash script that stops at its first failure, and returns its output without the final line break.
    pub fn sh(&self, script: &str) -> Outcome<String> {
        let command = format!("set -euo pipefail; export LC_ALL=C\n{script}");
        Ok(self.tool("bash", json!({"command": command, "timeout": SCRIPT_TIMEOUT}))?.trim_end().to_owned())
    }
}

fn request<T: DeserializeOwned>(connection: &Connection, method: &str, params: Value) -> Outcome<T> {
    shutdown::check()?;
    let (sender, answer) = mpsc::channel();
    connection.begin(method, params, move |result| {
        // The receiver waits just below, so this cannot fail.
        sender.send(result).ok();
    });
    Ok(serde_json::from_value(answer.recv()??)?)
}
