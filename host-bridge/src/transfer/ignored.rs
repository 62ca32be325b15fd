//! Decides which paths a transfer leaves out because of the ignore files. As in git, a tracked file is never ignored.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::{IncrementalIgnore, WalkBuilder};
use vmtool_base::text;

use super::listing::RelativePath;

/// The temporary name, at the top of the workspace, that a file has until it has arrived whole.
pub const PARTIAL_FILE: &str = ".vmtool-partial";
const IGNORE_FILES: [&str; 3] = [".gitignore", ".ignore", ".git/info/exclude"];
const MAX_IGNORE_FILE: u64 = 4 << 20;

/// One workspace's ignore rules.
pub struct IgnoreRules {
    root: PathBuf,
    matcher: IncrementalIgnore,
    /// The paths in git's index.
    pub tracked: BTreeSet<RelativePath>,
    /// The folders whose ignore files have been found safe to read.
    inspected: HashSet<PathBuf>,
}

impl IgnoreRules {
    pub fn new(root: &Path, tracked: BTreeSet<RelativePath>) -> io::Result<Self> {
        // Outside a repository, the ignore files of the folders above do not count. A project must not fall under the
        // `*` with which a repository of dotfiles ignores everything.
        let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
        let mut builder = WalkBuilder::new(root);
        builder.hidden(false).require_git(is_in_repository).parents(is_in_repository).current_dir(root);
        let matcher = builder.build_matchers().pop().ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { root: root.to_owned(), matcher, tracked, inspected: HashSet::new() })
    }

    /// Whether `path` is left out.
    pub fn covers(&mut self, path: &RelativePath, is_folder: bool) -> io::Result<bool> {
        if path.git_folder().is_some() {
            // These belong to one machine's running git, or to its last fetch.
            return Ok(path.as_os_str().as_bytes().ends_with(b".lock") || path.ends_with("FETCH_HEAD"));
        }
        if **path == *PARTIAL_FILE {
            return Ok(true);
        }
        if self.tracked.contains(path) || path.as_os_str() == ".git" {
            return Ok(false);
        }
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for folder in parents.into_iter().rev() {
            if !self.inspected.contains(folder) {
                // The matcher would follow the symlink, and read ignore files outside the workspace.
                if self.root.join(folder).is_symlink() {
                    return Ok(false);
                }
                self.inspect(folder)?;
            }
        }
        Ok(self.matcher.matched(&**path, is_folder).is_ignore())
    }

    /// Checks that the ignore files in `folder` are safe to read. A VM could have left a FIFO there, or a link to a
    /// device.
    fn inspect(&mut self, folder: &Path) -> io::Result<()> {
        for file in IGNORE_FILES.map(|name| self.root.join(folder).join(name)) {
            if file.metadata().is_ok_and(|stat| !stat.is_dir() && (!stat.is_file() || stat.len() > MAX_IGNORE_FILE)) {
                let file = text::one_line(&file.to_string_lossy());
                return Err(io::Error::other(format!(
                    "{file} is not a regular file, or is too large for an ignore file; remove it"
                )));
            }
        }
        if self.root.join(folder).exists() {
            self.inspected.insert(folder.to_owned());
        }
        Ok(())
    }
}
