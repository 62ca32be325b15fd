//! Reads and changes refs in git's reftable format, by letting git work on a copy of the tables.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use vmtool_share_fs::git_refs::{self, Refs};
use vmtool_share_fs::git_scratch::RepositoryFormat;

use super::folder::{Folder, MAX_LIST_SIZE};
use super::git::{Git, Scratch};

/// The file that names the tables, oldest first.
pub const LIST: &str = "reftable/tables.list";
const MAX_TABLES: usize = 1000;
/// The size of a table's header in version 2, which ends with the name of the hash function.
const HEADER_SIZE: u64 = 28;

/// Whether the git folder `folder` keeps its refs in reftables.
pub fn is_used_in(folder: &Folder<'_>) -> io::Result<bool> {
    Ok(folder.kind(LIST)?.is_some())
}

/// Returns the paths of the tables in the git folder `folder`.
pub fn listed_in(folder: &Folder<'_>) -> io::Result<Vec<PathBuf>> {
    let names = folder.lines(LIST)?;
    let is_plain = |name: &String| name.ends_with(".ref") && !name.contains(['/', '\0']);
    if names.len() > MAX_TABLES || !names.iter().all(is_plain) {
        return Err(io::Error::other(format!("{LIST} is damaged")));
    }
    Ok(names.into_iter().map(|name| Path::new("reftable").join(name)).collect())
}

/// A private copy of a git folder's tables.
pub struct Tables {
    pub scratch: Scratch,
    /// The tables that were copied.
    pub original: Vec<PathBuf>,
}

impl Tables {
    /// Copies the tables of `folder`, if it has any.
    pub fn copy(git: &Git, folder: &Folder<'_>) -> io::Result<Option<Self>> {
        let original = listed_in(folder)?;
        let open = |name: &PathBuf| {
            folder.open(name)?.ok_or_else(|| io::Error::other(format!("{} is missing", name.display())))
        };
        let Some(first) = original.first() else { return Ok(None) };
        let mut header = Vec::new();
        open(first)?.take(HEADER_SIZE).read_to_end(&mut header)?;
        let is_sha256 = header.starts_with(b"REFT\x02") && header.ends_with(b"s256");
        let scratch = git.scratch(RepositoryFormat { is_sha256, is_reftable: true, is_partial_clone: false })?;
        let mut list = String::new();
        for name in &original {
            scratch.files.write(name, open(name)?.take(16 * MAX_LIST_SIZE))?;
            list += &format!("{}\n", name.file_name().unwrap_or_default().display());
        }
        scratch.files.write(LIST.as_ref(), list.as_bytes())?;
        Ok(Some(Self { scratch, original }))
    }

    pub fn refs(&self) -> io::Result<Refs> {
        let listed = self.scratch.run(&["for-each-ref", "--format=%(objectname) %(refname)"], "")?;
        Ok(git_refs::parse_packed(listed.as_bytes()))
    }

    /// Returns the value of `HEAD`, as its file would have it in the other format.
    pub fn head(&self) -> Option<String> {
        let branch = self.scratch.run(&["symbolic-ref", "--quiet", "HEAD"], "").map(|name| format!("ref: {name}"));
        let value = branch.or_else(|_| self.scratch.run(&["rev-parse", "--verify", "HEAD"], ""));
        git_refs::parse_loose(value.ok()?.as_bytes())
    }
}
