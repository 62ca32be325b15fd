//! The user's settings in `$XDG_CONFIG_HOME/vmtool/config.toml`, and the parsers of values that flags share with that
//! file.
//!
//! The file is trusted, but `[env.set]` may hold secrets, so no error quotes a value from there.

mod approval;
mod disk_name;
mod docker;
mod document;
mod entry;
mod env;
mod guest_root;
mod kubernetes;
mod merge;
mod mount;
mod network;
mod project_edit;
mod project_file;
mod projects;
mod rules;
mod size;
mod ssh;
#[cfg(test)]
mod tests;
mod transport;
mod undo;

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

pub use disk_name::DiskName;
pub use docker::DockerImage;
pub use env::{EnvConfig, EnvMode};
pub use guest_root::parse_guest_dir;
pub use kubernetes::{KubernetesConfig, ObjectName, SecretKey};
pub use mount::Mount;
pub use network::{
    NetworkConfig, Publication, SecretConfig, SecretSource, check_secret_value, parse_secret_flag, target_of,
};
pub use project_edit::{Additions, NewSecret};
pub use project_file::ProjectFile;
pub use projects::ProjectOverrides;
pub use rules::{GuardConfig, PolicyConfig, parse_tool};
pub use size::Size;
pub use ssh::{SshConfig, SshHost};
pub use transport::Transport;
pub use undo::UndoConfig;

use crate::image_name::ImageName;

const MAX_CPUS: u8 = 64;
pub(crate) const MIN_MEMORY: Size = Size::from_mib(128);
const MIN_DISK: Size = Size::from_mib(64);
/// The longest wait that a JavaScript timer can hold, and so Pi's own limit.
const MAX_TIMEOUT_SECONDS: f64 = 2_147_483.0;

/// Why the config file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// The file is there but cannot be read.
    #[error("cannot read {}; make it a readable UTF-8 file, or remove it to use the defaults", file.display())]
    Unreadable {
        /// The config file.
        file: PathBuf,
        /// The cause.
        #[source]
        source: io::Error,
    },
    /// The file, or a folder above it, is a broken symlink.
    #[error("{} is a broken symlink; restore its target, or remove it to use the defaults", link.display())]
    DanglingLink {
        /// The link.
        link: PathBuf,
    },
    /// A project's file has a key that only the user's config may have.
    #[error("{} cannot choose the workspace, the machine or a kept disk; remove `workspace`, `force-workspace`, `remote`, [kubernetes] and [projects] from it", file.display())]
    UserOnlyKey {
        /// The project's file.
        file: PathBuf,
    },
    /// The file has bad syntax, an unknown key or a bad value.
    #[error("{}, line {line}: {problem}", file.display())]
    Invalid {
        /// The config file.
        file: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong, and how to fix it.
        problem: String,
    },
}

/// The contents of the config file. A key that is left out is `None` or empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// The folder that the guest may write.
    pub workspace: Option<PathBuf>,
    /// Whether `/` or the home folder may be the workspace.
    pub force_workspace: Option<bool>,
    /// The machine that runs the guest.
    pub backend: Option<Backend>,
    /// The number of virtual CPUs.
    pub cpus: Option<u8>,
    /// The guest's memory.
    pub memory: Option<Size>,
    /// The size of the scratch disk.
    pub disk: Option<Size>,
    /// The path of the workspace at which commands start.
    pub workdir: Option<Workdir>,
    /// Whether the guest sees the host's package caches.
    pub caches: Option<bool>,
    /// Whether a VM starts from a snapshot when there is one.
    pub snapshot: Option<bool>,
    /// Whether the guest's user may become root with `sudo` and `su`.
    pub sudo: Option<bool>,
    /// A command's time limit in seconds.
    pub timeout: Option<f64>,
    /// Whether commands run as the guest's root.
    pub root: Option<bool>,
    /// Whether the guest may only read the workspace.
    pub read_only: Option<bool>,
    /// Whether to compare every known file with the host before each call, for changes that raise no event.
    pub strict_sync: Option<bool>,
    /// More host folders and files for the guest.
    pub mounts: Vec<Mount>,
    /// More host folders to add to the guest's root.
    pub toolchains: Vec<PathBuf>,
    /// The image that replaces the host's tools as the guest's root.
    pub image: Option<ImageName>,
    /// The disk that keeps the guest's changes. It comes from a flag or from `[projects]`, never from a top-level key.
    pub keep: Option<DiskName>,
    /// The subfolders of the workspace of which the guest has its own copy.
    pub guest_dirs: Vec<PathBuf>,
    /// Whether the guest has a Docker daemon.
    pub docker: Option<bool>,
    /// The images that the host hands to that daemon.
    pub docker_images: Vec<DockerImage>,
    /// The command that reaches the remote machine, if the VM is to run there.
    pub remote: Option<Transport>,
    /// The workspace on the remote machine. It comes from a flag or from `[projects]`, never from a top-level key.
    pub remote_workspace: Option<PathBuf>,
    /// The namespace of Kubernetes in which the VM is to run, which takes precedence over `remote`. It comes from a flag or
    /// from `[projects]`.
    pub namespace: Option<ObjectName>,
    /// How pods are made.
    pub kubernetes: KubernetesConfig,
    /// The settings that apply only to particular workspaces.
    pub projects: Vec<ProjectOverrides>,
    /// Which variables reach the guest.
    pub env: EnvConfig,
    /// Which files the guest cannot read or change.
    pub guard: GuardConfig,
    /// Which calls are blocked.
    pub policy: PolicyConfig,
    /// Where the guest may connect, and with which secrets.
    pub network: NetworkConfig,
    /// What the user's ssh keys may do for the guest.
    pub ssh: SshConfig,
    /// Whether calls are journalled, and the limits of the journal.
    pub undo: UndoConfig,
}

/// The machine that runs the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// kvm where it is usable, else qemu
    #[default]
    Auto,
    /// Hardware virtualisation
    Kvm,
    /// Software emulation
    Qemu,
}

/// Which of the workspace's two paths in the guest commands start at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workdir {
    /// The host path if the project's tools store absolute paths, else /workspace
    Auto,
    /// /workspace
    Workspace,
    /// The same path as on the host
    Host,
}

impl Config {
    /// Reads `file`, in which `~` stands for `home`. A missing file gives the default config.
    pub fn load(file: &Path, home: &Path) -> Result<Config, ConfigError> {
        let text = match fs::read_to_string(file) {
            Ok(text) => text,
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                // Treating a broken symlink as a missing file would silently lift the user's `deny` rules.
                return match file.ancestors().find(|path| path.is_symlink() && !path.exists()) {
                    Some(link) => Err(ConfigError::DanglingLink { link: link.to_owned() }),
                    None => Ok(Config::default()),
                };
            }
            Err(source) => return Err(ConfigError::Unreadable { file: file.to_owned(), source }),
        };
        Self::parse(file, &text, home)
    }

    /// Whether the guest has a Docker daemon. Naming images for it is enough, unless `docker` is false.
    pub(crate) fn has_docker(&self) -> bool {
        self.docker.unwrap_or(!self.docker_images.is_empty())
    }

    /// Parses `text`, which is the content of `file`.
    fn parse(file: &Path, text: &str, home: &Path) -> Result<Config, ConfigError> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        document::parse(text, home).map_err(|error| ConfigError::Invalid {
            file: file.to_owned(),
            line: 1 + text.bytes().take(error.offset).filter(|&byte| byte == b'\n').count(),
            problem: vmtool_base::text::one_line(&error.problem),
        })
    }
}

/// Parses a number of virtual CPUs.
pub fn parse_cpus(text: &str) -> Result<u8, String> {
    let cpus = text.trim().parse().ok().filter(|cpus| (1..=MAX_CPUS).contains(cpus));
    cpus.ok_or_else(|| format!("{text:?} is not a usable number of CPUs; give a whole number from 1 to {MAX_CPUS}"))
}

/// Parses a memory size, and rounds it down to whole MiB.
pub fn parse_memory(text: &str) -> Result<Size, String> {
    parse_size_at_least(text, MIN_MEMORY, "memory")
}

/// Parses the size of the scratch disk, and rounds it down to whole MiB.
pub fn parse_disk(text: &str) -> Result<Size, String> {
    parse_size_at_least(text, MIN_DISK, "disk space")
}

/// Parses a time limit in seconds.
pub fn parse_timeout(text: &str) -> Result<f64, String> {
    let seconds = text.trim().parse().ok().filter(|&seconds| seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS);
    seconds.ok_or_else(|| {
        format!("{text:?} is not a usable timeout; give seconds, more than 0 and at most {MAX_TIMEOUT_SECONDS}")
    })
}

fn parse_size_at_least(text: &str, minimum: Size, what: &str) -> Result<Size, String> {
    let size: Size = text.parse()?;
    if size < minimum {
        return Err(format!("{size} is too little {what}; give at least {minimum}"));
    }
    Ok(size.rounded_down_to_mib())
}
