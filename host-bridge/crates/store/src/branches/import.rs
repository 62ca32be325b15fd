//! Turns a fork's new commits into a verified pack.
//!
//! Two scratch repositories are involved. `source` has the fork's object files, and nothing that git says there is
//! trusted. `verified` has only the host's objects and the packs that git has hashed and checked.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use vmtool_base::text;
use vmtool_share_fs::git_scratch::RepositoryFormat;

use super::folder::Folder;
use super::git::{self, Git, Scratch};
use super::lfs;
use super::repositories::ForkedRepository;

/// What has been imported for one branch.
pub struct Imported {
    /// The files to add to the host's git folder, in the order in which they must appear.
    pub files: Vec<PathBuf>,
    /// The first line of the last commit's message, safe to print.
    pub subject: String,
}

/// Imports commits from one of a fork's repositories.
pub struct Importer<'r> {
    repository: &'r ForkedRepository<'r>,
    pub source: Scratch,
    pub verified: Scratch,
    /// Commits and other objects whose whole history is in `verified`.
    complete: BTreeSet<String>,
}

impl<'r> Importer<'r> {
    /// `host_tips` are the objects that the host's refs point to now.
    pub fn new(git: &Git, repository: &'r ForkedRepository<'r>, host_tips: &BTreeSet<String>) -> io::Result<Self> {
        let ForkedRepository { fork, host, host_path, .. } = repository;
        let format = git::object_format(&git.config_of(host.as_ref().unwrap_or(fork))?);
        let source = git.scratch(RepositoryFormat { is_partial_clone: false, ..format })?;
        let verified = git.scratch(format)?;
        if host.is_some() {
            source.borrow_objects(host_path)?;
            verified.borrow_objects(host_path)?;
        }
        source.add_objects(fork, host.as_ref())?;
        source.copy_shallow_commits(host.iter().chain([fork]))?;
        verified.copy_shallow_commits(host)?;
        Ok(Self { repository, complete: verified.present(host_tips)?, source, verified })
    }

    /// Counts the commits that `tip` contains and that none of the `known` objects does.
    pub fn count_new<'k>(&self, tip: &str, known: impl IntoIterator<Item = &'k String>) -> io::Result<usize> {
        if !self.source.is_id(tip) {
            return Err(io::Error::other("the fork's repository uses another hash function than yours"));
        }
        let count = self.source.run(&["rev-list", "--count", "--stdin"], &git::range(tip, known))?;
        count.trim().parse().map_err(io::Error::other)
    }

    /// Imports all that the host needs to have the commit `tip`. That includes any of its history that the host has
    /// dropped since the fork was made.
    pub fn import(&mut self, tip: &str, host: &Folder<'_>) -> io::Result<Imported> {
        let range = git::range(tip, &self.complete);
        let pack = self.import_pack(tip, &range).map_err(|error| self.with_advice(error))?;
        let mut files = lfs::copy_objects(&self.verified, &range, &self.repository.fork, host)?;
        files.extend(pack);
        let described = self.verified.run(&["rev-list", "--max-count=1", "--format=%s", tip], "")?;
        Ok(Imported { files, subject: text::excerpt(described.lines().nth(1).unwrap_or_default()) })
    }

    fn import_pack(&self, tip: &str, range: &str) -> io::Result<Vec<PathBuf>> {
        // In a partial clone, objects are missing by design. The last check allows only those that the remote promises.
        let [when_packing, check, when_walking] = if self.verified.format.is_partial_clone {
            ["--missing=allow-any", "--fsck-objects", "--missing=allow-promisor"]
        } else {
            ["--missing=error", "--strict", "--missing=error"]
        };
        let packing = ["pack-objects", "--revs", "--stdout", "--quiet", "--delta-base-offset", when_packing];
        let pack = self.source.run_to_file(self.source.files.command(&packing, range)?)?;
        let mut indexing = self.verified.files.command(&["index-pack", "--stdin", check], "")?;
        indexing.stdin(pack);
        let answer = io::read_to_string(self.verified.run_to_file(indexing)?)?;
        let hash = answer.split_whitespace().nth(1).filter(|hash| self.verified.is_id(hash));
        let hash = hash.ok_or_else(|| io::Error::other("git index-pack did not name the pack"))?;

        if self.verified.run(&["cat-file", "-t", tip], "")?.trim() != "commit" {
            return Err(io::Error::other(format!("{tip} is not a commit")));
        }
        self.verified.run(&["rev-list", "--objects", "--quiet", when_walking, "--stdin"], range)?;
        // Git starts to use a pack once its index is there.
        Ok(["pack", "idx"].map(|extension| format!("objects/pack/pack-{hash}.{extension}").into()).into())
    }

    /// Adds the likely cure, if the repository is one that lacks objects by design.
    fn with_advice(&self, error: io::Error) -> io::Error {
        if self.verified.format.is_partial_clone || self.source.files.path().join("shallow").exists() {
            io::Error::other(format!(
                "{error}; the repository is a shallow or partial clone, so fetch what the fork has fetched, and merge again"
            ))
        } else {
            error
        }
    }
}
