//! The few settings of the user's that the guest gets copies of: their git config, attributes and ignore rules.

use std::path::{Path, PathBuf};

use vmtool_settings::Settings;

use super::git_config;
use super::git_settings::GitSettings;

const MAX_IGNORE_FILE: u64 = 1 << 20;
/// What ripgrep and fd read in each folder above the one that they search.
pub const IGNORE_FILES: [&str; 5] = [".gitignore", ".ignore", ".rgignore", ".fdignore", ".git/info/exclude"];

/// Guest paths with their content.
pub fn collect(settings: &Settings, git: &GitSettings) -> Vec<(PathBuf, Vec<u8>)> {
    let (home, config_home) = (&settings.user().home, settings.user().config_home());
    let gitconfig = git_config::for_guest(git, settings.as_root()).into_bytes();
    let excludes = git.paths("core.excludesfile", home).last();
    let attributes = git.paths("core.attributesfile", home).last();
    let global = [
        (home.join(".config/git/attributes"), attributes.unwrap_or_else(|| config_home.join("git/attributes"))),
        (home.join(".config/git/ignore"), excludes.unwrap_or_else(|| config_home.join("git/ignore"))),
        (home.join(".config/fd/ignore"), config_home.join("fd/ignore")),
    ];
    let outer = settings
        .workspace()
        .ancestors()
        .skip(1)
        .flat_map(|folder| IGNORE_FILES.map(|name| (folder.join(name), folder.join(name))));
    let copies =
        global.into_iter().chain(outer).filter_map(|(guest, host)| Some((guest, read_ignore_file(settings, &host)?)));
    // With this variable git reads no other global config. A file in a share is the host's own, and is left alone.
    let is_unshared = |path: &PathBuf| {
        let mounts = settings.mounts().iter().filter_map(|mount| mount.guest.as_ref());
        path.is_file()
            && path.is_absolute()
            && !settings.guest_controlled().iter().chain(mounts).any(|share| path.starts_with(share))
    };
    let named = settings.user().env.get("GIT_CONFIG_GLOBAL").map(PathBuf::from).filter(is_unshared);
    copies.chain(named.into_iter().chain([home.join(".gitconfig")]).map(|path| (path, gitconfig.clone()))).collect()
}

fn read_ignore_file(settings: &Settings, path: &Path) -> Option<Vec<u8>> {
    let stat = path.metadata().ok()?;
    // In a folder such as /tmp, anyone could have left a link to one of the user's files.
    let owner = std::os::unix::fs::MetadataExt::uid(&path.symlink_metadata().ok()?);
    let is_trusted = path.is_absolute()
        && [0, rustix::process::geteuid().as_raw()].contains(&owner)
        && !settings.leads_through_guest_link(path);
    (is_trusted && stat.is_file() && stat.len() <= MAX_IGNORE_FILE).then(|| std::fs::read(path).ok())?
}
