//! Matches the catalog's kits and layouts against the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use vmtool_base::names::wildcard_matches;

use super::catalog::{KITS, Kit, LAYOUTS, LINKED_PROGRAMS, Layout, PREFIX_VARIABLES, SETTINGS};
use super::host::Host;
use super::route::Route;
use super::{Toolchain, outermost};
use crate::env::secret_in;

/// An address file names its remote at the start.
const ADDRESS_FILE_BYTES: u64 = 16 << 10;

/// The toolchains found so far.
pub(super) struct Toolchains<'a> {
    host: &'a Host<'a>,
    paths: BTreeMap<&'static str, BTreeSet<PathBuf>>,
    /// The kits' roots and the prefixes, which hold more than is shared of them.
    roots: BTreeSet<PathBuf>,
}

impl<'a> Toolchains<'a> {
    pub fn find(host: &'a Host<'a>) -> Self {
        let mut found = Self { host, paths: BTreeMap::new(), roots: BTreeSet::new() };
        for kit in KITS {
            found.add_kit_if_used(kit);
        }
        for prefix in PREFIX_VARIABLES.split_whitespace().filter_map(|variable| host.locate(variable)) {
            found.add_prefix(&prefix, None);
        }
        for folder in &host.path {
            found.add_prefix_around(folder);
        }
        for program in LINKED_PROGRAMS.split_whitespace().filter_map(|name| host.program(name)) {
            found.add_prefix_of_program(&program);
        }
        found
    }

    /// Adds those of `paths` that are not shared yet.
    pub fn add(&mut self, name: &'static str, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if self.owner_of(&path).is_none() {
                self.paths.entry(name).or_default().insert(path);
            }
        }
    }

    /// Whether `real` is shared already, or would bring a toolchain's unshared files with it.
    pub fn accounts_for(&self, real: &Path) -> bool {
        self.owner_of(real).is_some() || self.roots.iter().any(|root| root.starts_with(real))
    }

    pub fn into_list(self) -> Vec<Toolchain> {
        let found = self.paths.into_iter();
        found.map(|(name, paths)| Toolchain { name: name.to_owned(), paths: outermost(paths) }).collect()
    }

    fn owner_of(&self, real: &Path) -> Option<&'static str> {
        let owner = self.paths.iter().find(|(_, paths)| real.ancestors().any(|ancestor| paths.contains(ancestor)));
        owner.map(|(&name, _)| name)
    }

    fn add_kit_if_used(&mut self, kit: &Kit) {
        let host = self.host;
        let roots = kit.roots.split_whitespace().filter_map(|place| host.locate(place));
        for (rank, root) in roots.filter(|root| host.may_hold_tools(&root.real)).enumerate() {
            let mut parts = host.resolver.expand(&root, kit.parts);
            // A part may be a link to another disk, but not back to the root with its credentials.
            parts.retain(|part| host.may_share(&part.real) && !root.real.starts_with(&part.real));
            let installs = host.resolver.expand(&root, kit.installs);
            let is_on_path = host.path.iter().any(|folder| {
                folder.real == root.real || parts.iter().chain(&installs).any(|at| folder.real.starts_with(&at.real))
            });
            let is_used = is_on_path || (rank == 0 && kit.signs.split_whitespace().any(|sign| self.sees(sign)));
            if !is_used || host.resolver.expand(&root, kit.address_files).iter().any(holds_credential) {
                continue;
            }
            self.add(kit.name, parts.into_iter().flat_map(Route::into_paths));
            for install in &installs {
                self.add_install(kit, &root, install);
            }
            self.roots.insert(root.real);
        }
    }

    fn sees(&self, sign: &str) -> bool {
        match self.host.locate(sign) {
            Some(wanted) => self.host.path.iter().any(|folder| folder.real == wanted.real),
            None => !sign.contains('/') && self.host.program(sign).is_some(),
        }
    }

    fn add_install(&mut self, kit: &Kit, root: &Route, install: &Route) {
        if !self.add_prefix(install, Some(kit.name)) && install.is_inside(root) {
            let is_setting = |name: &str| SETTINGS.split_whitespace().any(|pattern| wildcard_matches(pattern, name));
            let parts = self.host.resolver.children(install, |name| !is_setting(name));
            self.add_parts(kit.name, install, parts);
        }
    }

    /// Shares the install that a folder of programs belongs to, and the links that lead to the folder.
    fn add_prefix_around(&mut self, folder: &Route) {
        if self.owner_of(&folder.real).is_none() {
            let is_bin = ["bin", "sbin", "condabin"].iter().any(|name| folder.real.ends_with(name));
            let prefix = folder.parent().filter(|_| is_bin);
            self.add_prefix(prefix.as_ref().unwrap_or(folder), None);
        }
        if let Some(owner) = self.owner_of(&folder.real) {
            self.add(owner, folder.links.iter().cloned());
        }
    }

    fn add_prefix_of_program(&mut self, program: &Route) {
        if let Some(folder) = program.parent() {
            self.add_prefix_around(&folder);
        }
    }

    /// Shares `prefix` if a layout describes it, under the name of the `kit` that installed it or else the layout's.
    fn add_prefix(&mut self, prefix: &Route, kit: Option<&'static str>) -> bool {
        let Some(layout) = self.layout_of(prefix) else { return false };
        let resolver = self.host.resolver;
        self.add_parts(kit.unwrap_or(layout.name), prefix, resolver.expand(prefix, layout.parts));
        // A virtual environment is no use without the interpreter that it links to.
        if self.roots.insert(prefix.real.clone())
            && let Some(interpreter) = resolver.descend(prefix, "bin/python")
        {
            self.add_prefix_of_program(&interpreter);
        }
        true
    }

    fn layout_of(&self, prefix: &Route) -> Option<&'static Layout> {
        let is_marked = |layout: &&Layout| !self.host.resolver.expand(prefix, layout.markers).is_empty();
        self.host.may_hold_tools(&prefix.real).then(|| LAYOUTS.iter().find(is_marked))?
    }

    /// Links that leave the prefix are ignored: it may be the `.venv` of a project that an earlier guest could write.
    fn add_parts(&mut self, name: &'static str, prefix: &Route, mut parts: Vec<Route>) {
        parts.retain(|part| part.is_inside(prefix) && self.host.may_share(&part.real));
        self.add(name, parts.into_iter().flat_map(Route::into_paths));
    }
}

/// A file that cannot be read counts as holding one.
fn holds_credential(file: &Route) -> bool {
    let mut start = Vec::new();
    !file.real.is_file()
        || File::open(&file.real).and_then(|file| file.take(ADDRESS_FILE_BYTES).read_to_end(&mut start)).is_err()
        || secret_in(&String::from_utf8_lossy(&start)).is_some()
}
