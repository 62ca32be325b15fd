//! What the agent needs to boot.
//!
//! The initial RAM disk holds only the [`Startup`], so that one snapshot of a guest serves every project. The [`Setup`]
//! comes first on the [`CONTROL_PORT`], as its length in four little-endian bytes and then its JSON.

use std::net::Ipv4Addr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

/// The file in the RAM disk that holds the [`Startup`].
pub const STARTUP_FILE: &str = "startup.json";
/// The line that the agent prints on the console when the guest can be saved as a snapshot.
pub const SNAPSHOT_READY_LINE: &str = "vmtool agent: ready for the snapshot";
/// The virtio-fs tag of the host's tools, whose share 0 becomes the root's lower layer.
pub const ROOT_TAG: &str = "tools";
/// The virtio-fs tag of the workspace and the other mounts.
pub const MOUNTS_TAG: &str = "mounts";
/// The guest folder that holds every share of [`MOUNTS_TAG`], each in a subfolder named by its number.
pub const SHARES: &str = "/run/vmtool/shares";
/// The serial number of the scratch disk, which disappears with the VM.
pub const SCRATCH_DISK: &str = "scratch";
/// The serial number of the kept disk, which outlives the VM.
pub const KEPT_DISK: &str = "kept";
/// The serial number of the disk that holds an image.
pub const IMAGE_DISK: &str = "image";
/// Where the guest has the workspace, besides its host path.
pub const WORKSPACE: &str = "/workspace";
/// The guest's socket of the filter in front of the user's ssh agent.
pub const SSH_AGENT_SOCKET: &str = "/run/vmtool/ssh-agent.sock";
/// The guest folder that holds the trusted certificates, if those differ from the system's.
pub const TRUST_FOLDER: &str = "/run/vmtool/trust";
/// Patterns of the variables that the guest's sudo passes on besides its usual ones. They name the trusted certificates.
pub const SUDO_KEPT_VARIABLES: &str = "*_CA_* *CERT* *CAINFO *_ROOTS_FILE_PATH";
/// The guest's process limit is its memory divided by this. It is twice what a small process takes, so that a fork bomb
/// runs out of processes before it runs out of memory.
pub const MEMORY_PER_PROCESS: u64 = 512 << 10;
/// The host's vsock port for the agent's JSON-RPC connection.
pub const CONTROL_PORT: u32 = 1;

/// Group ids that no user has. The agent makes a FUSE request under one of them to tell the file server that the
/// request only replays a change that the host has made.
pub mod replay_group {
    /// Creating a name, or touching a file.
    pub const CREATE: u32 = u32::MAX - 4;
    /// Removing a file.
    pub const REMOVE_FILE: u32 = u32::MAX - 5;
    /// Removing a folder.
    pub const REMOVE_FOLDER: u32 = u32::MAX - 6;
    /// Dropping a file's cached pages.
    pub const DROP_PAGES: u32 = u32::MAX - 7;
}

/// What the agent does before it can talk to the host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Startup {
    /// Files in the RAM disk to load as kernel modules, in order.
    pub modules: Vec<String>,
    /// The balloon driver's modules, which are loaded after the boot.
    pub balloon_modules: Vec<String>,
    /// Whether to print the [`SNAPSHOT_READY_LINE`] then, and to wait for a line on the console before using any device.
    pub is_for_snapshot: bool,
}

/// The description of the guest that the agent sets up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    /// Random bytes, which make this guest's random numbers differ from those of others from the same snapshot.
    pub entropy: [u8; 32],
    /// The host's time.
    pub now: SystemTime,
    /// The host's user, who is recreated in the guest.
    pub user: User,
    /// Whether commands run as the guest's root instead.
    pub as_root: bool,
    /// Whether commands may become root.
    pub allows_sudo: bool,
    /// The host's accounts for its services.
    pub system_accounts: SystemAccounts,
    /// Small files to make for root.
    pub system_files: Vec<SystemFile>,
    /// The workspace's path on the host, at which it is mounted too.
    pub host_workspace: String,
    /// The path of the workspace that the file tools use in their results.
    pub workdir: String,
    /// Where the shares go, parents first.
    pub mounts: Vec<Mount>,
    /// Symlinks to make: the link, then its target.
    pub links: Vec<(String, String)>,
    /// Small files to make for the user: the path, then the content.
    pub files: Vec<(String, Bytes)>,
    /// The guest's network settings.
    pub network: Network,
    /// Whether the root's lower layer is the [`IMAGE_DISK`], and not the host's tools.
    pub has_image: bool,
    /// Whether the root's upper layer is on the [`KEPT_DISK`].
    pub is_kept: bool,
    /// Whether to listen on the [`SSH_AGENT_SOCKET`].
    pub has_ssh_agent: bool,
    /// The subfolders of the workspace for which the guest has a separate folder (`--guest-dir`).
    pub guest_folders: Vec<GuestFolder>,
    /// The level at which the agent traces to the console, if tracing is on.
    pub trace_level: Option<String>,
}

/// Accounts that packages have made for their services, without any password.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SystemAccounts {
    /// Their lines for `/etc/passwd`.
    pub passwd: String,
    /// Their lines for `/etc/group`.
    pub group: String,
}

/// A text file that belongs to root.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SystemFile {
    /// Its guest path.
    pub path: String,
    /// Its content.
    pub content: String,
    /// Its permissions.
    pub mode: u32,
}

/// A folder on one of the guest's disks that is mounted over a subfolder of the workspace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GuestFolder {
    /// Its name on the disk, which differs for each workspace.
    pub name: String,
    /// The guest paths that it is mounted at: one for each place where the workspace is mounted.
    pub mount_points: Vec<String>,
}

/// The guest's side of its network.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Network {
    /// Its own address.
    pub address: Ipv4Addr,
    /// Its router and name server.
    pub gateway: Ipv4Addr,
    /// Certificate stores to replace with symlinks, if they exist: the store's path, then that of vmtool's replacement.
    pub trust_stores: Vec<(String, String)>,
}

/// The host's user, whose account the agent recreates in the guest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    /// The login name.
    pub name: String,
    /// The user id.
    pub uid: u32,
    /// The id of the primary group.
    pub gid: u32,
    /// The ids of the supplementary groups.
    pub groups: Vec<u32>,
    /// The path of the home folder, which is the same as on the host.
    pub home: String,
    /// The file mode creation mask.
    pub umask: u32,
}

/// Where a share is mounted in the guest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    /// The share's number.
    pub share: usize,
    /// A single file in the share to put there, instead of all of it.
    pub file: Option<String>,
    /// The guest path.
    pub at: String,
    /// Whether it is mounted read-write. This only lets programs see the truth early, because the host enforces it.
    pub writable: bool,
}
