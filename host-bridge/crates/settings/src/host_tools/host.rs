//! The facts about the host that discovery works from: its `PATH`, its home folder, and what must stay hidden.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::catalog::{BROAD_FOLDERS, PRIVATE_TREES};
use super::route::{Resolver, Route};
use super::windows;

pub(super) struct Host<'a> {
    pub resolver: Resolver<'a>,
    /// The usable folders of `PATH`, in order.
    pub path: Vec<Route>,
    /// The home folder without symlinks.
    pub real_home: PathBuf,
    /// The home folder as the user's programs spell it.
    home: &'a Path,
    env: &'a BTreeMap<String, String>,
    broad_folders: Vec<PathBuf>,
    private_trees: Vec<PathBuf>,
}

impl<'a> Host<'a> {
    pub fn new(env: &'a BTreeMap<String, String>, home: &'a Path, writable: &'a [PathBuf]) -> Self {
        let resolver = Resolver { writable };
        let canonical = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let real_places = |places: &str| {
            places.split_whitespace().filter_map(|place| expand_place(place, env, home)).map(canonical).collect()
        };
        let drives = windows::drives(&std::fs::read_to_string("/proc/self/mounts").unwrap_or_default());
        let is_usable = |at: &Route| at.real.is_dir() && !windows::is_on_a_drive(&at.real, &drives);
        Self {
            resolver,
            path: path_entries(env).filter_map(|entry| resolver.resolve(entry)).filter(is_usable).collect(),
            real_home: canonical(home.to_owned()),
            home,
            env,
            broad_folders: real_places(BROAD_FOLDERS),
            private_trees: real_places(PRIVATE_TREES),
        }
    }

    /// The route to a place of the catalog, such as `~/.cargo` or `$CARGO_HOME/registry`.
    pub fn locate(&self, place: &str) -> Option<Route> {
        self.resolver.resolve(&expand_place(place, self.env, self.home)?)
    }

    /// The route to the first file `name` on `PATH`.
    pub fn program(&self, name: &str) -> Option<Route> {
        self.path.iter().filter_map(|folder| self.resolver.descend(folder, name)).find(|file| file.real.is_file())
    }

    /// Whether `real` is the home folder or an ancestor of it.
    pub fn holds_home(&self, real: &Path) -> bool {
        self.real_home.starts_with(real)
    }

    /// Whether `real` can be taken for a toolchain, or a part of one, without the user having named it.
    pub fn may_hold_tools(&self, real: &Path) -> bool {
        !self.holds_home(real)
            && !self.broad_folders.iter().any(|folder| folder == real)
            && !self.private_trees.iter().any(|tree| real.starts_with(tree))
    }

    /// Whether `real` can be shared whole without the user having named it.
    pub fn may_share(&self, real: &Path) -> bool {
        self.may_hold_tools(real) && !self.private_trees.iter().any(|tree| tree.starts_with(real))
    }
}

pub(super) fn path_entries(env: &BTreeMap<String, String>) -> impl Iterator<Item = &Path> {
    env.get("PATH").into_iter().flat_map(|path| path.split(':')).map(Path::new)
}

fn expand_place(place: &str, env: &BTreeMap<String, String>, home: &Path) -> Option<PathBuf> {
    let (first, rest) = place.split_once('/').unwrap_or((place, ""));
    match first.strip_prefix('$') {
        Some(variable) => Some(Path::new(env.get(variable)?).join(rest)),
        None if first == "~" => Some(home.join(rest)),
        None => Some(place.into()),
    }
}
