//! The user's and the system's git config. The repository's own is the guest's to write, so it is never read here.

use std::path::{Path, PathBuf};
use std::time::Duration;

use vmtool_base::helper;
use vmtool_base::user::expand_home;
use vmtool_settings::Settings;

#[derive(Default)]
pub struct GitSettings {
    /// Keys and values, the one that wins last.
    entries: Vec<(String, String)>,
    /// Where they come from.
    pub files: Vec<PathBuf>,
}

impl GitSettings {
    pub fn read(settings: &Settings) -> Self {
        let mut found = Self::default();
        let Some(git) = settings.find_program("git") else { return found };
        let list = |scope| {
            // Run in the workspace, so that `includeIf` picks the identity for this project. Git does open the
            // repository's config on its way, which could be a FIFO.
            let mut command = helper::tool(&git);
            command.current_dir(settings.workspace()).args([
                "config",
                scope,
                "--includes",
                "--show-origin",
                "--null",
                "--list",
            ]);
            helper::output_within(&mut command, Duration::from_secs(10)).unwrap_or_default()
        };
        let listed = String::from_utf8_lossy(&[list("--system"), list("--global")].concat()).into_owned();
        let mut fields = listed.split('\0');
        while let Some((origin, entry)) = fields.next().zip(fields.next()) {
            found.files.extend(origin.strip_prefix("file:").map(|file| settings.workspace().join(file)));
            found.entries.extend(entry.split_once('\n').map(|(key, value)| (key.to_owned(), value.to_owned())));
        }
        found.files.dedup();
        found
    }

    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.entries.iter().rfind(|(key, _)| key == wanted).map(|(_, value)| value.as_str())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(key, _)| key.as_str())
    }

    /// Every value of a key that names a path.
    pub fn paths(&self, wanted: &str, home: &Path) -> impl Iterator<Item = PathBuf> {
        let values = self.entries.iter().filter(move |(key, value)| key == wanted && !value.is_empty());
        values.map(|(_, path)| expand_home(path, home))
    }
}
