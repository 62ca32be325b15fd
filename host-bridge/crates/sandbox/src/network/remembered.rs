//! The hosts that the user has allowed permanently in one project. They are stored in a small file in vmtool's state
//! folder.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_base::user::User;
use vmtool_egress::rules::Rule;

const VERSION: u32 = 1;

/// The content of the file. Users keep these files, so a change of format needs a new version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RememberedHosts {
    version: u32,
    /// Only for people who read the file, since its name is a digest.
    workspace: PathBuf,
    allow_hosts: Vec<Rule>,
}

/// The file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the list of this project's allowed hosts, {}: {}; fix or remove it", .0.display(), .1)]
pub struct RememberedError(PathBuf, io::Error);

/// Returns the path of the file for `workspace`.
pub fn file(user: &User, workspace: &Path) -> PathBuf {
    user.state().join(format!("allowed-hosts/{}.json", stored::file_name_for(workspace)))
}

/// Returns the remembered rules. There are none if the file does not exist.
pub fn load(user: &User, workspace: &Path) -> Result<Vec<Rule>, RememberedError> {
    let file = file(user, workspace);
    read(&file).map_err(|error| RememberedError(file, error))
}

fn read(file: &Path) -> io::Result<Vec<Rule>> {
    Ok(stored::read_versioned(file, VERSION)?
        .map(|RememberedHosts { allow_hosts, .. }| allow_hosts)
        .unwrap_or_default())
}

/// Adds `rule` to the end of the file, and removes any earlier copy of it.
pub fn add(user: &User, workspace: &Path, rule: &Rule) -> Result<(), RememberedError> {
    let file = file(user, workspace);
    let add = || {
        let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
        // Another session of the project may be adding one too.
        let _lock = stored::lock_folder(folder)?;
        let mut allow_hosts = read(&file)?;
        allow_hosts.retain(|other| other != rule);
        allow_hosts.push(rule.clone());
        let new = RememberedHosts { version: VERSION, workspace: workspace.into(), allow_hosts };
        stored::write_atomically(&file, serde_json::to_string_pretty(&new)? + "\n")
    };
    add().map_err(|error| RememberedError(file.clone(), error))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version": 1, "workspace": "/w", "allowHosts": ["a.test:443", "GET *.b.test/v1/"]}"#;

    fn read_text(text: &str) -> io::Result<Vec<Rule>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        read(file.path())
    }

    #[test]
    fn version_1_can_be_read() {
        assert_eq!(read_text(VERSION_1).unwrap(), ["a.test:443", "GET *.b.test/v1/"].map(|rule| rule.parse().unwrap()));
    }

    #[test]
    fn a_later_version_is_refused() {
        assert!(read_text(&VERSION_1.replacen('1', "2", 1)).unwrap_err().to_string().contains("it is version 2"));
    }
}
