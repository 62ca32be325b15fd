//! The status as data, which is also the output of `status --json`.

use std::path::PathBuf;

use serde::Serialize;
use vmtool_protocol::session::Info;
use vmtool_sandbox::probes::Finding;
use vmtool_settings::config::{DockerImage, SshHost};
use vmtool_settings::env::DroppedVariable;
use vmtool_settings::host_tools::{Cache, Toolchain};
use vmtool_settings::pi_on_host::Warning;
use vmtool_settings::tool_settings::CarriedFile;

use super::network::NetworkStatus;
use super::snapshot::SnapshotStatus;

/// All that `vmtool status` reports. Programs read this, so fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: &'static str,
    pub can_run: bool,
    /// Why no VM can run, each with its cure.
    pub problems: Vec<String>,
    pub machine: Option<&'static str>,
    /// Why the kvm machine cannot run, if it cannot.
    pub kvm_unavailable: Option<String>,
    /// The kernel's name. It is null until the kernel has been fetched, and while it is damaged.
    pub kernel: Option<String>,
    pub snapshot: SnapshotStatus,
    pub config_file: PathBuf,
    /// It is null if the folder would be refused, and `notices` then says why.
    pub workspace: Option<PathBuf>,
    /// The fork that takes the changes to the workspace. It is null without `--fork`.
    pub fork: Option<String>,
    /// The names of all of the workspace's forks.
    pub forks: Vec<String>,
    pub shared: Vec<Shared>,
    /// The image's name. If there is one, `system` and `toolchains` are empty.
    pub image: Option<String>,
    pub system: Vec<PathBuf>,
    pub toolchains: Vec<Toolchain>,
    /// The settings files of which the guest gets filtered copies.
    pub settings_files: Vec<CarriedFile>,
    pub caches: Vec<Cache>,
    /// What the guest gets of the host's system packages. It is null if the host has no database that vmtool reads.
    pub packages: Option<Packages>,
    /// The guest path at which `pi`, `mcp`, `run` and `shell` start commands. It is null if `workspace` is.
    pub workdir: Option<String>,
    /// Whether commands may become root.
    pub sudo: bool,
    /// The name of the kept disk.
    pub keep: Option<String>,
    pub guest_dirs: Vec<PathBuf>,
    /// Whether the guest has a Docker daemon.
    pub docker: bool,
    /// The images that the host hands to that daemon.
    pub docker_images: Vec<DockerImage>,
    /// Whether git may sign with the user's ssh key.
    pub ssh_sign: bool,
    /// The servers that the guest may log in to with the user's ssh keys.
    pub ssh_hosts: Vec<SshHost>,
    pub hidden: Vec<PathBuf>,
    pub dropped_env: Vec<DroppedVariable>,
    pub guarded: Guarded,
    pub policy: Vec<String>,
    pub network: NetworkStatus,
    /// It is null if calls are not journalled.
    pub undo: Option<Undo>,
    pub confinement: Vec<Confinement>,
    pub limits: Limits,
    /// What Pi would still run on the host.
    pub warnings: Vec<Warning>,
    /// It is null without `--check`.
    pub probes: Option<Vec<Finding>>,
    pub notices: Vec<String>,
    pub sessions: Vec<Info>,
}

/// One place where the guest has a host folder or file.
#[derive(Serialize)]
pub struct Shared {
    pub host: PathBuf,
    pub guest: String,
    pub writable: bool,
}

/// What the guest gets of the host's system packages.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Packages {
    /// The files that are shared as long as they are world-readable, and as their package installed them.
    pub files: Vec<PathBuf>,
    pub databases: Vec<PathBuf>,
}

/// What the guard protects, besides its built-in rules for git and for secrets.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Guarded {
    pub agent_files: &'static [&'static str],
    pub host_files: Vec<PathBuf>,
    pub deny_write: Vec<String>,
    pub allow_write: Vec<String>,
    pub deny_read: Vec<String>,
    pub allow_read: Vec<String>,
    pub mask: Vec<String>,
    pub allow_git_config: Vec<String>,
}

/// The undo journal's folder and limits.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Undo {
    pub journal: PathBuf,
    pub max_bytes: u64,
    pub max_age_seconds: u64,
}

/// One of the mechanisms that confine the VMM.
#[derive(Serialize)]
pub struct Confinement {
    pub layer: &'static str,
    pub active: bool,
}

/// The VM's resources.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub cpus: Option<u8>,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// The approximate process limit. The guest works it out from the memory that its kernel leaves.
    pub processes: u64,
}
