//! The status as data, which is also the output of `status --json`.

use std::path::PathBuf;

use serde::Serialize;
use vmtool_protocol::session::Info;
use vmtool_sandbox::probes::Finding;
use vmtool_settings::env::Dropped;
use vmtool_settings::host_side::Warning;
use vmtool_settings::host_tools::Toolchain;

use super::network::NetworkStatus;

/// Programs read this: fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: &'static str,
    pub can_run: bool,
    /// Why not, each with its cure.
    pub problems: Vec<String>,
    pub machine: Option<&'static str>,
    pub kvm_unavailable: Option<String>,
    /// Null until it has been fetched, and while it is damaged.
    pub kernel: Option<String>,
    pub config_file: PathBuf,
    /// Null if the folder would be refused; `notices` says why.
    pub workspace: Option<PathBuf>,
    pub shared: Vec<Shared>,
    /// If there is one, the next two are empty.
    pub image: Option<String>,
    pub system: Vec<PathBuf>,
    pub toolchains: Vec<Toolchain>,
    pub keep: Option<String>,
    pub guest_dirs: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub dropped_env: Vec<Dropped>,
    pub guarded: Guarded,
    pub policy: Vec<String>,
    pub network: NetworkStatus,
    /// Null if calls are not journalled.
    pub undo: Option<Undo>,
    pub confinement: Vec<Confinement>,
    pub limits: Limits,
    /// What still runs on the host.
    pub warnings: Vec<Warning>,
    /// Null without `--check`.
    pub probes: Option<Vec<Finding>>,
    pub notices: Vec<String>,
    pub sessions: Vec<Info>,
}

#[derive(Serialize)]
pub struct Shared {
    pub host: PathBuf,
    pub guest: String,
    pub writable: bool,
}

/// Besides the built-in rules for git and for secrets.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Guarded {
    pub agent_files: &'static [&'static str],
    pub host_files: Vec<PathBuf>,
    pub deny_write: Vec<String>,
    pub allow_write: Vec<String>,
    pub deny_read: Vec<String>,
    pub allow_read: Vec<String>,
    pub allow_git_config: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Undo {
    pub journal: PathBuf,
    pub max_bytes: u64,
    pub max_age_seconds: u64,
}

#[derive(Serialize)]
pub struct Confinement {
    pub layer: &'static str,
    pub active: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub cpus: Option<u8>,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Roughly: the guest works it out from the memory that its kernel leaves.
    pub processes: u64,
}
