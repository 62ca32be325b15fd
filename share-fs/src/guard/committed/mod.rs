//! Compares a secret file with the version of it that git's index names.
//!
//! The guest can read that version from git's objects anyway. So a file that equals it is no secret, and one that
//! differs can be shown as that version, which keeps git working in the guest.
//!
//! The guest can also write the index and the objects, and so offer a guess at a secret's content. Each version of a
//! file is therefore compared with only a few blobs.

mod checkout;
mod objects;

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;

use super::disk::GuardDisk;
use super::stand_in::{MAX_TOTAL_SIZE, StandIn, StandInKind};
use crate::git_index::{Index, IndexEntry};
use crate::git_objects::ObjectId;
use crate::host::{Identity, Stamp, Stat};
use checkout::Checkout;
use objects::MAX_BLOB_SIZE;

/// The most blobs that one version of a file is compared with. The guest cannot change a secret to get more.
const MAX_COMPARISONS: usize = 8;
/// The most files that are judged. None is forgotten to make room, since that would allow more comparisons.
const MAX_FILES: usize = 10_000;

/// How a file relates to git's index.
#[derive(Clone)]
pub(super) enum GitState {
    /// Git has no version of it that could be shown.
    Untracked,
    /// It has the content that the index names.
    Unchanged,
    /// It has other content. This stand-in has the index's.
    Changed(Arc<StandIn>),
}

/// Tells one version of a file from another.
type Version = (Identity, Stamp);

fn version_at(disk: &GuardDisk, path: &Path) -> Option<Version> {
    disk.stat(path).ok().flatten().map(|stat| (stat.identity, stat.stamp))
}

/// What is known about one version of a secret file.
struct Judgement {
    stamp: Stamp,
    /// The blobs that it is known to differ from.
    differs_from: Vec<ObjectId>,
    /// The file's path and the version of the index from which `state` follows.
    basis: (PathBuf, Version),
    state: GitState,
}

/// The secret files that have been compared with git's index.
#[derive(Default)]
pub(super) struct CommittedFiles {
    judgements: HashMap<Identity, Judgement>,
    /// Each index that has been consulted, as it was when [`Self::has_index_changed`] last looked.
    indexes: HashMap<PathBuf, Option<Version>>,
    /// A cache of the index that was read last.
    last_index: Option<(Version, Index)>,
}

impl CommittedFiles {
    /// Returns how the file or symlink at `path` relates to the index of its checkout.
    ///
    /// `is_withheld` tells the paths that the guest may not read, from which nothing is taken.
    pub fn state(
        &mut self,
        disk: &GuardDisk,
        path: &Path,
        stat: &Stat,
        is_withheld: impl Fn(&Path) -> bool,
    ) -> GitState {
        let known = self.judgements.get(&stat.identity).filter(|known| known.stamp == stat.stamp);
        // The guest may have read it by now, so a later change of the index makes no difference.
        if known.is_some_and(|known| matches!(known.state, GitState::Unchanged)) {
            return GitState::Unchanged;
        }
        let Some(checkout) = Checkout::containing(disk, path) else { return GitState::Untracked };
        let index_path = checkout.index_path();
        let index_version = version_at(disk, &index_path).filter(|_| !is_withheld(&index_path));
        if self.indexes.len() < MAX_FILES {
            self.indexes.entry(index_path).or_insert(index_version);
        }
        let Some(index_version) = index_version else { return GitState::Untracked };
        let basis = (path.to_owned(), index_version);
        let mut differs_from = match known {
            Some(known) if known.basis == basis => return known.state.clone(),
            Some(known) => known.differs_from.clone(),
            None if self.judgements.len() >= MAX_FILES => return GitState::Untracked,
            None => Vec::new(),
        };

        if self.last_index.as_ref().is_none_or(|(version, _)| *version != index_version) {
            self.last_index = Some((index_version, checkout.read_index(disk).unwrap_or_default()));
        }
        let name = path.strip_prefix(&checkout.top).unwrap_or(path);
        let entry = self.last_index.as_ref().and_then(|(_, index)| index.staged(name));
        let entry = entry.filter(|entry| entry.mode & libc::S_IFMT == stat.identity.kind);
        let state = entry.and_then(|entry| {
            let mut stores = checkout.object_stores(disk).into_iter().filter(|store| !is_withheld(store));
            let blob = stores.find_map(|store| objects::read_blob(disk, &store, entry.id))?;
            if differs_from.len() < MAX_COMPARISONS && !differs_from.contains(&entry.id) {
                if has_content(disk, path, stat, &blob) {
                    return Some(GitState::Unchanged);
                }
                differs_from.push(entry.id);
            }
            // A filter would run on the blob as if it were the file, and so encrypt it twice, for example.
            if stat.identity.kind() != FileType::RegularFile || checkout.may_convert(disk, path) {
                return None;
            }
            let content = as_checked_out(blob, entry).filter(|content| self.has_room(path, content.len()))?;
            let stand_in = StandIn::new(StandInKind::Committed, content, stat);
            Some(GitState::Changed(stand_in.with_times(entry.mtime, entry.ctime, stat).into()))
        });
        let state = state.unwrap_or(GitState::Untracked);
        if matches!(state, GitState::Changed(_)) {
            self.drop_stand_ins_at(path);
        }
        self.judgements
            .insert(stat.identity, Judgement { stamp: stat.stamp, differs_from, basis, state: state.clone() });
        state
    }

    /// Returns whether a stand-in of `size` bytes fits beside those of all other paths.
    fn has_room(&self, path: &Path, size: usize) -> bool {
        let sizes = self.judgements.values().filter_map(|judgement| match &judgement.state {
            GitState::Changed(stand_in) if judgement.basis.0 != path => Some(stand_in.content.len()),
            _ => None,
        });
        sizes.sum::<usize>() + size <= MAX_TOTAL_SIZE
    }

    /// Frees the stand-ins of the files that had this path before an editor replaced them.
    fn drop_stand_ins_at(&mut self, path: &Path) {
        for judgement in self.judgements.values_mut() {
            if matches!(judgement.state, GitState::Changed(_)) && judgement.basis.0 == path {
                judgement.state = GitState::Untracked;
                judgement.basis.0.clear();
            }
        }
    }

    /// Returns whether some version of this file has been found unchanged.
    pub fn was_unchanged(&self, file: Identity) -> bool {
        self.judgements.get(&file).is_some_and(|judgement| matches!(judgement.state, GitState::Unchanged))
    }

    /// Returns whether an index that has been consulted has changed since the last time.
    pub fn has_index_changed(&mut self, disk: &GuardDisk) -> bool {
        let mut has_changed = false;
        for (path, version) in &mut self.indexes {
            let now = version_at(disk, path);
            has_changed |= std::mem::replace(version, now) != now;
        }
        has_changed
    }
}

/// Returns whether the file or symlink at `path` has the content `blob`, apart from CRLF line ends.
fn has_content(disk: &GuardDisk, path: &Path, stat: &Stat, blob: &[u8]) -> bool {
    if stat.identity.kind() == FileType::Symlink {
        return disk.read_link(path).is_ok_and(|target| target.into_os_string().into_vec() == blob);
    }
    disk.read_version(path, stat, MAX_BLOB_SIZE).is_ok_and(|content| {
        let is_before_line_feed = |at: usize| content.get(at + 1) == Some(&b'\n');
        let normalised = content.iter().enumerate().filter(|(at, byte)| **byte != b'\r' || !is_before_line_feed(*at));
        *content == blob || normalised.map(|(_, byte)| byte).eq(blob)
    })
}

/// Returns `blob` with the line ends that its file had, going by the size in the index.
/// Returns `None` if the size shows some other conversion, such as a filter that the user's own attributes select.
fn as_checked_out(blob: Vec<u8>, entry: &IndexEntry) -> Option<Vec<u8>> {
    if [0, blob.len()].contains(&(entry.size as usize)) {
        return Some(blob);
    }
    let with_crlf = blob.split(|byte| *byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]);
    (with_crlf.len() == entry.size as usize).then_some(with_crlf)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::fixture::Fixture;

    const COMMIT: &str = "git init -q; echo A=1 > .env; git add .; git commit -qm first";

    /// Returns the name of the file's state, or the content of its stand-in.
    fn judge(files: &mut CommittedFiles, fixture: &Fixture, name: &str) -> String {
        match files.state(&fixture.disk, &fixture.path(name), &fixture.stat(name), |_| false) {
            GitState::Untracked => "untracked".to_owned(),
            GitState::Unchanged => "unchanged".to_owned(),
            GitState::Changed(stand_in) => String::from_utf8(stand_in.content.clone()).unwrap(),
        }
    }

    #[test]
    fn finds_the_committed_version_in_each_kind_of_checkout() {
        let crlf = "git config core.autocrlf true; rm .env; git checkout -q .env";
        for (script, name, committed) in [
            ("git gc -q; git update-index --split-index", ".env", "A=1\n"),
            ("git update-index --skip-worktree .env", ".env", "A=1\n"),
            ("git worktree add -q linked", "linked/.env", "A=1\n"),
            ("git clone -q --shared . borrower", "borrower/.env", "A=1\n"),
            ("git -c protocol.file.allow=always submodule -q add ./ module", "module/.env", "A=1\n"),
            (crlf, ".env", "A=1\r\n"),
        ] {
            let fixture = Fixture::new(&format!("{COMMIT}; {script}"));
            let files = &mut CommittedFiles::default();
            assert_eq!(judge(files, &fixture, name), "unchanged", "{script}");
            fixture.sh(&format!("echo B=2 >> {name}"));
            assert_eq!(judge(files, &fixture, name), committed, "{script}");
        }
    }

    #[test]
    fn a_file_without_a_usable_version_is_untracked() {
        for script in [
            "git rm -q --cached .env",
            "git rm -q --cached .env; git add -N .env",
            "rm -rf .git/objects/??",
            "echo '.env filter=crypt' > .gitattributes; echo B=2 >> .env",
            "echo '.env filter=crypt' > .git/info/attributes; echo B=2 >> .env",
            "echo '* filter=z' > .git/own; git config core.attributesFile .git/own; git config filter.z.clean gzip
             git add --renormalize .",
        ] {
            let fixture = Fixture::new(&format!("{COMMIT}; {script}"));
            assert_eq!(judge(&mut CommittedFiles::default(), &fixture, ".env"), "untracked", "{script}");
        }
    }

    #[test]
    fn nothing_is_taken_from_objects_that_the_guest_may_not_read() {
        let fixture = Fixture::new(COMMIT);
        let is_withheld = |path: &Path| path.ends_with("objects");
        let state =
            CommittedFiles::default().state(&fixture.disk, &fixture.path(".env"), &fixture.stat(".env"), is_withheld);
        assert!(matches!(state, GitState::Untracked));
    }

    #[test]
    fn only_the_first_few_guesses_are_answered() {
        for (pin, answer) in [(MAX_COMPARISONS, "unchanged".to_owned()), (20, "PIN=20\n".to_owned())] {
            let fixture = Fixture::new(&format!("git init -q; echo PIN={pin} > .env"));
            let files = &mut CommittedFiles::default();
            let answers = (1..=pin).map(|guess| {
                let blob = format!("$(echo PIN={guess} | git hash-object -w --stdin)");
                fixture.sh(&format!("git update-index --add --cacheinfo 100644,{blob},.env"));
                judge(files, &fixture, ".env")
            });
            assert_eq!(answers.collect::<Vec<_>>().pop(), Some(answer));
        }
    }
}
