//! The few settings of the user's that the guest gets copies of: their git identity and their ignore rules.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::helper;
use crate::settings::Settings;

const MAX_IGNORE_FILE: u64 = 1 << 20;
/// What ripgrep and fd read in each folder above the one that they search.
pub const IGNORE_FILES: [&str; 5] = [".gitignore", ".ignore", ".rgignore", ".fdignore", ".git/info/exclude"];
/// None of these can hold a secret or run a program.
const COPIED_GIT_KEYS: [&str; 3] = ["user.name", "user.email", "init.defaultbranch"];

/// Guest paths with their content.
pub fn collect(settings: &Settings) -> Vec<(PathBuf, Vec<u8>)> {
    let (home, config_home) = (&settings.user.home, settings.user.config_home());
    let git = global_git_config(settings);
    let mut gitconfig = String::new();
    for (key, value) in COPIED_GIT_KEYS.into_iter().filter_map(|key| key.split_once('.').zip(git.get(key))) {
        let quoted = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        gitconfig += &format!("[{}]\n\t{} = \"{quoted}\"\n", key.0, key.1);
    }
    if settings.as_root {
        gitconfig += "[safe]\n\tdirectory = *\n";
    }

    let excludes = git
        .get("core.excludesfile")
        .map(|path| path.strip_prefix("~/").map_or_else(|| path.into(), |rest| home.join(rest)));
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

/// The repository's own config is the guest's to write, so it is never read here.
fn global_git_config(settings: &Settings) -> HashMap<String, String> {
    let Some(git) = settings.find_program("git") else { return HashMap::new() };
    let list = |scope| {
        // Run in the workspace, so that `includeIf` picks the identity for this project. Git does open the
        // repository's config on its way, which could be a FIFO.
        let mut command = helper::tool(&git);
        command.current_dir(&settings.workspace).args(["config", scope, "--includes", "--null", "--list"]);
        helper::output_within(&mut command, std::time::Duration::from_secs(10)).unwrap_or_default()
    };
    let listed = String::from_utf8_lossy(&[list("--system"), list("--global")].concat()).into_owned();
    listed
        .split('\0')
        .filter_map(|entry| entry.split_once('\n'))
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}
