//! A temporary repository in which the host's git can look at files that a guest could have written.
//!
//! Git sees only what the caller puts there. It reads none of the user's, the system's or the project's config, so it
//! runs no hook or filter, and it uses no network.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

/// How the name of each repository's folder starts.
const PREFIX: &str = "vmtool-git-";

/// The properties of a repository that git must be told about.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RepositoryFormat {
    /// Whether objects are named by SHA-256 instead of SHA-1.
    pub is_sha256: bool,
    /// Whether refs are stored in reftables instead of files.
    pub is_reftable: bool,
    /// Whether git may expect a remote to have the objects that a promisor pack refers to.
    pub is_partial_clone: bool,
}

impl RepositoryFormat {
    fn config(self) -> String {
        let extensions = [
            (self.is_sha256, "objectformat=sha256\n"),
            (self.is_reftable, "refstorage=reftable\n"),
            (self.is_partial_clone, "partialclone=origin\n"),
        ];
        let used: String = extensions.into_iter().filter(|(is_used, _)| *is_used).map(|(_, line)| line).collect();
        format!("[core]\nrepositoryformatversion=1\n[extensions]\n{used}[protocol]\nallow=never\n")
    }
}

/// A temporary repository, which is removed when this is dropped.
pub struct ScratchRepository {
    git: PathBuf,
    folder: TempDir,
}

impl ScratchRepository {
    /// Creates an empty repository in `parent`, for the program `git`.
    pub fn new(git: &Path, parent: &Path, format: RepositoryFormat) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
        for name in ["refs", "objects"] {
            fs::create_dir(folder.path().join(name))?;
        }
        fs::write(folder.path().join("HEAD"), "ref: refs/heads/main\n")?;
        fs::write(folder.path().join("config"), format.config())?;
        Ok(Self { git: git.to_owned(), folder })
    }

    /// Removes the repositories in `parent` that have not changed for `age`, which killed processes have left.
    pub fn remove_abandoned(parent: &Path, age: Duration) -> io::Result<()> {
        for entry in fs::read_dir(parent)? {
            let entry = entry?;
            let is_ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
            if is_ours && entry.metadata()?.modified()?.elapsed().is_ok_and(|elapsed| elapsed > age) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    /// Returns the path of the git folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Calls `make` to create the file `name`.
    /// Any earlier file is removed first, so that nothing is written through a symlink.
    pub fn create(&self, name: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let path = self.path().join(name);
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        // Usually there is no earlier file.
        fs::remove_file(&path).ok();
        make(&path)
    }

    /// Adds `name` to the repository as a symlink to `target`.
    pub fn link(&self, name: &Path, target: &Path) -> io::Result<()> {
        self.create(name, |path| std::os::unix::fs::symlink(target, path))
    }

    /// Adds `name` to the repository as a file with `content`.
    pub fn write(&self, name: &Path, mut content: impl Read) -> io::Result<()> {
        self.create(name, |path| io::copy(&mut content, &mut File::create_new(path)?).map(drop))
    }

    /// Prepares to run git in the repository, with `input` on its standard input. Its output is discarded by default.
    pub fn command(&self, arguments: &[&str], input: &str) -> io::Result<Command> {
        let mut stdin = tempfile::tempfile_in(self.path())?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut command = Command::new(&self.git);
        command.env_clear().env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_NO_LAZY_FETCH", "1").env("GIT_DIR", self.path());
        command.current_dir(self.path()).args(arguments).stdin(stdin).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(command)
    }
}
