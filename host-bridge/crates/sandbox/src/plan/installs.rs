//! The settings that let the guest's package managers install things: where they may write, and how they reach a cache
//! that is on another file system than the project.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmtool_protocol::guest::Environment;
use vmtool_settings::Settings;

/// The settings for the guest's package managers.
#[derive(Default)]
pub struct InstallSettings {
    /// The variables that commands get unless they are set already.
    pub env: Environment,
    /// The guest path of each settings file, and the lines that are added to it.
    pub files: Vec<(PathBuf, String)>,
}

impl InstallSettings {
    /// `pnpm_store` is the store that pnpm uses for this project on the host. It blocks.
    pub fn new(settings: &Settings, pnpm_store: Option<&Path>) -> Self {
        let mut installs = Self::default();
        // Hard links from uv's cache into the project cannot work, and uv would warn about each try.
        installs.env.insert("UV_LINK_MODE".to_owned(), "copy".to_owned());
        if let Some(prefix) = npm_prefix(settings) {
            installs.env.insert("NPM_CONFIG_PREFIX".to_owned(), prefix.to_string_lossy().into_owned());
        }
        if let Some(store) = pnpm_store {
            installs.files = pnpm_files(settings, store);
        }
        installs
    }
}

/// Returns a folder for npm's global packages, if the one beside Node is not the user's.
fn npm_prefix(settings: &Settings) -> Option<PathBuf> {
    let user = settings.user();
    let is_ours = |path: &Path| path.metadata().is_ok_and(|stat| stat.uid() == rustix::process::geteuid().as_raw());
    if settings.as_root() {
        return None;
    }
    if settings.image().is_some() {
        return Some(user.home.join(".local"));
    }
    if is_ours(&settings.find_program("node")?) {
        return None;
    }
    // The user may have a prefix of their own on `PATH` already.
    let folders = std::env::split_paths(user.env.get("PATH")?);
    let mut prefixes =
        folders.filter(|folder| folder.ends_with("bin")).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let own = prefixes.find(|prefix| prefix.starts_with(&user.home) && is_ours(&prefix.join("lib/node_modules")));
    Some(own.unwrap_or_else(|| user.home.join(".local")))
}

/// Returns pnpm's global settings, in the formats of version 10 and of version 11.
///
/// pnpm refuses a `node_modules` that was made from a store at another path. Left to itself, it would choose a new store
/// in the project, because it cannot make hard links from the usual one.
fn pnpm_files(settings: &Settings, store: &Path) -> Vec<(PathBuf, String)> {
    let user = settings.user();
    let quoted = |path: &Path| serde_json::Value::from(path.to_string_lossy()).to_string();
    let mut rc = format!("store-dir={}\nupdate-notifier=false\n", quoted(store));
    let mut yaml = format!("storeDir: {}\nupdateNotifier: false\n", quoted(store));
    if !user.env.contains_key("PNPM_HOME") {
        let programs = quoted(&user.home.join(".local/bin"));
        rc += &format!("global-bin-dir={programs}\n");
        yaml += &format!("globalBinDir: {programs}\n");
    }
    let folder = user.home.join(".config/pnpm");
    vec![(folder.join("rc"), rc), (folder.join("config.yaml"), yaml)]
}
