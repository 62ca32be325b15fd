//! Which content of each project's `.vmtool.toml` the user has approved: one small file for each, in our state folder.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;

use super::ProjectFile;

const VERSION: u32 = 1;

/// Users keep these, so a change of form takes a new version.
#[derive(PartialEq, Serialize, Deserialize)]
struct Approval {
    version: u32,
    file: PathBuf,
    sha256: String,
}

impl ProjectFile {
    fn approval(&self) -> Approval {
        Approval { version: VERSION, file: self.path.clone(), sha256: stored::digest(self.text.as_bytes()) }
    }

    fn approval_file(&self, state: &Path) -> PathBuf {
        state.join(format!("approved/{}.json", stored::name_for(&self.path)))
    }

    pub fn is_approved(&self, state: &Path) -> bool {
        stored::read(&self.approval_file(state), VERSION).is_ok_and(|given| given == Some(self.approval()))
    }

    pub fn approve(&self, state: &Path) -> io::Result<()> {
        stored::replace(&self.approval_file(state), serde_json::to_vec(&self.approval())?)
    }
}
