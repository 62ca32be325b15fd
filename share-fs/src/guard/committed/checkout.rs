//! Finds the git checkout that a file lies in, and the parts of its repository. Only files in the shares are read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::GitignoreBuilder;

use crate::git_index::{self, Index};
use crate::guard::disk::GuardDisk;
use crate::guard::preview::Preview;

/// The most other object folders that a repository may borrow from.
const MAX_ALTERNATES: usize = 8;

/// A working tree and its git folder.
pub(super) struct Checkout {
    pub top: PathBuf,
    git_folder: PathBuf,
}

/// Returns where the text of a pointer file leads from `folder`.
fn follow(disk: &GuardDisk, folder: &Path, pointer: &[u8]) -> PathBuf {
    Preview::current(disk).resolve(folder, OsStr::from_bytes(pointer.trim_ascii_end()).as_ref()).end
}

impl Checkout {
    /// Returns the innermost checkout that contains `path`.
    pub fn containing(disk: &GuardDisk, path: &Path) -> Option<Self> {
        let mut folders = path.ancestors().skip(1).take_while(|folder| disk.is_shared(folder));
        let top = folders.find(|folder| disk.stat(&folder.join(".git")).is_ok_and(|stat| stat.is_some()))?;
        let dot_git = follow(disk, top, b".git");
        let git_folder = match disk.read(&dot_git) {
            Ok(pointer) => follow(disk, top, pointer.strip_prefix(b"gitdir: ")?),
            Err(_) => dot_git,
        };
        disk.is_shared(&git_folder).then(|| Self { top: top.to_owned(), git_folder })
    }

    pub fn index_path(&self) -> PathBuf {
        self.git_folder.join("index")
    }

    pub fn read_index(&self, disk: &GuardDisk) -> Option<Index> {
        let read = |name: &str| git_index::read_bytes(&disk.open_file(&self.git_folder.join(name)).ok()?).ok();
        Index::parse(&read("index")?, read)
    }

    /// Returns the git folder that all worktrees of the repository share.
    fn common_folder(&self, disk: &GuardDisk) -> PathBuf {
        follow(disk, &self.git_folder, &disk.read(&self.git_folder.join("commondir")).unwrap_or_default())
    }

    /// Returns the repository's object folder, and those that it borrows from.
    pub fn object_stores(&self, disk: &GuardDisk) -> Vec<PathBuf> {
        let own = follow(disk, &self.common_folder(disk), b"objects");
        let alternates = disk.read(&own.join("info/alternates")).unwrap_or_default();
        let lines = alternates.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).take(MAX_ALTERNATES);
        [own.clone()].into_iter().chain(lines.map(|line| follow(disk, &own, line))).collect()
    }

    /// Returns whether the repository's attributes may give the file at `path` a filter or another encoding.
    pub fn may_convert(&self, disk: &GuardDisk, path: &Path) -> bool {
        let folders = path.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.top));
        let in_tree = folders.map(|folder| (folder, folder.join(".gitattributes")));
        let mut files = in_tree.chain([(&*self.top, self.common_folder(disk).join("info/attributes"))]);
        files.any(|(folder, file)| {
            let text = disk.read(&file).unwrap_or_default();
            path.strip_prefix(folder).is_ok_and(|name| converts(&String::from_utf8_lossy(&text), name))
        })
    }
}

/// Returns whether any line of an attributes file gives `name` a filter or another encoding, directly or by a macro.
fn converts(attributes: &str, name: &Path) -> bool {
    let mut macros = Vec::new();
    let mut patterns = GitignoreBuilder::new("");
    for line in attributes.trim_start_matches('\u{feff}').lines().map(str::trim_start) {
        let split = match line.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"'),
            None => line.split_once([' ', '\t']),
        };
        let Some((pattern, rest)) = split else { continue };
        let is_conversion = |word: &str| {
            word.starts_with("filter=") || word.starts_with("working-tree-encoding=") || macros.contains(&word)
        };
        if !rest.split_whitespace().any(is_conversion) {
            continue;
        }
        match pattern.strip_prefix("[attr]") {
            Some(name) => macros.push(name),
            None if patterns.add_line(None, pattern).is_err() => return true,
            None => {}
        }
    }
    patterns.build().ok().is_none_or(|patterns| patterns.matched(name, false).is_ignore())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_files_that_have_a_filter() {
        let attributes = "\u{feff}*.env filter=crypt\r\n# *.pem filter=crypt\r\n[attr]sealed -diff filter=crypt\r\n\
                          keys/** sealed\r\n\"my file\" filter=x\r\n* text=auto";
        for (name, is_converted) in
            [("a/b.env", true), ("keys/a/b", true), ("my file", true), ("a.pem", false), (".env.test", false)]
        {
            assert_eq!(converts(attributes, name.as_ref()), is_converted, "{name}");
        }
    }
}
