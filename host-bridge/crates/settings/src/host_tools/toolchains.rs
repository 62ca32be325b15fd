//! Finds the user's toolchains, by matching the catalog against the host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use vmtool_base::names::wildcard_matches;

use super::catalog::{
    KNOWN_TOOLCHAINS, KnownToolchain, LINKED_PROGRAMS, PREFIX_LAYOUTS, PREFIX_VARIABLES, PrefixLayout, SETTINGS_FILES,
};
use super::host::HostFacts;
use super::resolver::ResolvedPath;
use super::{Toolchain, outermost};

/// The toolchains found so far.
pub(super) struct ToolchainFinder<'a> {
    host: &'a HostFacts<'a>,
    /// The shared paths, by the name of their toolchain.
    paths: BTreeMap<&'static str, BTreeSet<PathBuf>>,
    /// The root folders of the known toolchains, and the install prefixes. Each holds more than is shared of it.
    roots: BTreeSet<PathBuf>,
}

impl<'a> ToolchainFinder<'a> {
    /// Finds the known toolchains that are in use, and the install prefixes that variables and `PATH` lead to.
    pub fn find(host: &'a HostFacts<'a>) -> Self {
        let mut found = Self { host, paths: BTreeMap::new(), roots: BTreeSet::new() };
        for known in KNOWN_TOOLCHAINS {
            found.add_known_if_used(known);
        }
        for prefix in PREFIX_VARIABLES.split_whitespace().filter_map(|variable| host.locate(variable)) {
            found.add_prefix(&prefix);
        }
        for folder in &host.path {
            found.add_prefix_of_folder(folder);
        }
        for program in LINKED_PROGRAMS.split_whitespace().filter_map(|name| host.find_on_path(name)) {
            found.add_prefix_of_program(&program);
        }
        found
    }

    /// Adds to the toolchain `name` those of `paths` that are not shared yet.
    pub fn add(&mut self, name: &'static str, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if self.owner_of(&path).is_none() {
                self.paths.entry(name).or_default().insert(path);
            }
        }
    }

    /// Whether `real` is shared already, or contains a toolchain's root, whose unshared files it would expose.
    pub fn covers(&self, real: &Path) -> bool {
        self.owner_of(real).is_some() || self.roots.iter().any(|root| root.starts_with(real))
    }

    /// Returns the toolchains, sorted by name.
    pub fn into_list(self) -> Vec<Toolchain> {
        let found = self.paths.into_iter();
        found.map(|(name, paths)| Toolchain { name: name.to_owned(), paths: outermost(paths) }).collect()
    }

    /// Returns the name of the toolchain through which `real` is shared, if there is one.
    fn owner_of(&self, real: &Path) -> Option<&'static str> {
        let owner = self.paths.iter().find(|(_, paths)| real.ancestors().any(|ancestor| paths.contains(ancestor)));
        owner.map(|(&name, _)| name)
    }

    /// Shares the listed parts and the installs of each root of `known` that is in use.
    fn add_known_if_used(&mut self, known: &KnownToolchain) {
        let host = self.host;
        let roots = known.roots.split_whitespace().filter_map(|location| host.locate(location));
        for (rank, root) in roots.filter(|root| host.may_hold_tools(&root.real)).enumerate() {
            let mut parts = host.resolver.expand(&root, known.parts);
            // A part may be a symlink to another disk, but not one back to the root, which holds credentials.
            parts.retain(|part| host.may_share(&part.real) && !root.real.starts_with(&part.real));
            let installs = host.resolver.expand(&root, known.installs);
            let is_in_toolchain = |folder: &Path| {
                folder == root.real || parts.iter().chain(&installs).any(|part| folder.starts_with(&part.real))
            };
            let is_on_path = host.path.iter().any(|folder| is_in_toolchain(&folder.real));
            let is_indicated = || rank == 0 && known.indicators.split_whitespace().any(|name| self.has_indicator(name));
            if !is_on_path && !is_indicated() {
                continue;
            }
            self.add(known.name, parts.into_iter().flat_map(ResolvedPath::into_paths));
            for install in &installs {
                self.add_install(known, &root, install);
            }
            self.roots.insert(root.real);
        }
    }

    /// Whether `PATH` has this folder, or a program of this name.
    fn has_indicator(&self, indicator: &str) -> bool {
        match self.host.locate(indicator) {
            Some(wanted) => self.host.path.iter().any(|folder| folder.real == wanted.real),
            None => !indicator.contains('/') && self.host.find_on_path(indicator).is_some(),
        }
    }

    /// Shares one installed version of `known`: by its layout if it has a known one, or else without its settings
    /// files.
    fn add_install(&mut self, known: &KnownToolchain, root: &ResolvedPath, install: &ResolvedPath) {
        if let Some(layout) = self.layout_of(install) {
            self.add_prefix_with_layout(known.name, install, layout);
        } else if install.is_inside(root) {
            let is_setting =
                |name: &str| SETTINGS_FILES.split_whitespace().any(|pattern| wildcard_matches(pattern, name));
            let parts = self.host.resolver.children(install, |name| !is_setting(name));
            self.add_parts(known.name, install, parts);
        }
    }

    /// Shares the install prefix that a folder of programs belongs to, and the symlinks that lead to the folder.
    fn add_prefix_of_folder(&mut self, folder: &ResolvedPath) {
        if self.owner_of(&folder.real).is_none() {
            let is_bin = ["bin", "sbin", "condabin"].iter().any(|name| folder.real.ends_with(name));
            let prefix = if is_bin { folder.parent() } else { None };
            self.add_prefix(prefix.as_ref().unwrap_or(folder));
        }
        if let Some(owner) = self.owner_of(&folder.real) {
            self.add(owner, folder.links.iter().cloned());
        }
    }

    fn add_prefix_of_program(&mut self, program: &ResolvedPath) {
        if let Some(folder) = program.parent() {
            self.add_prefix_of_folder(&folder);
        }
    }

    /// Shares `prefix` under the name of its layout, if it has a known one.
    fn add_prefix(&mut self, prefix: &ResolvedPath) {
        if let Some(layout) = self.layout_of(prefix) {
            self.add_prefix_with_layout(layout.name, prefix, layout);
        }
    }

    /// Shares the parts of `prefix` that `layout` lists, as the toolchain `name`.
    fn add_prefix_with_layout(&mut self, name: &'static str, prefix: &ResolvedPath, layout: &PrefixLayout) {
        let resolver = self.host.resolver;
        self.add_parts(name, prefix, resolver.expand(prefix, layout.parts));
        let is_new = self.roots.insert(prefix.real.clone());
        // A virtual environment does not work without the interpreter that it links to.
        if is_new && let Some(interpreter) = resolver.descend(prefix, "bin/python") {
            self.add_prefix_of_program(&interpreter);
        }
    }

    /// Returns the first layout whose marker exists in `prefix`.
    fn layout_of(&self, prefix: &ResolvedPath) -> Option<&'static PrefixLayout> {
        if !self.host.may_hold_tools(&prefix.real) {
            return None;
        }
        PREFIX_LAYOUTS.iter().find(|layout| !self.host.resolver.expand(prefix, layout.markers).is_empty())
    }

    /// Shares those `parts` that really are inside `prefix`. A symlink that leaves it is ignored, because the prefix
    /// may be the `.venv` of a project that an earlier guest could write.
    fn add_parts(&mut self, name: &'static str, prefix: &ResolvedPath, mut parts: Vec<ResolvedPath>) {
        parts.retain(|part| part.is_inside(prefix) && self.host.may_share(&part.real));
        self.add(name, parts.into_iter().flat_map(ResolvedPath::into_paths));
    }
}
