//! Records which content of each project's `.vmtool.toml` the user has approved. Each approval is one small file in
//! vmtool's state folder.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;

use super::ProjectFile;

const VERSION: u32 = 1;

/// A stored approval. These files outlive a release, so a change of format needs a new [`VERSION`].
#[derive(PartialEq, Serialize, Deserialize)]
struct Approval {
    version: u32,
    file: PathBuf,
    sha256: String,
}

impl ProjectFile {
    fn approval(&self) -> Approval {
        Approval { version: VERSION, file: self.path.clone(), sha256: stored::sha256_hex(self.text.as_bytes()) }
    }

    fn approval_file(&self, state_folder: &Path) -> PathBuf {
        state_folder.join(format!("approved/{}.json", stored::file_name_for(&self.path)))
    }

    /// Whether the user has approved the file at this path with exactly this content.
    pub fn is_approved(&self, state_folder: &Path) -> bool {
        let found = stored::read_versioned(&self.approval_file(state_folder), VERSION);
        found.is_ok_and(|found| found == Some(self.approval()))
    }

    /// Records that the user approves this content, in place of any that they approved before.
    pub fn approve(&self, state_folder: &Path) -> io::Result<()> {
        stored::write_atomically(&self.approval_file(state_folder), serde_json::to_vec(&self.approval())?)
    }
}
