//! The user's settings in `$XDG_CONFIG_HOME/vmtool/config.toml`, and the value checks that flags share with it.
//!
//! The file is trusted, but `[env.set]` may hold secrets, so no error quotes a value from there.

mod approval;
mod document;
mod mount;
mod network;
mod project;
mod rules;
mod size;
mod state;
#[cfg(test)]
mod tests;
mod transport;
mod undo;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use mount::Mount;
pub use network::{NetworkConfig, Publication, SecretConfig, Source, parse_secret_flag};
pub use project::ProjectFile;
pub use rules::{GuardConfig, PolicyConfig, parse_tool};
use serde::{Deserialize, Serialize};
pub use size::Size;
pub use state::{DiskName, ForProject, parse_guest_dir};
pub use transport::Transport;
pub use undo::UndoConfig;

use crate::image_name::ImageName;

const MAX_CPUS: u8 = 64;
const MIN_MEMORY: Size = Size::from_mib(128);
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
    /// The file, or a folder above it, is a link to nothing.
    #[error("{} is a link to nothing; restore its target, or remove it to use the defaults", link.display())]
    DanglingLink {
        /// The link.
        link: PathBuf,
    },
    /// A project's file has a key that only the user's may have.
    #[error("{} cannot choose the workspace, the machine or a kept disk; remove `workspace`, `force-workspace`, `remote` and [projects] from it", file.display())]
    ChoosesWorkspace {
        /// The project's file.
        file: PathBuf,
    },
    /// Bad syntax, an unknown key or a bad value.
    #[error("{}, line {line}: {problem}", file.display())]
    Invalid {
        /// The config file.
        file: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong, and the cure.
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
    /// The guest's root, in place of the host's tools.
    pub image: Option<ImageName>,
    /// The disk that keeps the guest's changes. No file has this key at its top.
    pub keep: Option<DiskName>,
    /// Subfolders of the workspace that the guest has its own of.
    pub guest_dirs: Vec<PathBuf>,
    /// What leads to the machine that runs the VM.
    pub remote: Option<Transport>,
    /// The workspace there. No file has this key at its top.
    pub remote_workspace: Option<PathBuf>,
    /// What holds for single workspaces.
    pub projects: Vec<ForProject>,
    /// Which variables reach the guest.
    pub env: EnvConfig,
    /// Which files the guest cannot read or change.
    pub guard: GuardConfig,
    /// Which calls are not made.
    pub policy: PolicyConfig,
    /// Where the guest may connect, and with which secrets.
    pub network: NetworkConfig,
    /// What is kept to undo calls with.
    pub undo: UndoConfig,
}

/// The `[env]` table. Patterns ignore case, and `*` stands for any text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EnvConfig {
    /// What happens to a variable that no rule names.
    pub mode: EnvMode,
    /// Patterns of names that pass whatever the built-in rules say.
    pub allow: Vec<String>,
    /// Patterns of names that are dropped, even if `allow` matches.
    pub deny: Vec<String>,
    /// Variables to set, as `--env NAME=VALUE` does. The flag wins.
    pub set: BTreeMap<String, String>,
}

/// What happens to a variable that no rule names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EnvMode {
    /// It passes.
    #[default]
    Denylist,
    /// It is dropped, unless it belongs to a small base such as `PATH`.
    Allowlist,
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

impl Config {
    /// Reads `file`, in which `~` stands for `home`. A missing file gives the default.
    pub fn load(file: &Path, home: &Path) -> Result<Config, ConfigError> {
        let text = match fs::read_to_string(file) {
            Ok(text) => text,
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                // Taking a broken link for "no file" would silently lift the user's `deny` rules.
                return match file.ancestors().find(|path| path.is_symlink() && !path.exists()) {
                    Some(link) => Err(ConfigError::DanglingLink { link: link.to_owned() }),
                    None => Ok(Config::default()),
                };
            }
            Err(source) => return Err(ConfigError::Unreadable { file: file.to_owned(), source }),
        };
        Self::parse(file, &text, home)
    }

    fn parse(file: &Path, text: &str, home: &Path) -> Result<Config, ConfigError> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        document::parse(text, home).map_err(|mistake| ConfigError::Invalid {
            file: file.to_owned(),
            line: 1 + text.bytes().take(mistake.offset).filter(|&byte| byte == b'\n').count(),
            problem: vmtool_base::text::one_line(&mistake.problem),
        })
    }
}

/// Checks a number of virtual CPUs.
pub fn parse_cpus(text: &str) -> Result<u8, String> {
    let cpus = text.trim().parse().ok().filter(|cpus| (1..=MAX_CPUS).contains(cpus));
    cpus.ok_or_else(|| format!("{text:?} is not a usable number of CPUs; give a whole number from 1 to {MAX_CPUS}"))
}

/// Checks a memory size, and rounds it down to whole MiB.
pub fn parse_memory(text: &str) -> Result<Size, String> {
    parse_size_at_least(text, MIN_MEMORY, "memory")
}

/// Checks the size of the scratch disk, and rounds it down to whole MiB.
pub fn parse_disk(text: &str) -> Result<Size, String> {
    parse_size_at_least(text, MIN_DISK, "disk space")
}

/// Checks a time limit in seconds.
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
