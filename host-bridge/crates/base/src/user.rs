//! The user who runs vmtool: their environment, and their folders by the XDG Base Directory specification.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rustix::process;
use vmtool_protocol::setup;

/// The variable that holds the name of the Kubernetes pod, in one that was made for vmtool.
pub const POD_VARIABLE: &str = "VMTOOL_POD";

/// The home folder is unknown, or its path is not absolute or not UTF-8.
#[derive(Debug, thiserror::Error)]
#[error("cannot find your home folder; set HOME to an absolute path")]
pub struct NoHome;

/// The user who runs this process, as they were when it started.
#[derive(Debug, Clone)]
pub struct User {
    /// The process's environment, without the variables that are not UTF-8.
    pub env: BTreeMap<String, String>,
    pub home: PathBuf,
    /// The login name.
    pub name: String,
    umask: u32,
}

impl User {
    /// Reads the user from this process. Call it while there is only one thread, because reading the umask changes it
    /// for a moment.
    pub fn current() -> Result<Self, NoHome> {
        let to_utf8 = |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
        let home = std::env::home_dir().filter(|home| home.is_absolute() && home.to_str().is_some()).ok_or(NoHome)?;
        let umask = process::umask(rustix::fs::Mode::all());
        process::umask(umask);
        let env = std::env::vars_os().filter_map(to_utf8).collect();
        Ok(Self { name: login_name(&env), env, home: home.components().collect(), umask: umask.bits() })
    }

    /// The name of the Kubernetes pod that this process runs in, if that was made for vmtool.
    pub fn pod_name(&self) -> Option<&str> {
        self.env.get(POD_VARIABLE).map(String::as_str)
    }

    /// Returns the path in `variable`, if it is absolute.
    fn folder_from_env(&self, variable: &str) -> Option<PathBuf> {
        self.env.get(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// The folder that holds the configs of all programs, usually `~/.config`.
    pub fn config_home(&self) -> PathBuf {
        self.folder_from_env("XDG_CONFIG_HOME").unwrap_or_else(|| self.home.join(".config"))
    }

    /// The path of vmtool's config file, which may not exist.
    pub fn config_file(&self) -> PathBuf {
        self.config_home().join("vmtool/config.toml")
    }

    /// vmtool's folder for what it can make again, such as kernels and images.
    pub fn cache(&self) -> PathBuf {
        self.folder_from_env("XDG_CACHE_HOME").unwrap_or_else(|| self.home.join(".cache")).join("vmtool")
    }

    /// vmtool's folder for kept disks and the installed extension.
    pub fn data(&self) -> PathBuf {
        self.folder_from_env("XDG_DATA_HOME").unwrap_or_else(|| self.home.join(".local/share")).join("vmtool")
    }

    /// vmtool's folder for logs, journals and approvals.
    pub fn state(&self) -> PathBuf {
        self.folder_from_env("XDG_STATE_HOME").unwrap_or_else(|| self.home.join(".local/state")).join("vmtool")
    }

    /// The folder of Pi's settings and credentials.
    pub fn pi_folder(&self) -> PathBuf {
        let named = self
            .env
            .get("PI_CODING_AGENT_DIR")
            .and_then(|path| std::path::absolute(expand_home(path, &self.home)).ok());
        named.unwrap_or_else(|| self.home.join(".pi/agent"))
    }

    /// vmtool's folder for the sockets of live sessions.
    pub fn runtime(&self) -> PathBuf {
        match self.folder_from_env("XDG_RUNTIME_DIR").filter(|folder| folder.is_dir()) {
            Some(folder) => folder.join("vmtool"),
            None => PathBuf::from(format!("/tmp/vmtool-{}", process::geteuid().as_raw())),
        }
    }

    /// Returns the paths of vmtool's and Pi's own settings and state, with symlinks unresolved.
    ///
    /// No share may expose them, because they decide what later sessions run and allow.
    pub fn private_paths(&self) -> Vec<PathBuf> {
        let folders = [
            self.config_home().join("vmtool"),
            self.cache(),
            self.data(),
            self.state(),
            self.runtime(),
            self.pi_folder(),
        ];
        // Dotfile managers replace single files with symlinks into a repository, which may be shared.
        let files = [self.config_file(), self.pi_folder().join("auth.json")];
        folders.into_iter().chain(files.into_iter().filter(|file| file.is_symlink())).collect()
    }

    /// Returns [`Self::private_paths`] with their symlinks resolved.
    pub fn canonical_private_paths(&self) -> Vec<PathBuf> {
        self.private_paths().iter().map(|path| canonical_so_far(path)).collect()
    }

    /// Whether `HOME` names another folder than the user's account does. OpenSSH looks only at the account.
    pub fn has_moved_home(&self) -> bool {
        account_field(5).is_some_and(|home| Path::new(&home) != self.home)
    }

    /// Describes this user, so that the agent can create the same one in the guest.
    pub fn for_guest(&self) -> setup::User {
        setup::User {
            name: self.name.clone(),
            uid: process::geteuid().as_raw(),
            gid: process::getegid().as_raw(),
            groups: process::getgroups().unwrap_or_default().into_iter().map(process::Gid::as_raw).collect(),
            home: self.home.to_string_lossy().into_owned(),
            umask: self.umask,
        }
    }
}

/// Returns a field, counted from 0, of the user's line in `/etc/passwd`.
fn account_field(index: usize) -> Option<String> {
    let uid = process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid))?;
    account.split(':').nth(index).map(str::to_owned)
}

/// Returns the user's name from `/etc/passwd`, or else from `USER`.
fn login_name(env: &BTreeMap<String, String>) -> String {
    let name = account_field(0).or(env.get("USER").cloned());
    name.filter(|name| !name.is_empty() && !name.contains([':', '\n'])).unwrap_or("user".to_owned())
}

/// Replaces a leading `~` in `path` with `home`.
pub fn expand_home(path: impl AsRef<Path>, home: &Path) -> PathBuf {
    let path = path.as_ref();
    match path.strip_prefix("~") {
        Ok(rest) => home.components().chain(rest.components()).collect(),
        Err(_) => path.to_owned(),
    }
}

/// Resolves the symlinks in as much of `path` as exists.
pub fn canonical_so_far(path: &Path) -> PathBuf {
    let resolve = |existing: &Path| {
        Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?).components().collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}
