//! The error for settings that cannot be resolved.

use std::io;
use std::path::PathBuf;

use crate::config::ConfigError;

/// A mistake in the flags or the config, or a workspace or mount that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot use {} as the workspace; name an existing folder with --workspace", .0.display())]
    NoWorkspace(PathBuf, #[source] io::Error),
    #[error("{} holds your whole home folder, so it is refused as the workspace; start in a project's folder, or pass --force-workspace", .0.display())]
    WorkspaceHoldsHome(PathBuf),
    #[error("cannot share {} with a VM: it is inside {}, which holds vmtool's or Pi's own settings or state; choose another folder", .0.display(), .1.display())]
    PrivatePathShared(PathBuf, PathBuf),
    #[error("a regular expression in [policy] cannot be used")]
    Policy(#[from] regex::Error),
    #[error("the path {} is not UTF-8; rename it", .0.display())]
    NotUtf8(PathBuf),
    #[error("cannot mount {}; check the path", .0.display())]
    NoMount(PathBuf, #[source] io::Error),
    #[error("cannot mount {}: {}", .0.display(), .1)]
    BadMount(PathBuf, String),
    #[error("{0}")]
    BadSecret(String),
    #[error("--remote-workspace needs --remote, as in --remote 'ssh HOST'")]
    NoTransport,
    #[error("a kept disk would be deleted with its pod; leave out --keep, or pass --remote '' for this machine")]
    KeptDiskInPod,
    #[error("cannot pass the options on to another process")]
    Serialize(#[from] serde_json::Error),
    #[error("the versions do not match: vmtool {} on the remote machine reports: {}; install the same version on both machines", env!("CARGO_PKG_VERSION"), .0)]
    UnknownArgument(String),
}
