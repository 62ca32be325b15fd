//! Which paths a transfer leaves out by the ignore files. As for git, a tracked file is never one.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::{IncrementalIgnore, WalkBuilder};
use vmtool_base::text;

use super::entry::Place;

/// What a file is called at the top of the workspace until it has arrived whole.
pub const PARTIAL: &str = ".vmtool-partial";
const IGNORE_FILES: [&str; 3] = [".gitignore", ".ignore", ".git/info/exclude"];
const MAX_IGNORE_FILE: u64 = 4 << 20;

pub struct Ignored {
    root: PathBuf,
    matcher: IncrementalIgnore,
    pub tracked: BTreeSet<Place>,
    /// The folders whose ignore files are safe to read.
    inspected: HashSet<PathBuf>,
}

impl Ignored {
    pub fn new(root: &Path, tracked: BTreeSet<Place>) -> io::Result<Self> {
        // A project of its own must not fall under the `*` of a repository of dotfiles above it.
        let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
        let mut builder = WalkBuilder::new(root);
        builder.hidden(false).require_git(is_in_repository).parents(is_in_repository).current_dir(root);
        let matcher = builder.build_matchers().pop().ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { root: root.to_owned(), matcher, tracked, inspected: HashSet::new() })
    }

    pub fn covers(&mut self, place: &Place, is_folder: bool) -> io::Result<bool> {
        if place.git_folder().is_some() {
            // These belong to one machine's running git, or to its last fetch.
            return Ok(place.as_os_str().as_bytes().ends_with(b".lock") || place.ends_with("FETCH_HEAD"));
        }
        if **place == *PARTIAL || self.tracked.contains(place) || place.as_os_str() == ".git" {
            return Ok(**place == *PARTIAL);
        }
        for folder in place.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            if !self.inspected.contains(folder) {
                if self.root.join(folder).is_symlink() {
                    return Ok(false);
                }
                self.inspect(folder)?;
            }
        }
        Ok(self.matcher.matched(&**place, is_folder).is_ignore())
    }

    /// A VM could have left a FIFO there, or a link to a device.
    fn inspect(&mut self, folder: &Path) -> io::Result<()> {
        for file in IGNORE_FILES.map(|name| self.root.join(folder).join(name)) {
            if file.metadata().is_ok_and(|stat| !stat.is_dir() && (!stat.is_file() || stat.len() > MAX_IGNORE_FILE)) {
                let file = text::one_line(&file.to_string_lossy());
                return Err(io::Error::other(format!("{file} is no plain file of modest size; remove it")));
            }
        }
        self.inspected.extend(self.root.join(folder).exists().then(|| folder.to_owned()));
        Ok(())
    }
}
