//! The hosts that the user has allowed for good in one project: a small file in our state folder.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_base::user::User;
use vmtool_egress::rules::Rule;

const VERSION: u32 = 1;

/// Users keep these, so a change of form takes a new version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    version: u32,
    /// For people, as the file's name is a digest.
    workspace: PathBuf,
    allow_hosts: Vec<Rule>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the list of this project's allowed hosts, {}: {}; mend or remove it", .0.display(), .1)]
pub struct RememberedError(PathBuf, io::Error);

pub fn file(user: &User, workspace: &Path) -> PathBuf {
    user.state().join(format!("allowed-hosts/{}.json", stored::name_for(workspace)))
}

pub fn load(user: &User, workspace: &Path) -> Result<Vec<Rule>, RememberedError> {
    let file = file(user, workspace);
    read(&file).map_err(|error| RememberedError(file, error))
}

fn read(file: &Path) -> io::Result<Vec<Rule>> {
    Ok(stored::read(file, VERSION)?.map(|Stored { allow_hosts, .. }| allow_hosts).unwrap_or_default())
}

pub fn add(user: &User, workspace: &Path, rule: &Rule) -> Result<(), RememberedError> {
    let file = file(user, workspace);
    let add = || {
        let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
        // Another session of the project may be adding one too.
        let _lock = stored::lock_folder(folder)?;
        let mut allow_hosts = read(&file)?;
        allow_hosts.retain(|other| other != rule);
        allow_hosts.push(rule.clone());
        let new = Stored { version: VERSION, workspace: workspace.into(), allow_hosts };
        stored::replace(&file, serde_json::to_string_pretty(&new)? + "\n")
    };
    add().map_err(|error| RememberedError(file.clone(), error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let stored = r#"{"version": 1, "workspace": "/w", "allowHosts": ["a.test:443", "GET *.b.test/v1/"]}"#;
        std::fs::write(&file, stored).unwrap();
        assert_eq!(read(file.path()).unwrap(), ["a.test:443", "GET *.b.test/v1/"].map(|rule| rule.parse().unwrap()));
        std::fs::write(&file, stored.replacen('1', "2", 1)).unwrap();
        assert!(read(file.path()).unwrap_err().to_string().contains("it is version 2"));
    }
}
