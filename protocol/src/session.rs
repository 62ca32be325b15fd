//! The messages of `vmtool serve`, besides the tools' own. Clients depend on these: fields may only be added.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bytes::Bytes;
use crate::guest::Environment;

/// The version of this protocol that a session has unless its client asks for [`STRICT_VERSION`].
pub const VERSION: u32 = 1;
/// The version in which an unknown parameter is an error.
pub const STRICT_VERSION: u32 = 2;

/// Parameters of `initialize`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Initialize {
    /// The version that the client wants.
    pub protocol_version: u32,
    /// Whether the client has a user. If it has, it is sent each [`Prompt`].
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
    /// The guest path of the workspace at which commands start.
    pub guest_workspace: String,
    /// The guest's shell; null in `status` while no VM is up.
    pub shell: Option<String>,
    /// Why the host's changes are found by polling instead of inotify. It is empty if they are not.
    pub degraded: Vec<String>,
    /// The host paths that the guard has kept from being changed, and that `approve` could allow.
    #[serde(default)]
    pub refused: Vec<String>,
    /// MCP servers and settings by which Pi would run something on the host.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The network's current rules.
    #[serde(default)]
    pub allowed_hosts: Vec<String>,
    /// The hosts that are mapped to another address, as `--map-host` takes them.
    #[serde(default)]
    pub mapped_hosts: Vec<String>,
    /// The published ports.
    #[serde(default)]
    pub published: Vec<Published>,
    /// The name of the fork that the session works in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<String>,
    /// How many of the workspace's held changes wait for the user.
    #[serde(default)]
    pub held: usize,
    /// The Kubernetes pod that the session runs in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
}

/// The method that says what a model should be told about the guest. Unlike `info`, it does not wait for the VM.
pub const DESCRIBE_GUEST: &str = "unstable/describeGuest";

/// Result of [`DESCRIBE_GUEST`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuestDescription {
    /// The guest path of the workspace at which commands start.
    pub workdir: String,
    /// Whether commands can act as root, with `sudo` or because they run as root.
    pub can_be_root: bool,
    /// The name of the fork that takes the guest's changes to the workspace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<String>,
}

/// Parameters of `exec`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// The shell command.
    pub command: String,
    /// Seconds after which its whole process tree is killed.
    pub timeout: Option<f64>,
    /// The environment that is filtered and given to the command, instead of the session's.
    pub env: Option<Environment>,
}

/// Result of `exec`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Executed {
    /// The exit code, or null if the command timed out or was aborted.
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

/// The notification with which the local end of `--remote` sends an exposed file to the remote end.
pub const PROVIDE: &str = "unstable/provide";

/// Parameters of [`PROVIDE`]: one piece of a file.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Provide {
    /// The file's absolute path on the local machine, which its copy in the guest gets too.
    pub path: String,
    /// Whether the copy gets execute permission.
    pub executable: bool,
    /// Whether this piece starts the file, and so replaces what was sent earlier. Other pieces are appended.
    pub is_first: bool,
    /// The bytes of this piece.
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
    /// A connection is waiting for the user's decision, which the client sends with `allowHost`.
    AskHost {
        /// The host and its port.
        host: String,
    },
    /// The guest has a new server.
    Listening {
        /// Its port.
        port: u16,
    },
    /// A call has changed files.
    Receipt {
        /// The call's name, as `vmtool undo` and `vmtool diff` take it.
        call: String,
        /// One line for the user.
        message: String,
        /// Whether the message warns about a file, or that the call cannot be undone.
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
    /// The decision.
    pub scope: DecisionScope,
}

/// The user's decision about a host, and how long it lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DecisionScope {
    /// Allows the host until no command is running.
    Once,
    /// Allows it until the session ends.
    Session,
    /// Allows it in this workspace's later sessions too.
    Project,
    /// Refuses what `askHost` asked about, until the session ends.
    No,
    /// Refuses it until no command is running.
    Dismissed,
}

/// Parameters of `publish`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Publish {
    /// The port or ports, as `--publish` takes them.
    pub port: String,
}

/// A published port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    /// The port on the host's loopback that clients connect to.
    pub host_port: u16,
    /// The port on the guest's loopback that their connections are forwarded to.
    pub guest_port: u16,
}
