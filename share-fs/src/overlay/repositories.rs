//! Keeps a fork's git repositories whole while the user works in the originals.
//!
//! `HEAD`, the refs, the index and the objects must all come from the same side, or a commit on the host would look like
//! a staged reversal in the fork, and a `gc` could prune what the fork's commits need. So a fork follows the host's
//! repository until it first writes to it. It then takes a snapshot, which stands in for the lower git folder for good.
//!
//! Even `git status` rewrites the index. Such an index is kept only until the host's changes, and needs no snapshot.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags};
use rustix::time::{ClockId, clock_gettime};

use super::copy_up::split;
use super::record::Record;
use super::trees::{self, Action, Source};
use super::view::LowerFile;
use super::{Entry, FileInfo, Overlay, OverlayKind, open_subfolder};
use crate::git_index::{self, Index};
use crate::{Result, git_objects};

pub(super) const GIT: &str = ".git";
const INDEX: &str = "index";
const INDEX_LOCK: &str = "index.lock";

impl Overlay {
    /// Returns the path of the git folder that `path` lies in, going by names alone.
    pub(crate) fn git_folder_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        match self.0.spec.kind {
            OverlayKind::Fork => path.ancestors().skip(1).filter(|folder| folder.ends_with(GIT)).last(),
            OverlayKind::ForkOfGitFolder => Some(Path::new("")),
            OverlayKind::Held => None,
        }
    }

    /// Returns whether `path` is where a repository of a fork keeps an index.
    pub(crate) fn is_index(&self, path: &Path) -> bool {
        path.ends_with(INDEX) && self.git_folder_of(path).is_some()
    }

    /// Takes a snapshot of the git folder that `path` lies in, if the fork still follows the host's.
    /// Returns that folder's path if it did.
    ///
    /// Call it before any change of `path`. If the change renames a file to `path`, pass that as `replacement`.
    pub(crate) fn take_over_repository(&self, path: &Path, replacement: Option<&Path>) -> Result<Option<PathBuf>> {
        let Some(git_folder) = self.git_folder_of(path).filter(|_| !path.ends_with(INDEX_LOCK)) else {
            return Ok(None);
        };
        let _lock = self.lock_for_change()?;
        let lower = self.find_optional(git_folder)?.and_then(|entry| entry.lower);
        let Some(lower) = lower.filter(|lower| lower.stat.identity.is_folder() && !lower.is_snapshot) else {
            return Ok(None);
        };
        if let Some(replacement) = replacement.filter(|_| self.is_index(path))
            && let Some(original) = self.lower_index(path)?
            && self
                .staged_digest(&original)
                .is_some_and(|digest| self.find(replacement).is_ok_and(|new| self.staged_digest(&new) == Some(digest)))
        {
            self.append(Record::Refreshed { path: path.into(), lower: Some((&original.stat).into()) })?;
            return Ok(None);
        }
        self.drop_outdated_indexes()?;
        let taken = self.take_snapshot(&lower);
        if taken.is_err() {
            self.clear_folder(self.0.temporary.as_fd())?;
        }
        taken?;
        let refreshed: Vec<_> = self.memory().state.refreshed_indexes.keys().cloned().collect();
        for index in refreshed.iter().filter(|index| index.starts_with(git_folder)) {
            self.append(Record::Refreshed { path: (&**index).into(), lower: None })?;
        }
        Ok(Some(git_folder.to_owned()))
    }

    /// Returns the lower file that belongs at `path`, whether or not an upper one covers it.
    fn lower_index(&self, path: &Path) -> Result<Option<Entry>> {
        let Some(origin) = self.memory().state.natural_origin(path) else { return Ok(None) };
        Ok(self.find_lower(&origin)?.map(|lower| Entry { upper: None, stat: lower.stat, lower: Some(lower) }))
    }

    fn staged_digest(&self, index: &Entry) -> Option<String> {
        let bytes = git_index::read_bytes(&self.open_entry(index).ok()?).ok()?;
        Some(Index::parse(&bytes, |_| None)?.digest())
    }

    fn take_snapshot(&self, git_folder: &LowerFile) -> Result<()> {
        const NAME: &str = "snapshot";
        tracing::debug!("taking a snapshot of the git folder {:?}", git_folder.path);
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let copy = open_subfolder(&self.0.temporary, NAME)?;
        self.copy_git_folder(git_folder.file.as_fd(), copy.as_fd())?;
        trees::set_times(copy.as_fd(), &git_folder.stat)?;
        self.0.proc_fds.chmod(&copy, git_folder.stat.mode | libc::S_IRWXU)?;
        // A killed process may have left a snapshot without a record, so the number must be free on the disk too.
        let names = trees::names(&self.0.proc_fds, self.0.snapshots.as_fd())?;
        let last = names.iter().filter_map(|name| name.to_str()?.parse::<u64>().ok()).max();
        let number = last.map_or(1, |last| last.saturating_add(1));
        fs::renameat(&self.0.temporary, NAME, &self.0.snapshots, number.to_string())?;
        let time = (now.tv_sec, now.tv_nsec.try_into().unwrap_or(0));
        self.append(Record::Snapshot { origin: (&*git_folder.origin).into(), number, time })
    }

    /// Copies a git folder in which git may be at work. Objects never change, so they are linked.
    fn copy_git_folder(&self, from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<()> {
        let is_object = |path: &Path| git_objects::split(path).is_some();
        let is_transient = |path: &Path| {
            let name = path.file_name().map(|name| name.to_string_lossy()).unwrap_or_default();
            let is_in_store = path.iter().any(|part| part == "objects");
            name.ends_with(".lock")
                || name == "gc.pid"
                || (is_in_store && name.trim_start_matches('.').starts_with("tmp"))
        };
        // Git writes an object before anything names it, and a new pack before it deletes what that replaces. So the
        // objects come after the refs, and the second pass over them finds each that was repacked during the first.
        for objects in [Action::Skip, Action::Link, Action::Link] {
            trees::copy(&self.0.proc_fds, from, to, Source::Host, |path| match objects {
                _ if is_transient(path) => Action::Skip,
                _ if is_object(path) => objects,
                Action::Skip => Action::Copy,
                _ => Action::OnlyFolder,
            })?;
        }
        Ok(())
    }

    /// Drops each refreshed index whose lower original has changed. Returns their paths.
    pub(crate) fn drop_outdated_indexes(&self) -> Result<Vec<PathBuf>> {
        let refreshed: Vec<_> = self.memory().state.refreshed_indexes.clone().into_iter().collect();
        let mut dropped = Vec::new();
        for (path, then) in refreshed {
            let now = self.lower_index(&path)?.and_then(|index| index.lower);
            if now.is_some_and(|now| now.is_snapshot || FileInfo::from(&now.stat) == then) {
                continue;
            }
            let _lock = self.lock_for_change()?;
            // Another process may have replaced it before we had the lock.
            if self.memory().state.refreshed_indexes.get(&path) != Some(&then) {
                continue;
            }
            if let Ok(Some(_)) = self.find_upper(&path) {
                let (parent, name) = split(&path)?;
                fs::unlinkat(self.upper_folder(parent)?, name, AtFlags::empty())?;
            }
            self.append(Record::Refreshed { path: (&*path).into(), lower: None })?;
            dropped.push(path);
        }
        Ok(dropped)
    }
}
