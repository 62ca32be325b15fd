//! Decides which paths a workspace's ignore files cover. As in git, a tracked file is never ignored.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use ignore::{IncrementalIgnore, WalkBuilder};
use vmtool_base::text;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::git_index::{self, Index};

const IGNORE_FILES: [&str; 3] = [".gitignore", ".ignore", ".git/info/exclude"];
const MAX_IGNORE_FILE: u64 = 4 << 20;

/// One workspace's ignore rules.
pub struct IgnoreRules {
    root: PathBuf,
    matcher: IncrementalIgnore,
    /// The paths in git's index.
    pub tracked: BTreeSet<PathBuf>,
    /// The folders whose ignore files have been found safe to read.
    inspected: HashSet<PathBuf>,
}

impl IgnoreRules {
    /// Returns git's rules for the workspace at `root`, which `share` is open on.
    pub fn of_git(root: &Path, share: &mut LocalShare) -> io::Result<Self> {
        Self::new(root, share, WalkBuilder::new(root).ignore(false))
    }

    /// Like [`Self::of_git`], with the rules of `.ignore` files too.
    pub fn of_all_files(root: &Path, share: &mut LocalShare) -> io::Result<Self> {
        Self::new(root, share, &mut WalkBuilder::new(root))
    }

    fn new(root: &Path, share: &mut LocalShare, builder: &mut WalkBuilder) -> io::Result<Self> {
        let path = Path::new(".git/index");
        let index = share.open_file(path).and_then(|file| read_index(share, &file, path));
        let tracked = index.ok().flatten().unwrap_or_default().paths().map(Path::to_owned).collect();
        // Outside a repository, the ignore files of the folders above do not count. A project must not fall under the
        // `*` with which a repository of dotfiles ignores everything.
        let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
        builder.hidden(false).require_git(is_in_repository).parents(is_in_repository).current_dir(root);
        let matcher = builder.build_matchers().pop().ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { root: root.to_owned(), matcher, tracked, inspected: HashSet::new() })
    }

    pub fn is_tracked(&self, path: &Path) -> bool {
        self.tracked.contains(path)
    }

    /// Whether the rules cover `path`, which must consist of plain names.
    pub fn covers(&mut self, path: &Path, is_folder: bool) -> io::Result<bool> {
        if self.is_tracked(path) || path.as_os_str() == ".git" {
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
        Ok(self.matcher.matched(path, is_folder).is_ignore())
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

/// Parses `file` as the git index that belongs at `path`. Returns `None` if it is not one.
pub fn read_index(share: &mut LocalShare, file: &File, path: &Path) -> io::Result<Option<Index>> {
    let read_shared = |name: &str| git_index::read_bytes(&share.open_file(&path.with_file_name(name)).ok()?).ok();
    Ok(Index::parse(&git_index::read_bytes(file)?, read_shared))
}
