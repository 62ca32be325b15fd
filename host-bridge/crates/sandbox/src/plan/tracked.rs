//! The tracked files of the checkout that contains the workspace.
//!
//! The guest sees these, so that git does not report them as deleted. It sees no untracked file there, since one may be
//! a secret.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmtool_base::helper;
use vmtool_settings::Settings;
use vmtool_trace::OrTrace;

/// The mode of a submodule in git's index.
const GITLINK_MODE: &[u8] = b"160000";

/// What a checkout tracks outside the workspace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TrackedFiles {
    /// The checkout's top folder.
    top: PathBuf,
    index: PathBuf,
    /// The inode number and change time that git's index had when it was last listed.
    index_stamp: Option<(u64, i64, i64)>,
    pub files: Vec<PathBuf>,
    /// The submodules, and any other folders that stand at a tracked path. They are shown empty, which git takes as not
    /// checked out.
    pub submodules: Vec<PathBuf>,
}

impl TrackedFiles {
    /// Lists the tracked files with the host's git.
    pub fn list(settings: &Settings, top: &Path, index: &Path) -> io::Result<Self> {
        let git = settings.find_program("git").ok_or_else(|| io::Error::other("git is not installed"))?;
        let index_stamp = stamp(index);
        let arguments = ["-c", "core.fsmonitor=false", "ls-files", "--stage", "-z"];
        let listing = helper::checked_output(helper::command(&git).current_dir(top).args(arguments))?;
        let mut files = Vec::new();
        let mut submodules = Vec::new();
        for record in listing.split(|byte| *byte == 0) {
            let Some(name) = record.splitn(2, |byte| *byte == b'\t').nth(1) else { continue };
            let path = top.join(OsStr::from_bytes(name));
            if !path.starts_with(settings.workspace()) && path.to_str().is_some() {
                // A folder that stands where a file should would otherwise be shown whole.
                let is_folder =
                    record.starts_with(GITLINK_MODE) || path.symlink_metadata().is_ok_and(|stat| stat.is_dir());
                if is_folder {
                    submodules.push(path);
                } else {
                    files.push(path);
                }
            }
        }
        Ok(Self { top: top.to_owned(), index: index.to_owned(), index_stamp, files, submodules })
    }

    /// Whether the repository now tracks a file that is not in this list. git is run only if its index has changed.
    pub fn has_new_files(&mut self, settings: &Settings) -> bool {
        if stamp(&self.index) == self.index_stamp {
            return false;
        }
        let Some(now) = Self::list(settings, &self.top, &self.index).ok_or_trace("list the tracked files") else {
            return false;
        };
        let known: HashSet<_> = self.files.iter().chain(&self.submodules).collect();
        let has_new_files = now.files.iter().chain(&now.submodules).any(|path| !known.contains(path));
        if !has_new_files {
            self.index_stamp = now.index_stamp;
        }
        has_new_files
    }
}

fn stamp(index: &Path) -> Option<(u64, i64, i64)> {
    index.metadata().ok().map(|stat| (stat.ino(), stat.ctime(), stat.ctime_nsec()))
}
