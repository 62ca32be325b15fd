//! The hosts that the user has allowed for good in one project: a small file in our state folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_egress::rules::Rule;

use crate::config::digest;
use crate::user::{User, make_private_folder};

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
    user.state().join(format!("allowed-hosts/{}.json", digest(workspace.as_os_str().as_bytes())))
}

pub fn load(user: &User, workspace: &Path) -> Result<Vec<Rule>, RememberedError> {
    let file = file(user, workspace);
    read(&file).map_err(|error| RememberedError(file, error))
}

fn read(file: &Path) -> io::Result<Vec<Rule>> {
    let stored: serde_json::Value = match fs::read(file) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        bytes => serde_json::from_slice(&bytes?)?,
    };
    if stored["version"] != VERSION {
        return Err(io::Error::other(format!("it is version {}, and this vmtool reads {VERSION}", stored["version"])));
    }
    Ok(serde_json::from_value::<Stored>(stored)?.allow_hosts)
}

pub fn add(user: &User, workspace: &Path, rule: &Rule) -> Result<(), RememberedError> {
    let file = file(user, workspace);
    let add = || {
        let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
        // Another session of the project may be adding one too.
        let lock = make_private_folder(folder).and_then(|()| File::open(folder))?;
        lock.lock()?;
        let mut allow_hosts = read(&file)?;
        allow_hosts.retain(|other| other != rule);
        allow_hosts.push(rule.clone());
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(
            new,
            "{}",
            serde_json::to_string_pretty(&Stored { version: VERSION, workspace: workspace.into(), allow_hosts })?
        )?;
        new.as_file().sync_all()?;
        new.persist(&file).map(drop).map_err(|failure| failure.error)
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
        fs::write(&file, stored).unwrap();
        assert_eq!(read(file.path()).unwrap(), ["a.test:443", "GET *.b.test/v1/"].map(|rule| rule.parse().unwrap()));
        fs::write(&file, stored.replacen('1', "2", 1)).unwrap();
        assert!(read(file.path()).unwrap_err().to_string().contains("it is version 2"));
    }
}
