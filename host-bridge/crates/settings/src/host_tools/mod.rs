//! Chooses the host paths that make up the guest's read-only root.
//!
//! The file server shows each listed path, whole if it is a folder, and its ancestors as bare folders. It follows no
//! symlink, so each link on the way to a wanted path is listed itself. Nothing that the guest can write is trusted:
//! a way that touches such a folder is given up. This runs at every start, so it walks no tree and starts no process.

mod catalog;
mod host;
mod route;
#[cfg(test)]
mod tests;
mod toolchains;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use host::{Host, path_entries};
use route::{Resolver, Route};
use rustix::fs::{Access, access};
use serde::Serialize;
use toolchains::Toolchains;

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
    /// Such as `cargo` or `conda`. `configured` holds the config's folders, `links` the user's links into `system`.
    pub name: String,
    /// Served whole, whatever their mode.
    pub paths: Vec<PathBuf>,
}

/// Finds the system's folders and the toolchains on `env`'s `PATH`.
///
/// `writable` holds the canonical folders that the guest can write. `extra` holds folders that the user asked to
/// share; one that is missing, leads through `writable`, or is or holds `home` is left out.
pub fn discover(env: &BTreeMap<String, String>, home: &Path, writable: &[PathBuf], extra: &[PathBuf]) -> HostTools {
    let host = Host::new(env, home, writable);
    let mut system = system_paths(&host, Path::new("/"));
    let mut toolchains = Toolchains::find(&host);
    let configured = extra.iter().filter_map(|folder| host.resolver.resolve(folder));
    toolchains.add("configured", configured.filter(|at| !host.holds_home(&at.real)).flat_map(Route::into_paths));

    for folder in &host.path {
        let is_in_system = folder.real.ancestors().any(|ancestor| system.contains(ancestor));
        let is_loose = !folder.real.starts_with(&host.real_home) && !toolchains.accounts_for(&folder.real);
        if is_in_system || (is_loose && host.may_share(&folder.real)) {
            // A link such as `~/.nix-profile` must show even where the home folder is not world-readable.
            let (own_links, other_links): (Vec<_>, Vec<_>) =
                folder.links.iter().cloned().partition(|link| link.starts_with(&host.real_home));
            toolchains.add("links", own_links);
            system.extend(other_links.into_iter().chain([folder.real.clone()]));
        }
    }
    HostTools { system: outermost(system), toolchains: toolchains.into_list() }
}

/// The first executable `name` on `env`'s `PATH`, then in `/usr/sbin` and `/sbin`.
///
/// Entries that are relative or lead through `writable` are skipped, since the guest could plant a program there. The
/// result keeps the name `name`, which some programs act on.
pub fn find_program(name: &str, env: &BTreeMap<String, String>, writable: &[PathBuf]) -> Option<PathBuf> {
    if name.contains('/') {
        return None;
    }
    let is_executable = |file: Route| file.real.is_file() && access(&file.real, Access::EXEC_OK).is_ok();
    path_entries(env)
        .chain(["/usr/sbin", "/sbin"].map(Path::new))
        .map(|folder| folder.join(name))
        .find(|candidate| Resolver { writable }.resolve(candidate).is_some_and(is_executable))
}

/// Prepares to run `program` from `/`, and with only those folders of `env`'s `PATH` that do not lead through `writable`.
pub fn safe_command(program: &Path, env: &BTreeMap<String, String>, writable: &[PathBuf]) -> Command {
    let folders = env.get("PATH").into_iter().flat_map(|path| path.split(':'));
    let safe_path: Vec<_> = folders.filter(|folder| is_beyond_reach(folder.as_ref(), writable)).collect();
    let mut command = vmtool_base::helper::tool(program);
    command.env("PATH", safe_path.join(":")).current_dir("/");
    command
}

/// Whether `path` is absolute, exists, and does not lead through `writable`.
pub fn is_beyond_reach(path: &Path, writable: &[PathBuf]) -> bool {
    Resolver { writable }.resolve(path).is_some()
}

/// The system's trees and the named parts of `etc`, below `root`.
fn system_paths(host: &Host, root: &Path) -> BTreeSet<PathBuf> {
    let expand = |folder: &Path, patterns| {
        host.resolver.resolve(folder).map(|start| host.resolver.expand(&start, patterns)).unwrap_or_default()
    };
    let mut pending = [expand(root, catalog::SYSTEM_TREES), expand(&root.join("etc"), catalog::ETC)].concat();
    let mut paths = BTreeSet::new();
    while let Some(route) = pending.pop() {
        if !host.holds_home(&route.real) {
            paths.extend(route.into_paths());
        } else if route.real != host.real_home && route.real != root {
            // The home folder lies in this tree, as in /usr/home: share what is around it.
            let (links, folders): (Vec<_>, Vec<_>) = host
                .resolver
                .children(&route, |_| true)
                .into_iter()
                .partition(|child| child.links.len() > route.links.len());
            paths.extend(links.into_iter().filter_map(|child| child.links.into_iter().nth(route.links.len())));
            pending.extend(folders);
        }
    }
    paths
}

/// Leaves out the paths that lie inside another.
pub fn outermost(paths: BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let mut sorted: Vec<_> = paths.into_iter().collect();
    sorted.dedup_by(|path, earlier| path.starts_with(earlier));
    sorted
}
