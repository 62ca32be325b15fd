//! Asks the host's git what an object store contains.
//!
//! Git is shown a temporary repository of links to the object files.
//! So it reads no config and runs no hook that the guest
//! could have written, and it sees the store as the undo will leave it.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;

use crate::git_refs::is_object_id;
use crate::git_scratch::{RepositoryFormat, ScratchRepository};

/// What to do with git's standard output.
#[derive(Clone, Copy)]
enum Stdout {
    Capture,
    Discard,
}

/// A temporary repository in which git can be run.
///
/// If the host has no git, every check passes. Nobody there can then have pruned anything.
pub struct GitProbe {
    repository: Option<ScratchRepository>,
    /// Whether the repository is a partial clone, in which any tree or blob may be missing by design.
    pub is_partial_clone: bool,
}

impl GitProbe {
    /// Returns a probe that runs nothing and finds no fault.
    pub fn unavailable() -> Self {
        Self { repository: None, is_partial_clone: false }
    }

    /// Creates an empty repository for the program `git`.
    pub fn new(git: &Path, is_sha256: bool) -> io::Result<Self> {
        let format = RepositoryFormat { is_sha256, ..RepositoryFormat::default() };
        let repository = ScratchRepository::new(git, &std::env::temp_dir(), format)?;
        Ok(Self { repository: Some(repository), is_partial_clone: false })
    }

    /// Adds `name` to the repository as a symlink to `target`.
    pub fn link(&self, name: &Path, target: &Path) -> io::Result<()> {
        self.repository.as_ref().map_or(Ok(()), |repository| repository.link(name, target))
    }

    /// Adds `name` to the repository as a file with `content`.
    pub fn write(&self, name: &Path, content: &mut impl Read) -> io::Result<()> {
        self.repository.as_ref().map_or(Ok(()), |repository| repository.write(name, content))
    }

    /// Runs git with `input` on its standard input. Returns whether it succeeded, and its output if that is captured.
    fn run(&self, arguments: &[&str], input: &str, stdout: Stdout) -> io::Result<(bool, String)> {
        let Some(repository) = &self.repository else { return Ok((true, String::new())) };
        let stdout = match stdout {
            Stdout::Capture => Stdio::piped(),
            Stdout::Discard => Stdio::null(),
        };
        let output = repository.command(arguments, input)?.stdout(stdout).output()?;
        tracing::debug!("git {} in the undo's probe: {}", arguments.first().unwrap_or(&""), output.status);
        Ok((output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    /// Returns whether git accepts a pack, after hashing each object in it.
    /// `pack` is the path of its files without their extensions.
    pub fn is_valid_pack(&self, pack: &Path) -> io::Result<bool> {
        let (is_valid, _) =
            self.run(&["index-pack", "--verify", &format!("{}.pack", pack.display())], "", Stdout::Discard)?;
        Ok(is_valid)
    }

    /// Returns whether the store has every object that the probe's `index` refers to.
    pub fn has_indexed_objects(&self) -> io::Result<bool> {
        if self.is_partial_clone {
            return Ok(true);
        }
        let (has_all, _) = self.run(&["rev-list", "--quiet", "--objects", "--indexed-objects"], "", Stdout::Discard)?;
        Ok(has_all)
    }

    /// Returns the objects among `ids` that are missing, or that lead to one that is.
    /// The `trusted` ones are not followed.
    pub fn incomplete(&self, mut ids: BTreeSet<String>, trusted: &BTreeSet<String>) -> io::Result<BTreeSet<String>> {
        ids.retain(|id| is_object_id(id));
        if ids.is_empty() {
            return Ok(ids);
        }
        let all: String = ids.union(trusted).filter(|id| is_object_id(id)).map(|id| format!("{id}\n")).collect();
        let (_, answers) = self.run(&["cat-file", "--batch-check=%(objectname)"], &all, Stdout::Capture)?;
        let missing: BTreeSet<_> = answers.lines().filter_map(|line| line.strip_suffix(" missing")).collect();
        let is_there = |id: &&String| is_object_id(id) && !missing.contains(id.as_str());
        let limits: String = trusted.iter().filter(is_there).map(|id| format!("^{id}\n")).collect();
        let (present, absent): (Vec<_>, Vec<_>) = ids.iter().partition(is_there);
        let mut incomplete = absent;
        let mut groups = vec![&present[..]];
        let mut walk = vec!["rev-list", "--quiet", "--stdin"];
        if !self.is_partial_clone {
            walk.push("--objects");
        }
        // A group whose walk fails is bisected. Nearly always, the first walk finds that all are complete.
        while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
            let tips: String = group.iter().map(|id| format!("{id}\n")).collect();
            let (is_complete, _) = self.run(&walk, &(tips + &limits), Stdout::Discard)?;
            match (is_complete, group) {
                (true, _) => {}
                (false, [id]) => incomplete.push(id),
                (false, _) => groups.extend(<[_; 2]>::from(group.split_at(group.len() / 2))),
            }
        }
        Ok(incomplete.into_iter().cloned().collect())
    }
}
