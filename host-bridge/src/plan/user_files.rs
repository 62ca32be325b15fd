//! The few settings of the user's that the guest gets copies of: their git identity and their ignore rules.

use std::path::{Path, PathBuf};

use super::git_settings::GitSettings;
use crate::settings::Settings;

const MAX_IGNORE_FILE: u64 = 1 << 20;
/// What ripgrep and fd read in each folder above the one that they search.
pub const IGNORE_FILES: [&str; 5] = [".gitignore", ".ignore", ".rgignore", ".fdignore", ".git/info/exclude"];
/// None of these can hold a secret or run a program.
const COPIED_GIT_KEYS: [&str; 3] = ["user.name", "user.email", "init.defaultbranch"];

/// Guest paths with their content.
pub fn collect(settings: &Settings, git: &GitSettings) -> Vec<(PathBuf, Vec<u8>)> {
    let (home, config_home) = (&settings.user.home, settings.user.config_home());
    let mut gitconfig = String::new();
    for (key, value) in COPIED_GIT_KEYS.into_iter().filter_map(|key| key.split_once('.').zip(git.get(key))) {
        let quoted = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        gitconfig += &format!("[{}]\n\t{} = \"{quoted}\"\n", key.0, key.1);
    }
    if settings.as_root {
        gitconfig += "[safe]\n\tdirectory = *\n";
    }

    let excludes = git.paths("core.excludesfile", home).last();
    let global = [
        (home.join(".config/git/ignore"), excludes.unwrap_or_else(|| config_home.join("git/ignore"))),
        (home.join(".config/fd/ignore"), config_home.join("fd/ignore")),
    ];
    let outer = settings
        .workspace
        .ancestors()
        .skip(1)
        .flat_map(|folder| IGNORE_FILES.map(|name| (folder.join(name), folder.join(name))));
    let copies =
        global.into_iter().chain(outer).filter_map(|(guest, host)| Some((guest, read_ignore_file(settings, &host)?)));
    copies.chain([(home.join(".gitconfig"), gitconfig.into_bytes())]).collect()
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
