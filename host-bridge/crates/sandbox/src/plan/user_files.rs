//! The settings files that the guest gets: exact copies of git's attributes and of ignore rules, and filtered copies of the
//! settings of git, package managers and version managers.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::setup::{Setup, WORKSPACE};
use vmtool_settings::Settings;
use vmtool_settings::tool_settings::{CarriedFile, Placeholders, ToolSettings};
use vmtool_trace::OrTrace;

use super::SharePlan;
use super::git_config::{GitLogin, GitOverSsh, GuestConfig};
use super::git_settings::GitSettings;

const MAX_IGNORE_FILE: u64 = 1 << 20;
/// The ignore files that ripgrep and fd read in each folder above the one that they search.
pub const IGNORE_FILES: [&str; 5] = [".gitignore", ".ignore", ".rgignore", ".fdignore", ".git/info/exclude"];

/// What the guest's settings files get in the place of the session's secrets and of the user's ssh keys.
#[derive(Clone, Default)]
pub struct GuestCredentials {
    pub placeholders: Placeholders,
    pub git_logins: Vec<GitLogin>,
    pub ssh: GitOverSsh,
}

impl SharePlan {
    /// Returns the filtered copies of the user's settings. It blocks.
    pub fn user_settings(&self, settings: &Settings, credentials: &GuestCredentials) -> Vec<CarriedFile> {
        let visible = self.visible_in_place();
        let is_visible = |path: &Path| visible.iter().any(|shown| path.starts_with(shown));
        let GuestConfig { text, left_out } =
            GuestConfig::new(settings, &self.git, &credentials.git_logins, &credentials.ssh, &is_visible);
        let content = credentials.placeholders.in_text(&text);
        let gitconfig = settings.user().home.join(".gitconfig");
        // If GIT_CONFIG_GLOBAL is set, git reads no other global config, so the guest's goes to that path too.
        let named = settings.user().env.get("GIT_CONFIG_GLOBAL").map(PathBuf::from);
        let named = named.filter(|path| path.is_absolute() && path.is_file() && *path != gitconfig);
        let host =
            named.as_ref().or(self.git.files.last().filter(|_| !gitconfig.exists())).unwrap_or(&gitconfig).clone();
        let for_git = [gitconfig].into_iter().chain(named).map(|guest| CarriedFile {
            host: host.clone(),
            guest,
            left_out: left_out.clone(),
            content: content.clone(),
        });
        // A file that the user shares is the host's own, and is left alone.
        let mounts = settings.mounts().iter().filter_map(|mount| mount.guest.as_ref());
        let shared: Vec<_> = settings.guest_controlled().iter().chain(settings.toolchains()).chain(mounts).collect();
        let files = for_git.chain(ToolSettings::read(settings, &credentials.placeholders).files);
        let is_shared = |path: &Path| path.starts_with(WORKSPACE) || shared.iter().any(|share| path.starts_with(share));
        files.filter(|file| !is_shared(&file.guest)).collect()
    }

    /// Adds the filtered copies of the user's settings, and vmtool's additions to them, to the agent's instructions. It blocks.
    pub fn install_user_settings(&self, settings: &Settings, credentials: &GuestCredentials, setup: &mut Setup) {
        let mut contents = BTreeMap::<_, String>::new();
        for file in self.user_settings(settings, credentials).into_iter().filter(|file| !file.content.is_empty()) {
            contents.entry(file.guest.to_string_lossy().into_owned()).or_default().push_str(&file.content);
        }
        for (path, lines) in &self.installs.files {
            contents.entry(path.to_string_lossy().into_owned()).or_default().push_str(lines);
        }
        setup.files.extend(contents.into_iter().map(|(path, content)| (path, Bytes(content.into_bytes()))));
    }
}

/// Returns the guest path and the content of each file that is copied exactly.
pub fn collect(settings: &Settings, git: &GitSettings) -> Vec<(PathBuf, Vec<u8>)> {
    let home = &settings.user().home;
    let config_home = settings.user().config_home();
    let excludes = git.paths("core.excludesfile", home).last();
    let attributes = git.paths("core.attributesfile", home).last();
    // Pairs of a guest path and a host path.
    let global = [
        (home.join(".config/git/attributes"), attributes.unwrap_or_else(|| config_home.join("git/attributes"))),
        (home.join(".config/git/ignore"), excludes.unwrap_or_else(|| config_home.join("git/ignore"))),
        ("/etc/gitattributes".into(), "/etc/gitattributes".into()),
        (home.join(".config/fd/ignore"), config_home.join("fd/ignore")),
    ];
    let above_workspace = settings
        .workspace()
        .ancestors()
        .skip(1)
        .flat_map(|folder| IGNORE_FILES.map(|name| (folder.join(name), folder.join(name))));
    let pairs = global.into_iter().chain(above_workspace);
    pairs.filter_map(|(guest, host)| Some((guest, read_ignore_file(settings, &host)?))).collect()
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
