//! Reads the user's and the system's git config. The guest can write the repository's own config, so that is never used
//! here.

use std::path::{Path, PathBuf};
use std::time::Duration;

use vmtool_base::helper;
use vmtool_base::user::expand_home;
use vmtool_settings::Settings;
use vmtool_trace::OrTrace;

/// How long `git config` may stay silent. It opens the repository's config on its way, which could be a FIFO.
const GIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings of git's system and global scopes.
#[derive(Default)]
pub struct GitSettings {
    /// The keys and values in git's order, in which the last value of a key wins.
    entries: Vec<(String, String)>,
    /// The config files that they come from.
    pub files: Vec<PathBuf>,
}

impl GitSettings {
    /// Asks the host's git for its settings. There are none if it is missing or fails.
    pub fn read(settings: &Settings) -> Self {
        let mut found = Self::default();
        let Some(git) = settings.find_program("git") else { return found };
        let list = |scope| {
            let mut command = helper::command(&git);
            // It runs in the workspace, so that `includeIf` picks the identity for this project.
            command.current_dir(settings.workspace());
            command.args(["config", scope, "--includes", "--show-origin", "--null", "--list"]);
            helper::output_with_timeout(&mut command, GIT_TIMEOUT).ok_or_trace("read git's config").unwrap_or_default()
        };
        let listed = String::from_utf8_lossy(&[list("--system"), list("--global")].concat()).into_owned();
        let mut fields = listed.split('\0');
        while let Some((origin, entry)) = fields.next().zip(fields.next()) {
            if let Some(file) = origin.strip_prefix("file:") {
                found.files.push(settings.workspace().join(file));
            }
            if let Some((key, value)) = entry.split_once('\n') {
                found.entries.push((key.to_owned(), value.to_owned()));
            }
        }
        found.files.dedup();
        found
    }

    /// Returns the value that is in force for a key. Git lists sections and names in lower case.
    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.entries.iter().rfind(|(key, _)| key == wanted).map(|(_, value)| value.as_str())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(key, _)| key.as_str())
    }

    /// Returns every value of a key that names a path, with `~` expanded.
    pub fn paths(&self, wanted: &str, home: &Path) -> impl Iterator<Item = PathBuf> {
        let values = self.entries.iter().filter(move |(key, value)| key == wanted && !value.is_empty());
        values.map(|(_, path)| expand_home(path, home))
    }
}
