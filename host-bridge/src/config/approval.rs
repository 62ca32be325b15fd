//! Which content of each project's `.vmtool.toml` the user has approved: one small file for each, in our state folder.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::ProjectFile;
use crate::user::make_private_folder;

const VERSION: u32 = 1;

/// Users keep these, so a change of form takes a new version.
#[derive(PartialEq, Serialize, Deserialize)]
struct Approval {
    version: u32,
    file: PathBuf,
    sha256: String,
}

pub fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl ProjectFile {
    fn approval(&self) -> Approval {
        Approval { version: VERSION, file: self.path.clone(), sha256: digest(self.text.as_bytes()) }
    }

    fn approval_file(&self, state: &Path) -> PathBuf {
        state.join(format!("approved/{}.json", digest(self.path.as_os_str().as_bytes())))
    }

    pub fn is_approved(&self, state: &Path) -> bool {
        let stored = fs::read(self.approval_file(state)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        stored == Some(self.approval())
    }

    pub fn approve(&self, state: &Path) -> io::Result<()> {
        make_private_folder(&state.join("approved"))?;
        fs::write(self.approval_file(state), serde_json::to_vec(&self.approval())?)
    }
}
