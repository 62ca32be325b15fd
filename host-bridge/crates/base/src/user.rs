//! The user who runs vmtool: their environment, and their folders by the XDG rules.

use std::collections::BTreeMap;

use std::path::{Path, PathBuf};

use rustix::process;
use vmtool_protocol::setup;

#[derive(Debug, thiserror::Error)]
#[error("cannot tell your home folder; set HOME to an absolute path")]
pub struct NoHome;

#[derive(Debug, Clone)]
pub struct User {
    /// Without the variables that are not UTF-8.
    pub env: BTreeMap<String, String>,
    pub home: PathBuf,
    /// The login name.
    pub name: String,
    umask: u32,
}

impl User {
    /// Must be called while the process has one thread, as reading the umask changes it for a moment.
    pub fn current() -> Result<Self, NoHome> {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        let home = std::env::home_dir().filter(|home| home.is_absolute() && home.to_str().is_some()).ok_or(NoHome)?;
        let umask = process::umask(rustix::fs::Mode::all());
        process::umask(umask);
        let env = std::env::vars_os().filter_map(text).collect();
        Ok(Self { name: login_name(&env), env, home: home.components().collect(), umask: umask.bits() })
    }

    fn folder_in(&self, variable: &str) -> Option<PathBuf> {
        self.env.get(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    pub fn config_home(&self) -> PathBuf {
        self.folder_in("XDG_CONFIG_HOME").unwrap_or_else(|| self.home.join(".config"))
    }

    pub fn config_file(&self) -> PathBuf {
        self.config_home().join("vmtool/config.toml")
    }

    pub fn cache(&self) -> PathBuf {
        self.folder_in("XDG_CACHE_HOME").unwrap_or_else(|| self.home.join(".cache")).join("vmtool")
    }

    pub fn data(&self) -> PathBuf {
        self.folder_in("XDG_DATA_HOME").unwrap_or_else(|| self.home.join(".local/share")).join("vmtool")
    }

    /// Where logs and approvals are kept.
    pub fn state(&self) -> PathBuf {
        self.folder_in("XDG_STATE_HOME").unwrap_or_else(|| self.home.join(".local/state")).join("vmtool")
    }

    pub fn pi_folder(&self) -> PathBuf {
        let named = self
            .env
            .get("PI_CODING_AGENT_DIR")
            .and_then(|path| std::path::absolute(expand_home(path, &self.home)).ok());
        named.unwrap_or_else(|| self.home.join(".pi/agent"))
    }

    /// Where live sessions have their sockets.
    pub fn runtime(&self) -> PathBuf {
        match self.folder_in("XDG_RUNTIME_DIR").filter(|folder| folder.is_dir()) {
            Some(folder) => folder.join("vmtool"),
            None => PathBuf::from(format!("/tmp/vmtool-{}", process::geteuid().as_raw())),
        }
    }

    /// What decides what later sessions run and allow, and so must be in no share, as the user spells it.
    pub fn private_paths(&self) -> Vec<PathBuf> {
        let folders = [
            self.config_home().join("vmtool"),
            self.cache(),
            self.data(),
            self.state(),
            self.runtime(),
            self.pi_folder(),
        ];
        // Dotfile managers link single files into a repository.
        let files = [self.config_file(), self.pi_folder().join("auth.json")];
        folders.into_iter().chain(files.into_iter().filter(|file| file.is_symlink())).collect()
    }

    /// The same, canonical.
    pub fn private_folders(&self) -> Vec<PathBuf> {
        self.private_paths().iter().map(|path| canonical_so_far(path)).collect()
    }

    /// The same user, to be recreated in the guest.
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

/// Returns the user's name from `/etc/passwd`, or else from `USER`.
fn login_name(env: &BTreeMap<String, String>) -> String {
    let uid = process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = account.and_then(|line| line.split(':').next()).or(env.get("USER").map(String::as_str));
    name.filter(|name| !name.is_empty() && !name.contains([':', '\n'])).unwrap_or("user").to_owned()
}

/// With `home` in place of a leading `~`.
pub fn expand_home(path: impl AsRef<Path>, home: &Path) -> PathBuf {
    let path = path.as_ref();
    path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| home.components().chain(rest.components()).collect())
}

/// Resolves the symlinks in as much of `path` as exists.
pub fn canonical_so_far(path: &Path) -> PathBuf {
    let resolve = |existing: &Path| {
        Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?).components().collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}
