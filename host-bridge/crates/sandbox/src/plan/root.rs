//! Builds the view of the host that becomes the lower layer of the guest's root.

use std::path::PathBuf;

use vmtool_settings::host_tools::{Cache, HostTools};
use vmtool_share_fs::{ContentRules, FolderRule};
use vmtool_vmm::control::ShareSpec;

use super::system::SystemPlan;

/// Returns the share of `/`. `hidden` holds the paths that it never shows.
pub fn share(tools: &HostTools, system: &SystemPlan, caches: &[Cache], hidden: Vec<PathBuf>) -> ShareSpec {
    let toolchains = tools.toolchains.iter().flat_map(|toolchain| &toolchain.paths);
    let cache_paths = caches.iter().flat_map(|cache| cache.symlinks.iter().chain([&cache.folder]));
    let databases = system.databases.iter().map(|rule| &rule.folder);
    let owned = |globs: &[&str]| globs.iter().map(|glob| (*glob).to_owned()).collect();
    let cache_rules = caches.iter().map(|cache| FolderRule {
        folder: cache.folder.clone(),
        parts: owned(&cache.parts),
        screened: owned(&cache.screened),
    });
    ShareSpec {
        path: "/".into(),
        writable: false,
        shown: toolchains.chain(cache_paths).cloned().collect(),
        shown_if_world_readable: tools.system.iter().chain(system.originals.keys()).chain(databases).cloned().collect(),
        bare_folders: system.folders.iter().cloned().collect(),
        hidden,
        overlay: None,
        content_rules: Some(ContentRules {
            folders: cache_rules.chain(system.databases.iter().cloned()).collect(),
            originals: system.originals.clone(),
        }),
    }
}
