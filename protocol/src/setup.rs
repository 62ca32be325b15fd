//! What the agent needs to boot. It travels in the initial RAM disk, so no round trip delays the start.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

/// The file in the RAM disk that holds the [`Setup`].
pub const SETUP_FILE: &str = "setup.json";
/// The virtio-fs tag of the host's tools, whose share 0 becomes the root's lower layer.
pub const ROOT_TAG: &str = "tools";
/// The virtio-fs tag of the workspace and the other mounts.
pub const MOUNTS_TAG: &str = "mounts";
/// Where the guest has all shares of that tag, by number.
pub const SHARES: &str = "/run/vmtool/shares";
/// The serial number of the disk that goes with the VM.
pub const SCRATCH_DISK: &str = "scratch";
/// That of the disk that outlives it.
pub const KEPT_DISK: &str = "kept";
/// That of the disk that holds an image.
pub const IMAGE_DISK: &str = "image";
/// Where the guest has the workspace, and where commands start.
pub const WORKSPACE: &str = "/workspace";
/// The guest allows one process for so much memory: twice what a small one takes, so that a fork bomb meets this
/// limit first.
pub const MEMORY_PER_PROCESS: u64 = 512 << 10;
/// The host port of the control connection.
pub const CONTROL_PORT: u32 = 1;

/// Group ids that no user has. The agent takes one to mark a request as acting out a change of the host's.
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

/// The guest to build.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    /// Files in the RAM disk to load as kernel modules, in order.
    pub modules: Vec<String>,
    /// Those to load after the boot.
    pub balloon_modules: Vec<String>,
    /// The host's user, who is recreated in the guest.
    pub user: User,
    /// Whether commands run as the guest's root instead.
    pub as_root: bool,
    /// The workspace's path on the host, at which it is mounted too.
    pub host_workspace: String,
    /// Where the shares go, parents first.
    pub mounts: Vec<Mount>,
    /// Symlinks to make: the link, then its target.
    pub links: Vec<(String, String)>,
    /// Small files to make for the user: the path, then the content.
    pub files: Vec<(String, Bytes)>,
    /// Its network.
    pub network: Network,
    /// Whether the root's lower layer is the [`IMAGE_DISK`], and not the host's tools.
    pub has_image: bool,
    /// Whether its upper layer is on the [`KEPT_DISK`].
    pub is_kept: bool,
    /// Subfolders of the workspace that the guest has its own of.
    pub own_folders: Vec<OwnFolder>,
    /// The level at which the agent traces to the console, if tracing is on.
    pub trace_level: Option<String>,
}

/// See [`Setup::own_folders`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OwnFolder {
    /// Its name on the disk, which differs for each workspace.
    pub name: String,
    /// The guest paths that it covers.
    pub places: Vec<String>,
}

/// The guest's side of its network.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Network {
    /// Its own address.
    pub address: Ipv4Addr,
    /// Its router and name server.
    pub gateway: Ipv4Addr,
    /// Stores of certificates to replace with symlinks, where they exist: the store, then ours.
    pub trust_stores: Vec<(String, String)>,
}

/// A user.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub umask: u32,
}

/// A share's place in the guest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    /// The share's number.
    pub share: usize,
    /// A single file in the share to put there, instead of all of it.
    pub file: Option<String>,
    /// The guest path.
    pub at: String,
    /// Only so that programs see the truth early; the host enforces it.
    pub writable: bool,
}
