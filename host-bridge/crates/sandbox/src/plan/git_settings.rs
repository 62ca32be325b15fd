//! Reads the user's and the system's git config. The guest can write the repository's own config, so only the addresses
//! of its remotes and its signing settings are taken from that, and they are kept apart.

use std::path::{Path, PathBuf};
use std::time::Duration;

use vmtool_base::helper;
use vmtool_base::user::expand_home;
use vmtool_settings::Settings;
use vmtool_trace::OrTrace;

/// How long `git config` may stay silent. It opens the repository's config on its way, which could be a FIFO.
const GIT_TIMEOUT: Duration = Duration::from_secs(10);
/// The settings that say whether and how git signs.
const SIGNING_KEYS: [&str; 4] = ["commit.gpgsign", "tag.gpgsign", "gpg.format", "user.signingkey"];

/// The settings of git's system and global scopes.
#[derive(Default)]
pub struct GitSettings {
    /// The keys and values in git's order, in which the last value of a key wins. A boolean may have no value.
    pub entries: Vec<(String, Option<String>)>,
    /// The config files that they come from.
    pub files: Vec<PathBuf>,
    /// The addresses of the repository's remotes, which are not trusted.
    pub remotes: Vec<String>,
    /// The repository's own values of [`SIGNING_KEYS`]. The guard lets a guest do no more than turn signing off there.
    pub repository_signing: Vec<(String, Option<String>)>,
}

impl GitSettings {
    /// Asks the host's git for its settings. There are none if it is missing or fails.
    pub fn read(settings: &Settings) -> Self {
        let mut found = Self::default();
        if let Some(pod) = settings.forwarded().and_then(|forwarded| forwarded.pod.as_ref()) {
            found.entries.extend(pod.git_identity.iter().map(|(key, value)| (key.clone(), Some(value.clone()))));
        }
        let Some(git) = settings.find_program("git") else { return found };
        let list = |option| {
            let mut command = helper::command(&git);
            // It runs in the workspace, so that `includeIf` picks the settings for this project.
            command.current_dir(settings.workspace()).env_remove("GIT_CONFIG");
            // With this setting, the list of all scopes is empty only if git has failed.
            command.args(["-c", "vmtool.listed", "config", option, "--includes", "--show-origin", "--null", "--list"]);
            let output = helper::output_with_timeout(&mut command, GIT_TIMEOUT).ok_or_trace("read git's config");
            output.map(|output| String::from_utf8_lossy(&output).into_owned())
        };
        // `--global` would read only one of the user's two files.
        let listed = list("--show-scope").unwrap_or_default();
        for fields in listed.split('\0').collect::<Vec<_>>().chunks_exact(3) {
            found.add(settings.workspace(), fields[0], fields[1], fields[2]);
        }
        // Git has had `--show-scope` since 2.26.
        if listed.is_empty() {
            let listed: String = ["--system", "--global"].into_iter().filter_map(list).collect();
            for fields in listed.split('\0').collect::<Vec<_>>().chunks_exact(2) {
                found.add(settings.workspace(), "global", fields[0], fields[1]);
            }
        }
        found.files.dedup();
        found
    }

    /// Adds one entry of git's list.
    fn add(&mut self, workspace: &Path, scope: &str, origin: &str, entry: &str) {
        let (key, value) = entry.split_once('\n').map_or((entry, None), |(key, value)| (key, Some(value.to_owned())));
        if ["system", "global"].contains(&scope) {
            self.files.extend(origin.strip_prefix("file:").map(|file| workspace.join(file)));
            self.entries.push((key.to_owned(), value));
        } else if SIGNING_KEYS.contains(&key) {
            self.repository_signing.push((key.to_owned(), value));
        } else if (key.starts_with("remote.") || key.starts_with("submodule."))
            && (key.ends_with(".url") || key.ends_with(".pushurl"))
        {
            self.remotes.extend(value);
        }
    }

    /// Returns the value that is in force for a key. Git lists sections and names in lower case.
    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.entries.iter().rfind(|(key, _)| key == wanted)?.1.as_deref()
    }

    /// Returns the keys and values that name the user.
    pub fn identity(&self) -> Vec<(String, String)> {
        let entry = |key: &str| Some((key.to_owned(), self.get(key)?.to_owned()));
        ["user.name", "user.email"].into_iter().filter_map(entry).collect()
    }

    /// Returns the value that one of [`SIGNING_KEYS`] has in this repository. A key without a value counts as `true`.
    pub fn signing(&self, wanted: &str) -> Option<&str> {
        let (_, value) = self.entries.iter().chain(&self.repository_signing).rfind(|(key, _)| key == wanted)?;
        Some(value.as_deref().unwrap_or("true"))
    }

    /// Whether one of the boolean [`SIGNING_KEYS`] is on in this repository.
    pub fn is_signing_on(&self, key: &str) -> bool {
        self.signing(key).is_some_and(|value| !["false", "no", "off", "0", ""].contains(&&*value.to_lowercase()))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(key, _)| key.as_str())
    }

    /// Returns every value of a key that names a path, with `~` expanded.
    pub fn paths(&self, wanted: &str, home: &Path) -> impl Iterator<Item = PathBuf> {
        let values = self.entries.iter().filter(move |(key, _)| key == wanted).filter_map(|(_, value)| value.as_ref());
        values.filter(|value| !value.is_empty()).map(|path| expand_home(path, home))
    }

    /// Returns each `url.BASE.insteadOf` and `url.BASE.pushInsteadOf` as its base, its name, and the prefix that it replaces.
    pub fn rewrites(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.entries.iter().filter_map(|(key, prefix)| {
            let (base, name) = key.strip_prefix("url.")?.rsplit_once('.')?;
            ["insteadof", "pushinsteadof"].contains(&name).then_some((base, name, prefix.as_deref()?))
        })
    }

    /// Returns the address that git fetches from for a remote that is written as `address`.
    pub fn rewritten(&self, address: &str) -> String {
        let matching = self.rewrites().filter(|(_, name, prefix)| *name == "insteadof" && address.starts_with(prefix));
        match matching.max_by_key(|(_, _, prefix)| prefix.len()) {
            Some((base, _, prefix)) => address.replacen(prefix, base, 1),
            None => address.to_owned(),
        }
    }
}
