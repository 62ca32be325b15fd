//! Asks the host's git what an object store holds.
//!
//! Git is shown a temporary repository of links to the object files. So it reads no config and runs no hook that the guest
//! could have written, and it sees the store as the undo will leave it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::git_refs::is_object_id;

/// Without a git, it finds no fault. Nobody on the host can then have pruned anything.
pub struct Probe {
    git_and_folder: Option<(PathBuf, TempDir)>,
    /// If so, any tree or blob may be missing by design.
    pub is_partial_clone: bool,
}

impl Probe {
    pub fn unavailable() -> Self {
        Self { git_and_folder: None, is_partial_clone: false }
    }

    pub fn new(git: &Path, is_sha256: bool) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("vmtool-undo-").tempdir()?;
        ["refs", "objects"].into_iter().try_for_each(|name| fs::create_dir(folder.path().join(name)))?;
        fs::write(folder.path().join("HEAD"), "ref: refs/heads/main\n")?;
        if is_sha256 {
            fs::write(
                folder.path().join("config"),
                "[core]\nrepositoryformatversion=1\n[extensions]\nobjectformat=sha256\n",
            )?;
        }
        Ok(Self { git_and_folder: Some((git.to_owned(), folder)), is_partial_clone: false })
    }

    /// Frees a name for `make`, so that nothing is written through an earlier link.
    fn create(&self, name: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let Some((_, folder)) = &self.git_and_folder else { return Ok(()) };
        let path = folder.path().join(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::remove_file(&path).ok();
        make(&path)
    }

    pub fn link(&self, name: &Path, target: &Path) -> io::Result<()> {
        self.create(name, |path| std::os::unix::fs::symlink(target, path))
    }

    pub fn write(&self, name: &Path, content: &mut impl Read) -> io::Result<()> {
        self.create(name, |path| io::copy(content, &mut File::create_new(path)?).map(drop))
    }

    /// Whether git succeeded, and what it printed if that `is_wanted`.
    fn run(&self, arguments: &[&str], input: &str, is_wanted: bool) -> io::Result<(bool, String)> {
        let Some((git, folder)) = &self.git_and_folder else { return Ok((true, String::new())) };
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
        let mut command = Command::new(git);
        command.env_clear().env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_DIR", ".").current_dir(folder).args(arguments);
        command.stdin(stdin).stdout(if is_wanted { Stdio::piped() } else { Stdio::null() }).stderr(Stdio::null());
        let output = command.output()?;
        Ok((output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    /// `pack` is the path of its files without their extensions. Each object in it is hashed.
    pub fn is_valid_pack(&self, pack: &Path) -> io::Result<bool> {
        Ok(self.run(&["index-pack", "--verify", &format!("{}.pack", pack.display())], "", false)?.0)
    }

    /// Whether the store has all that the file `index` refers to.
    pub fn has_indexed_objects(&self) -> io::Result<bool> {
        Ok(self.is_partial_clone || self.run(&["rev-list", "--quiet", "--objects", "--indexed-objects"], "", false)?.0)
    }

    /// The objects among `ids` that are missing, or that lead to one that is. Those that are `trusted` are not followed.
    pub fn incomplete(&self, mut ids: BTreeSet<String>, trusted: &BTreeSet<String>) -> io::Result<BTreeSet<String>> {
        ids.retain(|id| is_object_id(id));
        if ids.is_empty() {
            return Ok(ids);
        }
        let all: String = ids.union(trusted).filter(|id| is_object_id(id)).map(|id| format!("{id}\n")).collect();
        let (_, answers) = self.run(&["cat-file", "--batch-check=%(objectname)"], &all, true)?;
        let missing: BTreeSet<_> = answers.lines().filter_map(|line| line.strip_suffix(" missing")).collect();
        let is_there = |id: &&String| is_object_id(id) && !missing.contains(id.as_str());
        let limits: String = trusted.iter().filter(is_there).map(|id| format!("^{id}\n")).collect();
        let (present, absent): (Vec<_>, Vec<_>) = ids.iter().partition(is_there);
        let (mut incomplete, mut groups) = (absent, vec![&present[..]]);
        let mut walk = vec!["rev-list", "--quiet", "--stdin"];
        walk.extend((!self.is_partial_clone).then_some("--objects"));
        // Nearly always, the first walk finds them all complete.
        while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
            let tips: String = group.iter().map(|id| format!("{id}\n")).collect();
            match (self.run(&walk, &(tips + &limits), false)?.0, group) {
                (true, _) => {}
                (false, [id]) => incomplete.push(id),
                (false, _) => groups.extend(<[_; 2]>::from(group.split_at(group.len() / 2))),
            }
        }
        Ok(incomplete.into_iter().cloned().collect())
    }
}
