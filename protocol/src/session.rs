//! The messages of `vmtool serve`, besides the tools' own. Clients depend on these: fields may only be added.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bytes::Bytes;
use crate::guest::Environment;

/// The version of this protocol.
pub const VERSION: u32 = 1;

/// Parameters of `initialize`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Initialize {
    /// The newest version that the client speaks.
    pub protocol_version: u32,
    /// Whether it has a user, for whom it takes each [`Prompt`].
    #[serde(default)]
    pub interactive: bool,
}

/// Result of `initialize`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Initialized {
    /// The version that the session will use: never newer than the client's.
    pub protocol_version: u32,
    /// vmtool's own version.
    pub version: String,
}

/// Result of `info`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    /// The session's id, for `--session`.
    pub id: String,
    /// The process that serves it.
    pub pid: u32,
    /// `kvm` or `qemu`.
    pub machine: String,
    /// The workspace on the host.
    pub host_workspace: String,
    /// The workspace in the guest.
    pub guest_workspace: String,
    /// The guest's shell; null in `status` while no VM is up.
    pub shell: Option<String>,
    /// Why the host's changes are found the slow way, if they are.
    pub degraded: Vec<String>,
    /// The host paths that the guard has kept from being changed, and that `approve` could open.
    #[serde(default)]
    pub refused: Vec<String>,
    /// MCP servers and settings by which Pi would run something on the host.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The network's rules as they are now.
    #[serde(default)]
    pub allowed_hosts: Vec<String>,
    /// The published ports.
    #[serde(default)]
    pub published: Vec<Published>,
}

/// Parameters of `exec`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// The shell command.
    pub command: String,
    /// Seconds after which its whole process tree is killed.
    pub timeout: Option<f64>,
    /// The environment to filter for it, instead of the session's.
    pub env: Option<Environment>,
}

/// Result of `exec`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Executed {
    /// Null if the command was killed for one of the next two reasons.
    pub exit_code: Option<u8>,
    /// It reached its time limit.
    pub timed_out: bool,
    /// It was cancelled.
    pub aborted: bool,
    /// Lines for the model, each starting with `[vmtool`.
    pub notes: Vec<String>,
}

/// The `output` notification.
#[derive(Debug, Serialize, Deserialize)]
pub struct Output {
    /// The id of the `exec` request.
    pub id: Value,
    /// The next bytes of its output.
    pub data: Bytes,
}

/// Parameters of `cancel`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Cancel {
    /// The id of the request to abort.
    pub id: Value,
}

/// Parameters of `expose`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Expose {
    /// Host files or folders of which the guest may have a read-only copy.
    pub paths: Vec<String>,
}

/// The notification by which the near side of a link sends an exposed file.
pub const PROVIDE: &str = "unstable/provide";

/// Parameters of [`PROVIDE`]: one piece of a file.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Provide {
    pub path: String,
    pub executable: bool,
    pub is_first: bool,
    pub data: Bytes,
}

/// Parameters of `approve`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Approve {
    /// Guarded files or folders that the user lets the next call change: host paths, or relative to the workspace.
    pub paths: Vec<String>,
}

/// The `notice` notification.
#[derive(Debug, Serialize, Deserialize)]
pub struct Notice {
    /// A sentence for the user.
    pub message: String,
}

/// The notifications that only an interactive client gets.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    /// A connection waits for `allowHost`.
    AskHost {
        /// With its port.
        host: String,
    },
    /// The guest has a new server.
    Listening {
        /// Its port.
        port: u16,
    },
    /// A call has changed files.
    Receipt {
        /// As `vmtool undo` and `vmtool diff` take it.
        call: String,
        /// One line for the user.
        message: String,
        /// Whether it flags a file, or that the call cannot be undone.
        warning: bool,
    },
}

impl Prompt {
    /// The notification's name.
    pub fn method(&self) -> &'static str {
        match self {
            Self::AskHost { .. } => "askHost",
            Self::Listening { .. } => "listening",
            Self::Receipt { .. } => "receipt",
        }
    }
}

/// Parameters of `allowHost`.
#[derive(Debug, Serialize, Deserialize)]
pub struct AllowHost {
    /// A rule, as `--allow-host` takes it.
    pub host: String,
    /// For how long.
    pub scope: Scope,
}

/// The user's word on a host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    /// Until no command is running.
    Once,
    /// Until the session ends.
    Session,
    /// In this workspace's later sessions too.
    Project,
    /// Refuses what `askHost` asked, for the session.
    No,
    /// Refuses it until no command is running.
    Dismissed,
}

/// Parameters of `publish`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Publish {
    /// As `--publish` takes it.
    pub port: String,
}

/// A port on the host's loopback, and the guest's to which it leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs, reason = "described above")]
pub struct Published {
    pub host_port: u16,
    pub guest_port: u16,
}
