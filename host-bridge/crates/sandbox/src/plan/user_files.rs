//! The few settings files that the guest gets copies of: the user's git config, git attributes and ignore rules.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmtool_settings::Settings;
use vmtool_trace::OrTrace;

use super::git_config;
use super::git_settings::GitSettings;

const MAX_IGNORE_FILE: u64 = 1 << 20;
/// The ignore files that ripgrep and fd read in each folder above the one that they search.
pub const IGNORE_FILES: [&str; 5] = [".gitignore", ".ignore", ".rgignore", ".fdignore", ".git/info/exclude"];

/// Returns the guest path and the content of each file.
pub fn collect(settings: &Settings, git: &GitSettings) -> Vec<(PathBuf, Vec<u8>)> {
    let home = &settings.user().home;
    let config_home = settings.user().config_home();
    let gitconfig = git_config::for_guest(git, settings.as_root()).into_bytes();
    let excludes = git.paths("core.excludesfile", home).last();
    let attributes = git.paths("core.attributesfile", home).last();
    // Pairs of a guest path and a host path.
    let global = [
        (home.join(".config/git/attributes"), attributes.unwrap_or_else(|| config_home.join("git/attributes"))),
        (home.join(".config/git/ignore"), excludes.unwrap_or_else(|| config_home.join("git/ignore"))),
        (home.join(".config/fd/ignore"), config_home.join("fd/ignore")),
    ];
    let above_workspace = settings
        .workspace()
        .ancestors()
        .skip(1)
        .flat_map(|folder| IGNORE_FILES.map(|name| (folder.join(name), folder.join(name))));
    let copies = global
        .into_iter()
        .chain(above_workspace)
        .filter_map(|(guest, host)| Some((guest, read_ignore_file(settings, &host)?)));
    // If GIT_CONFIG_GLOBAL is set, git reads no other global config, so the guest's goes to that path too. A file in a
    // share is the host's own, and is left alone.
    let is_unshared = |path: &PathBuf| {
        let mounts = settings.mounts().iter().filter_map(|mount| mount.guest.as_ref());
        path.is_file()
            && path.is_absolute()
            && !settings.guest_controlled().iter().chain(mounts).any(|share| path.starts_with(share))
    };
    let named = settings.user().env.get("GIT_CONFIG_GLOBAL").map(PathBuf::from).filter(is_unshared);
    let gitconfigs = named.into_iter().chain([home.join(".gitconfig")]).map(|path| (path, gitconfig.clone()));
    copies.chain(gitconfigs).collect()
}

/// Reads a small regular file that belongs to the user or to root, and that the guest cannot redirect.
fn read_ignore_file(settings: &Settings, path: &Path) -> Option<Vec<u8>> {
    let stat = path.metadata().ok()?;
    // In a folder such as /tmp, anyone could have left a link to one of the user's files.
    let owner = path.symlink_metadata().ok()?.uid();
    let is_trusted = path.is_absolute()
        && [0, rustix::process::geteuid().as_raw()].contains(&owner)
        && !settings.leads_through_guest_link(path);
    if !is_trusted || !stat.is_file() || stat.len() > MAX_IGNORE_FILE {
        return None;
    }
    std::fs::read(path).ok_or_trace("read an ignore file for the guest")
}
