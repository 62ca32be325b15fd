//! Follows paths link by link, and gives up on any that the guest could redirect.

use std::fs;
use std::path::{Component, Path, PathBuf};

use vmtool_base::names::wildcard_matches;

/// The kernel's limit too.
const MAX_LINKS: usize = 40;

/// The way to something that exists. No path in it has a symlink among its ancestors.
#[derive(Clone, Debug)]
pub(super) struct Route {
    /// Each symlink on the way.
    pub links: Vec<PathBuf>,
    /// Where the way ends.
    pub real: PathBuf,
}

impl Route {
    /// What the file server must show for the way to work in the guest.
    pub fn into_paths(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().chain([self.real])
    }

    /// Whether this route ends strictly below where `folder` ends.
    pub fn is_inside(&self, folder: &Route) -> bool {
        self.real.starts_with(&folder.real) && self.real != folder.real
    }

    /// The route to the folder above, which still passes every link.
    pub fn parent(&self) -> Option<Route> {
        Some(Route { links: self.links.clone(), real: self.real.parent()?.to_owned() })
    }
}

/// Finds routes that stay clear of the folders that the guest can write.
#[derive(Clone, Copy)]
pub(super) struct Resolver<'a> {
    pub writable: &'a [PathBuf],
}

impl Resolver<'_> {
    /// The route to `path`, if that is absolute and exists.
    pub fn resolve(self, path: &Path) -> Option<Route> {
        path.is_absolute().then(|| self.descend(&Route { links: Vec::new(), real: "/".into() }, path))?
    }

    /// Continues `start` along `path`.
    pub fn descend(self, start: &Route, path: impl AsRef<Path>) -> Option<Route> {
        let mut route = start.clone();
        self.walk(&mut route, path.as_ref())?;
        Some(route)
    }

    /// The routes below `start` that match a list of patterns. Only a name with a `*` costs a folder listing.
    pub fn expand(self, start: &Route, patterns: &str) -> Vec<Route> {
        let expand_one = |pattern: &str| {
            pattern.split('/').fold(vec![start.clone()], |routes, name| {
                routes.iter().flat_map(|route| self.matching(route, name)).collect()
            })
        };
        patterns.split_whitespace().flat_map(expand_one).collect()
    }

    /// The routes to those entries of `folder` whose names are `wanted`.
    pub fn children(self, folder: &Route, wanted: impl Fn(&str) -> bool) -> Vec<Route> {
        let names = fs::read_dir(&folder.real).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| wanted(&name.to_string_lossy())).filter_map(|name| self.descend(folder, name)).collect()
    }

    fn matching(self, folder: &Route, pattern: &str) -> Vec<Route> {
        if pattern.contains('*') {
            self.children(folder, |name| !name.starts_with('.') && wildcard_matches(pattern, name))
        } else {
            self.descend(folder, pattern).into_iter().collect()
        }
    }

    fn walk(self, route: &mut Route, path: &Path) -> Option<()> {
        for component in path.components() {
            match component {
                Component::RootDir => route.real = "/".into(),
                Component::ParentDir => drop(route.real.pop()),
                Component::Normal(name) => self.step(route, route.real.join(name))?,
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(())
    }

    fn step(self, route: &mut Route, next: PathBuf) -> Option<()> {
        // The links in /proc lead somewhere else for each process.
        if next.starts_with("/proc") || self.writable.iter().any(|folder| next.starts_with(folder)) {
            return None;
        }
        if !fs::symlink_metadata(&next).ok()?.is_symlink() {
            route.real = next;
            return Some(());
        }
        if route.links.len() >= MAX_LINKS {
            return None;
        }
        let target = fs::read_link(&next).ok()?;
        route.links.push(next);
        self.walk(route, &target)
    }
}
