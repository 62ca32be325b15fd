//! Finds the host's package caches for the tools that a project uses.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use serde::Serialize;

use super::cache_catalog::{KNOWN_CACHES, KnownCache, PNPM_STORE};
use super::host::HostFacts;
use crate::project_tools::{ProjectTools, Tool};

/// A package cache that the guest sees. Its own changes to it go to its overlay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cache {
    /// The tool that it belongs to.
    pub name: &'static str,
    /// Its canonical folder.
    pub folder: PathBuf,
    /// The globs of what is shown in that folder.
    pub parts: Vec<&'static str>,
    /// The globs of the files that are hidden if they hold a credential.
    #[serde(skip)]
    pub screened: Vec<&'static str>,
    /// The symlinks on the way to the folder.
    #[serde(skip)]
    pub symlinks: Vec<PathBuf>,
    /// Where the tool will look in the guest, if the host has it look elsewhere. The guest gets a symlink there.
    #[serde(skip)]
    pub default_folder: Option<PathBuf>,
}

/// The search for one project's caches.
pub struct CacheFinder<'a> {
    host: HostFacts<'a>,
    workspace: &'a Path,
    tools: &'a ProjectTools,
}

impl<'a> CacheFinder<'a> {
    /// `writable` holds the canonical folders that the guest can write. A cache that leads through one is left out.
    pub fn new(
        env: &'a BTreeMap<String, String>,
        home: &'a Path,
        writable: &'a [PathBuf],
        workspace: &'a Path,
        tools: &'a ProjectTools,
    ) -> Self {
        Self { host: HostFacts::new(env, home, writable), workspace, tools }
    }

    /// Returns the caches that exist.
    pub fn caches(&self) -> Vec<Cache> {
        KNOWN_CACHES.iter().filter(|known| self.is_used(known)).filter_map(|known| self.find(known)).collect()
    }

    /// Returns the store that pnpm uses for this project on the host, whether or not it exists yet. It is `None` if pnpm
    /// is not used, or would put the store in the project.
    pub fn pnpm_store(&self) -> Option<PathBuf> {
        if !self.tools.uses(Tool::Pnpm) && self.host.find_on_path("pnpm").is_none() {
            return None;
        }
        let first_of = |locations: &str| locations.split_whitespace().find_map(|location| self.host.expand(location));
        if let Some(configured) = first_of(PNPM_STORE.configured) {
            return Some(configured);
        }
        // pnpm makes hard links to its store. If the default one is on another file system, it uses one in the highest
        // writable folder on the project's.
        let default = first_of(PNPM_STORE.default)?;
        let device_of = |path: &Path| path.ancestors().find_map(|above| above.metadata().ok()).map(|stat| stat.dev());
        let device = device_of(self.workspace);
        if device_of(&default) == device {
            return Some(default);
        }
        let on_device = self.workspace.ancestors().skip(1).take_while(|above| device_of(above) == device);
        on_device.filter(|above| access(*above, Access::WRITE_OK).is_ok()).last().map(|top| top.join(".pnpm-store"))
    }

    fn is_used(&self, known: &KnownCache) -> bool {
        self.tools.uses(known.tool) || known.program.is_some_and(|name| self.host.find_on_path(name).is_some())
    }

    fn find(&self, known: &KnownCache) -> Option<Cache> {
        let mut candidates: Vec<_> =
            known.folders.split_whitespace().filter_map(|location| self.host.expand(location)).collect();
        if known.folders.is_empty() {
            candidates.extend(self.pnpm_store());
        }
        let found =
            candidates.iter().find_map(|folder| self.host.resolver.resolve(folder).filter(|one| one.real.is_dir()))?;
        if !self.host.may_share(&found.real) {
            return None;
        }
        let is_on_the_way = |default: &&PathBuf| {
            found.links.iter().chain([&found.real]).any(|step| default.starts_with(step) || step.starts_with(default))
        };
        Some(Cache {
            name: known.name,
            parts: known.parts.split_whitespace().collect(),
            screened: known.screened.split_whitespace().collect(),
            default_folder: candidates.last().filter(|default| !is_on_the_way(default)).cloned(),
            symlinks: found.links,
            folder: found.real,
        })
    }
}
