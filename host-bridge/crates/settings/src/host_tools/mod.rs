//! Chooses the host paths that make up the guest's read-only root, and finds programs that are safe to run on the host.
//!
//! The file server shows each listed path, with all its content if it is a folder, and shows its ancestors as otherwise
//! empty folders. It follows no symlink, so each symlink on the way to a wanted path has to be listed too. Nothing that
//! the guest can write is trusted, so a path that passes through such a folder is ignored. Discovery runs at every
//! start, so it walks no tree and starts no process.

mod cache_catalog;
mod caches;
mod catalog;
mod host;
mod resolver;
#[cfg(test)]
mod tests;
mod toolchains;
mod unseen;
mod wsl;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use caches::{Cache, CacheFinder};
pub use unseen::unseen_on_path;

use host::{HostFacts, path_entries};
use resolver::{ResolvedPath, Resolver};
use rustix::fs::{Access, access};
use serde::Serialize;
use toolchains::ToolchainFinder;

/// The host paths in the guest's root. Each exists and has no symlink among its ancestors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct HostTools {
    /// Trees, files and symlinks of which only the world-readable parts are served.
    pub system: Vec<PathBuf>,
    /// The user's toolchains, sorted by name. They may overlap with `system` and with each other.
    pub toolchains: Vec<Toolchain>,
}

/// One of the user's toolchains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Toolchain {
    /// A name such as `cargo` or `conda`. Two names are special: `configured` holds the folders from the `toolchains`
    /// key, and `links` holds the symlinks in the home folder that lead to system paths.
    pub name: String,
    /// Paths that are served with all their content, whatever its permissions.
    pub paths: Vec<PathBuf>,
}

/// Finds the system's folders and the toolchains on `env`'s `PATH`.
///
/// `writable` holds the canonical folders that the guest can write. `extra` holds folders that the user asked to
/// share; one that is missing, leads through `writable`, or is or holds `home` is left out.
pub fn discover(env: &BTreeMap<String, String>, home: &Path, writable: &[PathBuf], extra: &[PathBuf]) -> HostTools {
    let host = HostFacts::new(env, home, writable);
    let mut system = system_paths(&host, Path::new("/"));
    let mut toolchains = ToolchainFinder::find(&host);
    let configured = extra.iter().filter_map(|folder| host.resolver.resolve(folder));
    toolchains.add(
        "configured",
        configured.filter(|folder| !host.holds_home(&folder.real)).flat_map(ResolvedPath::into_paths),
    );

    for folder in &host.path {
        let is_in_system = folder.real.ancestors().any(|ancestor| system.contains(ancestor));
        let is_unclaimed = !folder.real.starts_with(&host.real_home) && !toolchains.covers(&folder.real);
        if is_in_system || (is_unclaimed && host.may_share(&folder.real)) {
            // Only world-readable system paths are served, and the home folder may not be one. So a symlink such as
            // `~/.nix-profile` is listed as a toolchain.
            let (home_links, other_links): (Vec<_>, Vec<_>) =
                folder.links.iter().cloned().partition(|link| link.starts_with(&host.real_home));
            toolchains.add("links", home_links);
            system.extend(other_links.into_iter().chain([folder.real.clone()]));
        }
    }
    let tools = HostTools { system: outermost(system), toolchains: toolchains.into_list() };
    tracing::debug!(system_paths = tools.system.len(), toolchains = tools.toolchains.len(), "found the host's tools");
    tools
}

/// Finds the first executable called `name` on `env`'s `PATH`, or else in `/usr/sbin` or `/sbin`.
///
/// Entries that are relative or lead through `writable` are skipped, since the guest could plant a program there. The
/// result is not canonicalised, because some programs act on the name by which they are run.
pub fn find_program(name: &str, env: &BTreeMap<String, String>, writable: &[PathBuf]) -> Option<PathBuf> {
    if name.contains('/') {
        return None;
    }
    let is_executable = |file: ResolvedPath| file.real.is_file() && access(&file.real, Access::EXEC_OK).is_ok();
    path_entries(env)
        .chain(["/usr/sbin", "/sbin"].map(Path::new))
        .map(|folder| folder.join(name))
        .find(|candidate| Resolver { writable }.resolve(candidate).is_some_and(is_executable))
}

/// Prepares to run `program` from `/`, and with only those folders of `env`'s `PATH` that do not lead through `writable`.
pub fn safe_command(program: &Path, env: &BTreeMap<String, String>, writable: &[PathBuf]) -> Command {
    let folders = env.get("PATH").into_iter().flat_map(|path| path.split(':'));
    let safe_path: Vec<_> = folders.filter(|folder| is_outside_guest_control(folder.as_ref(), writable)).collect();
    let mut command = vmtool_base::helper::command(program);
    command.env("PATH", safe_path.join(":")).current_dir("/");
    command
}

/// Whether `path` is absolute, exists, and does not lead through any of the `writable` folders.
pub fn is_outside_guest_control(path: &Path, writable: &[PathBuf]) -> bool {
    Resolver { writable }.resolve(path).is_some()
}

/// Returns the system's trees and the listed parts of `etc` and `var`, without the home folder. `root` is `/` except in tests.
fn system_paths(host: &HostFacts, root: &Path) -> BTreeSet<PathBuf> {
    let expand = |folder: &Path, patterns| {
        host.resolver.resolve(folder).map(|start| host.resolver.expand(&start, patterns)).unwrap_or_default()
    };
    let mut pending = [
        expand(root, catalog::SYSTEM_TREES),
        expand(&root.join("etc"), catalog::ETC),
        expand(&root.join("var"), catalog::VAR),
    ]
    .concat();
    let mut paths = BTreeSet::new();
    while let Some(tree) = pending.pop() {
        if !host.holds_home(&tree.real) {
            paths.extend(tree.into_paths());
        } else if tree.real != host.real_home && tree.real != root {
            // The home folder is inside this tree, as with /usr/home, so its children are considered one by one.
            for child in host.resolver.children(&tree, |_| true) {
                // A child that is a symlink is shared as such, without its target.
                if let Some(symlink) = child.links.get(tree.links.len()) {
                    paths.insert(symlink.clone());
                } else {
                    pending.push(child);
                }
            }
        }
    }
    paths
}

/// Returns those of `paths` that are not inside another, sorted.
pub fn outermost(paths: BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let mut sorted: Vec<_> = paths.into_iter().collect();
    sorted.dedup_by(|path, earlier| path.starts_with(earlier));
    sorted
}
