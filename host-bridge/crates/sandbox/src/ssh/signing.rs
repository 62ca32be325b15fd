//! Finds the ssh key with which the user's git signs, and the settings with which the guest's git does the same.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use vmtool_base::user::expand_home;
use vmtool_base::{helper, text};
use vmtool_settings::Settings;
use vmtool_ssh_filter::PublicKey;

use super::keyring::{self, Keyring};
use crate::plan::git_settings::GitSettings;

const GUEST_KEY_FILE: &str = "/run/vmtool/ssh/signing-key.pub";
/// The settings that are copied as they are.
const COPIED_KEYS: [&str; 7] = [
    "commit.gpgsign",
    "tag.gpgsign",
    "tag.forcesignannotated",
    "push.gpgsign",
    "gpg.mintrustlevel",
    "log.showsignature",
    "merge.verifysignatures",
];
/// The settings that name a file of public keys, with which git verifies signatures, and the guest paths of the copies.
const COPIED_FILES: [(&str, &str); 2] = [
    ("gpg.ssh.allowedsignersfile", "/run/vmtool/ssh/allowed-signers"),
    ("gpg.ssh.revocationfile", "/run/vmtool/ssh/revoked-keys"),
];
const MAX_COPIED_FILE_SIZE: u64 = 1 << 20;
const KEY_COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

/// How the guest's git signs.
pub struct Signing {
    pub key: PublicKey,
    pub keyring: Keyring,
    /// The settings for the guest's git config.
    pub git_settings: Vec<(String, String)>,
    /// The guest path and the content of each file that git needs. They hold only public keys.
    pub files: Vec<(String, Vec<u8>)>,
}

impl Signing {
    /// Reads the user's git config. The error says why git cannot sign, and what the user can do. It blocks.
    pub fn load(settings: &Settings) -> Result<Self, String> {
        let git = GitSettings::read(settings);
        if git.signing("gpg.format") != Some("ssh") {
            return Err(
                "the user's git signs with GPG or X.509, and only ssh keys can be used from the VM. The user can \
                set `gpg.format = ssh` and `user.signingkey` in git's config"
                    .to_owned(),
            );
        }
        let (key, key_file) = find_key(settings, &git)?;
        let line = key.to_line().unwrap_or_default() + "\n";
        // The guest's git reads the repository's config too, and so looks for the key where that names it.
        let is_named_by_repository = git.repository_signing.iter().any(|(key, _)| key == "user.signingkey");
        let named_path = key_file.iter().filter(|_| is_named_by_repository).map(|file| file.to_string_lossy().into());
        let paths = named_path.chain([GUEST_KEY_FILE.to_owned()]);
        let mut files: Vec<_> = paths.map(|path| (path, line.clone().into_bytes())).collect();

        let copied = git.entries.iter().filter(|(key, _)| COPIED_KEYS.contains(&key.as_str()));
        let copied = copied.map(|(key, value)| (key.as_str(), value.as_deref().unwrap_or("true")));
        let mut git_settings: Vec<_> =
            copied.chain([("gpg.format", "ssh"), ("user.signingkey", GUEST_KEY_FILE)]).collect();
        for (key, guest_path) in COPIED_FILES {
            let Some(file) = git.paths(key, &settings.user().home).last() else { continue };
            if let Some(content) = read_small_file(settings, &file) {
                files.push((guest_path.to_owned(), content));
                git_settings.push((key, guest_path));
            } else if !settings.is_out_of_guests_reach(&file) {
                git_settings.extend(git.get(key).map(|path| (key, path)));
            }
        }
        let agent = settings.user().env.get("SSH_AUTH_SOCK").map(PathBuf::from);
        Ok(Self {
            keyring: Keyring { agent, files: key_file.into_iter().collect(), only: Some(vec![key.clone()]) },
            key,
            git_settings: git_settings.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
            files,
        })
    }
}

/// Returns the signing key, and the file that the config names it by if it does.
fn find_key(settings: &Settings, git: &GitSettings) -> Result<(PublicKey, Option<PathBuf>), String> {
    let cure = "The user can set `user.signingkey` in git's config to the path of a public key, outside the workspace";
    let value = git.signing("user.signingkey").map(str::to_owned).or_else(|| run_key_command(settings, git));
    let value = value.ok_or(format!("the user's git config names no signing key. {cure}"))?;
    if let Some(key) = PublicKey::from_line(value.trim_start_matches("key::")) {
        return Ok((key, None));
    }
    let file = expand_home(&value, &settings.user().home);
    let key = settings.is_out_of_guests_reach(&file).then(|| keyring::public_key_of(settings, &file)).flatten();
    let key = key.ok_or(format!("the signing key {} cannot be used. {cure}", text::excerpt(&value)))?;
    Ok((key, Some(file)))
}

/// Returns the first line that the user's `gpg.ssh.defaultKeyCommand` prints.
fn run_key_command(settings: &Settings, git: &GitSettings) -> Option<String> {
    let words = shlex::split(git.get("gpg.ssh.defaultkeycommand")?)?;
    let (program, arguments) = words.split_first()?;
    let mut command = settings.host_command(Path::new(program));
    let output = helper::output_with_timeout(command.args(arguments), KEY_COMMAND_TIMEOUT).ok()?;
    String::from_utf8_lossy(&output).lines().next().map(str::to_owned)
}

fn read_small_file(settings: &Settings, file: &Path) -> Option<Vec<u8>> {
    let is_small = file.metadata().is_ok_and(|stat| stat.is_file() && stat.len() <= MAX_COPIED_FILE_SIZE);
    (is_small && settings.is_out_of_guests_reach(file)).then(|| fs::read(file).ok()).flatten()
}
