//! Resolves paths one symlink at a time, and rejects any path that the guest could redirect.

use std::fs;
use std::path::{Component, Path, PathBuf};

use vmtool_base::names::wildcard_matches;

/// The most symlinks that one path may go through, as in Linux.
const MAX_SYMLINKS: usize = 40;

/// An existing path, with the symlinks that were followed to reach it. None of these paths has a symlink among its
/// ancestors.
#[derive(Clone, Debug)]
pub(super) struct ResolvedPath {
    /// The symlinks that were followed, in order.
    pub links: Vec<PathBuf>,
    /// The canonical path.
    pub real: PathBuf,
}

impl ResolvedPath {
    /// Returns the paths that the file server must show for the original path to resolve in the guest.
    pub fn into_paths(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().chain([self.real])
    }

    /// Whether this path is strictly below `folder`.
    pub fn is_inside(&self, folder: &ResolvedPath) -> bool {
        self.real.starts_with(&folder.real) && self.real != folder.real
    }

    /// Returns the parent of the canonical path, with the same list of symlinks.
    pub fn parent(&self) -> Option<ResolvedPath> {
        Some(ResolvedPath { links: self.links.clone(), real: self.real.parent()?.to_owned() })
    }
}

/// Resolves only those paths that stay clear of the folders that the guest can write.
#[derive(Clone, Copy)]
pub(super) struct Resolver<'a> {
    pub writable: &'a [PathBuf],
}

impl Resolver<'_> {
    /// Resolves `path`, if it is absolute and exists.
    pub fn resolve(self, path: &Path) -> Option<ResolvedPath> {
        if !path.is_absolute() {
            return None;
        }
        self.descend(&ResolvedPath { links: Vec::new(), real: "/".into() }, path)
    }

    /// Resolves `path` relative to `start`.
    pub fn descend(self, start: &ResolvedPath, path: impl AsRef<Path>) -> Option<ResolvedPath> {
        let mut resolved = start.clone();
        self.walk(&mut resolved, path.as_ref())?;
        Some(resolved)
    }

    /// Returns the paths below `start` that match a list of patterns, separated by white space. A folder is listed only
    /// for a component that has a `*`.
    pub fn expand(self, start: &ResolvedPath, patterns: &str) -> Vec<ResolvedPath> {
        let mut found = Vec::new();
        for pattern in patterns.split_whitespace() {
            let mut matches = vec![start.clone()];
            for component in pattern.split('/') {
                matches = matches.iter().flat_map(|folder| self.matching(folder, component)).collect();
            }
            found.append(&mut matches);
        }
        found
    }

    /// Resolves those entries of `folder` whose names are `wanted`.
    pub fn children(self, folder: &ResolvedPath, wanted: impl Fn(&str) -> bool) -> Vec<ResolvedPath> {
        let names = fs::read_dir(&folder.real).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| wanted(&name.to_string_lossy())).filter_map(|name| self.descend(folder, name)).collect()
    }

    /// Resolves the entries of `folder` that match one component of a pattern. As in a shell, `*` skips hidden names.
    fn matching(self, folder: &ResolvedPath, pattern: &str) -> Vec<ResolvedPath> {
        if pattern.contains('*') {
            self.children(folder, |name| !name.starts_with('.') && wildcard_matches(pattern, name))
        } else {
            self.descend(folder, pattern).into_iter().collect()
        }
    }

    /// Advances `resolved` along `path`. Returns `None` if the path is missing or is rejected.
    fn walk(self, resolved: &mut ResolvedPath, path: &Path) -> Option<()> {
        for component in path.components() {
            match component {
                Component::RootDir => resolved.real = "/".into(),
                Component::ParentDir => {
                    resolved.real.pop();
                }
                Component::Normal(name) => self.step(resolved, resolved.real.join(name))?,
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(())
    }

    /// Advances `resolved` to its entry `next`, and follows that if it is a symlink.
    fn step(self, resolved: &mut ResolvedPath, next: PathBuf) -> Option<()> {
        // The links in /proc lead somewhere else for each process.
        if next.starts_with("/proc") || self.writable.iter().any(|folder| next.starts_with(folder)) {
            return None;
        }
        if !fs::symlink_metadata(&next).ok()?.is_symlink() {
            resolved.real = next;
            return Some(());
        }
        if resolved.links.len() >= MAX_SYMLINKS {
            return None;
        }
        let target = fs::read_link(&next).ok()?;
        resolved.links.push(next);
        self.walk(resolved, &target)
    }
}
