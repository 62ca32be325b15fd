//! The facts about the host that discovery works from: its `PATH`, its home folder, and what must stay hidden.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use vmtool_base::untrusted;

use super::catalog::{BROAD_FOLDERS, PRIVATE_TREES};
use super::resolver::{ResolvedPath, Resolver};
use super::wsl;

const MAX_SETTINGS_BYTES: u64 = 256 << 10;

/// What discovery knows about the host.
pub(super) struct HostFacts<'a> {
    pub resolver: Resolver<'a>,
    /// The usable folders of `PATH`, in order.
    pub path: Vec<ResolvedPath>,
    /// The home folder without symlinks.
    pub real_home: PathBuf,
    /// The home folder as in `HOME`, which may go through symlinks.
    home: &'a Path,
    env: &'a BTreeMap<String, String>,
    broad_folders: Vec<PathBuf>,
    private_trees: Vec<PathBuf>,
}

impl<'a> HostFacts<'a> {
    /// `writable` holds the canonical folders that the guest can write.
    pub fn new(env: &'a BTreeMap<String, String>, home: &'a Path, writable: &'a [PathBuf]) -> Self {
        let resolver = Resolver { writable };
        let canonical = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let real_locations = |locations: &str| {
            locations
                .split_whitespace()
                .filter_map(|location| expand_location(location, env, home))
                .map(canonical)
                .collect()
        };
        let drives = wsl::drives(&std::fs::read_to_string("/proc/self/mounts").unwrap_or_default());
        let is_usable =
            |folder: &ResolvedPath| folder.real.is_dir() && !wsl::is_on_windows_drive(&folder.real, &drives);
        Self {
            resolver,
            path: path_entries(env).filter_map(|entry| resolver.resolve(entry)).filter(is_usable).collect(),
            real_home: canonical(home.to_owned()),
            home,
            env,
            broad_folders: real_locations(BROAD_FOLDERS),
            private_trees: real_locations(PRIVATE_TREES),
        }
    }

    /// Resolves a location from the catalog, such as `~/.cargo` or `$CARGO_HOME/registry`.
    pub fn locate(&self, location: &str) -> Option<ResolvedPath> {
        self.resolver.resolve(&self.expand(location)?)
    }

    /// Returns the absolute path that a location from a catalog stands for, whether or not it exists.
    pub fn expand(&self, location: &str) -> Option<PathBuf> {
        let path = match location.split_once('#') {
            Some((file, key_and_rest)) => {
                let (key, rest) = key_and_rest.split_once('/').unwrap_or((key_and_rest, ""));
                let settings = untrusted::read_start(&self.locate(file)?.real, MAX_SETTINGS_BYTES)?;
                let value = setting_in(&String::from_utf8_lossy(&settings), key)?;
                let value = value.replace("${HOME}", "~").replace("${user.home}", "~");
                expand_location(&value, self.env, self.home)?.join(rest)
            }
            None => expand_location(location, self.env, self.home)?,
        };
        path.is_absolute().then(|| path.components().collect())
    }

    /// Resolves the first file called `name` on `PATH`.
    pub fn find_on_path(&self, name: &str) -> Option<ResolvedPath> {
        self.path.iter().filter_map(|folder| self.resolver.descend(folder, name)).find(|file| file.real.is_file())
    }

    /// Whether `real` is the home folder or an ancestor of it.
    pub fn holds_home(&self, real: &Path) -> bool {
        self.real_home.starts_with(real)
    }

    /// Whether `real` may be treated as a toolchain, or a part of one, although the user has not named it.
    pub fn may_hold_tools(&self, real: &Path) -> bool {
        !self.holds_home(real)
            && !self.broad_folders.iter().any(|folder| folder == real)
            && !self.private_trees.iter().any(|tree| real.starts_with(tree))
    }

    /// Whether `real` may be shared with all its content, although the user has not named it.
    pub fn may_share(&self, real: &Path) -> bool {
        self.may_hold_tools(real) && !self.private_trees.iter().any(|tree| tree.starts_with(real))
    }
}

/// Returns the entries of `env`'s `PATH`.
pub(super) fn path_entries(env: &BTreeMap<String, String>) -> impl Iterator<Item = &Path> {
    env.get("PATH").into_iter().flat_map(|path| path.split(':')).map(Path::new)
}

/// Finds the last value of `key` in an INI, TOML, YAML or XML file that has the setting on a line of its own.
fn setting_in(text: &str, key: &str) -> Option<String> {
    let value_in = |line: &str| {
        let line = line.trim_start_matches(['\u{feff}', ' ', '\t', '<']);
        let value = line.strip_prefix(key)?.trim_start().strip_prefix(['=', ':', '>'])?.trim();
        let value = match value.strip_prefix(['"', '\'']) {
            Some(quoted) => quoted.split(['"', '\'']).next()?,
            None => value.split(['<', '#', ';']).next()?.trim_end(),
        };
        Some(value.to_owned())
    };
    text.lines().rev().find_map(value_in)
}

/// Expands a leading `~` or `$VARIABLE`. Returns `None` if the variable is not set.
fn expand_location(location: &str, env: &BTreeMap<String, String>, home: &Path) -> Option<PathBuf> {
    let (first, rest) = location.split_once('/').unwrap_or((location, ""));
    match first.strip_prefix('$') {
        Some(variable) => Some(Path::new(env.get(variable)?).join(rest)),
        None if first == "~" => Some(home.join(rest)),
        None => Some(location.into()),
    }
}
