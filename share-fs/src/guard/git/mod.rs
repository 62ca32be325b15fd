//! Keeps the guest from giving the host's git anything to run.
//!
//! One rule covers every route. The repositories that an edit affects are scanned as they are and as they would be
//! afterwards, and the edit must not add a hazard.

mod allowlist;
mod config;
mod scan;
mod worktrees;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::disk::GuardDisk;
use super::edit::{Edit, Modification, NewName};
use super::folded_path::FoldedPath;
use super::preview::Preview;
use super::rules::{Rule, Rules, Violation};
use crate::host::Identity;
use scan::{FileRole, HUSKY_STUBS, RepositoryScan, is_never_run, scan};

/// The names, in lower case, that can make their folder a checkout or a git folder.
const MARKERS: [&str; 5] = [".git", "head", "objects", "refs", "commondir"];
/// The subfolders of a git folder in which git would write through a symlink, as it would at the top.
const WRITTEN_BY_GIT: [&str; 9] =
    ["logs", "refs", "reftable", "objects", "info", "rebase-merge", "rebase-apply", "sequencer", "rr-cache"];
/// `git init` creates a symlink with this target to find out whether symlinks work.
const PROBE_TARGET: &str = "testing";
/// An edit that involves this many repositories is refused as uninspectable.
const MAX_REPOSITORIES: usize = 4096;
/// The most folders to remember as searched.
const MAX_SEARCHED: usize = 100_000;

/// The repositories that the guard has found, by the folder in which each begins.
#[derive(Default)]
pub(super) struct Repositories {
    known: BTreeMap<PathBuf, RepositoryScan>,
    /// The folders to scan, again or for the first time, before the next check.
    pending: BTreeSet<PathBuf>,
    /// The folders that are known, pending, or not a repository.
    searched: HashSet<PathBuf>,
}

/// Returns the folder that could be a repository because it contains `path`.
pub(super) fn repository_marked_by(path: &Path) -> Option<&Path> {
    path.parent().filter(|_| FoldedPath::is_named(path, &MARKERS))
}

impl Repositories {
    /// Queues the folder of `path` for a scan, if that name can make it a repository.
    pub fn note_name(&mut self, path: &Path) {
        if let Some(folder) = repository_marked_by(path) {
            self.pending.insert(folder.to_owned());
        }
    }

    /// Forgets the repositories that depend only on files in their own folder, since any path in one finds it again.
    pub fn invalidate_self_contained(&mut self) {
        self.searched.clear();
        self.known.retain(|_, scan| scan.depends_on_outside);
    }

    /// Does the same, and queues all other repositories for a new scan.
    pub fn invalidate_all(&mut self) {
        self.invalidate_self_contained();
        self.pending.extend(std::mem::take(&mut self.known).into_keys());
    }

    /// Scans the pending folders, and every repository that contains one of `paths` and is not yet known.
    fn discover<'a>(&mut self, disk: &GuardDisk, rules: &Rules, paths: impl IntoIterator<Item = &'a Path>) {
        if self.searched.len() > MAX_SEARCHED || self.known.len() > 2 * MAX_REPOSITORIES {
            self.invalidate_self_contained();
        }
        for path in paths {
            let new: Vec<_> = path.ancestors().skip(1).take_while(|folder| !self.searched.contains(*folder)).collect();
            self.pending.extend(new.iter().filter(|folder| disk.is_shared(folder)).map(PathBuf::from));
            self.searched.extend(new.into_iter().map(PathBuf::from));
        }
        for folder in std::mem::take(&mut self.pending) {
            match scan(Preview::current(disk), rules, &folder) {
                Some(scan) => self.known.insert(folder, scan),
                None => self.known.remove(&folder),
            };
        }
    }

    /// Returns what a file is to git. If repositories disagree, the strictest role counts.
    fn role_of(&self, file: Identity) -> Option<FileRole> {
        self.known.values().filter_map(|scan| scan.roles.get(&file).copied()).min_by_key(|role| *role as u8)
    }

    /// Returns whether the file is a config or a pointer, so that each write must be checked by its content.
    pub fn needs_content_check(&mut self, disk: &GuardDisk, rules: &Rules, path: &Path, file: Identity) -> bool {
        self.discover(disk, rules, [path]);
        self.role_of(file).is_some_and(|role| role != FileRole::Hook)
    }

    /// Returns whether the last edit affected a repository, which must therefore be scanned again.
    pub fn has_pending_scans(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns whether a file at `path` would be a hook, or what a symlink among the hooks leads to.
    fn is_hook(&self, path: &Path) -> bool {
        let folded = FoldedPath::new(path);
        let is_in = |folder: &FoldedPath| {
            folder.strip_from(&folded).is_some_and(|name| !name.as_os_str().is_empty() && !is_never_run(name))
        };
        self.known.values().any(|scan| {
            scan.hook_folders.iter().any(is_in) || scan.hook_targets.iter().any(|target| target.contains(&folded))
        })
    }

    /// Like [`Self::is_hook`], after looking for the repositories that contain `path`.
    ///
    /// Husky's missing folder of stubs counts too, since creating it turns the files beside it into hooks.
    pub fn is_hook_at(&mut self, disk: &GuardDisk, rules: &Rules, path: &Path) -> bool {
        self.discover(disk, rules, [path]);
        let is_hook_folder = || self.known.values().any(|scan| scan.hook_folders.contains(&FoldedPath::new(path)));
        self.is_hook(path) || (path.ends_with(HUSKY_STUBS) && is_hook_folder())
    }

    /// Returns whether `path` lies in a git folder, as opposed to a working tree.
    pub fn is_in_git_folder(&self, path: &Path) -> bool {
        let folded = FoldedPath::new(path);
        let mut git_folders = self.known.values().flat_map(|scan| scan.git_folders.values());
        git_folders.any(|folder| FoldedPath::new(folder).contains(&folded))
    }

    /// Returns the folders of the repositories whose scans depend on `path`.
    fn depending_on(&self, path: &Path) -> impl Iterator<Item = &PathBuf> {
        let folded = FoldedPath::new(path);
        self.known.iter().filter(move |(_, scan)| scan.dependencies.contains(&folded)).map(|(folder, _)| folder)
    }

    /// Returns the rules for git that `edit` would break, and queues the repositories that it affects for a new scan.
    pub fn violations(
        &mut self,
        disk: &GuardDisk,
        rules: &Rules,
        edit: Edit<'_>,
        new_names: &[NewName],
    ) -> Vec<Violation> {
        self.discover(disk, rules, edit.paths());
        let mut affected: BTreeSet<_> = edit.paths().flat_map(|path| self.depending_on(path)).cloned().collect();
        let mut violations = Vec::from_iter(worktrees::violation(disk, edit, new_names));
        // Removing something cannot give git anything new to run.
        if let Edit::Remove(_) = edit {
            self.pending.extend(affected);
            return violations;
        }
        violations.extend(edit.paths().filter(|path| self.is_hook(path)).map(|path| Rule::GitHook.at(path)));
        if let Edit::Modify { path, stat, how } = edit {
            if edit.made_unreadable().is_some() && !affected.is_empty() {
                violations.push(Rule::Uninspectable.at(path));
            }
            affected.clear();
            match (self.role_of(stat.identity), how) {
                (Some(FileRole::Hook), _) => violations.push(Rule::GitHook.at(path)),
                (None, _) | (_, Modification::Attributes(_)) => {}
                // A config cannot be truncated.
                // If the write that follows were refused, the user's settings would be lost.
                (Some(FileRole::Config), Modification::Resize(size)) if size < stat.stamp.size => {
                    violations.push(Rule::GitConfig.at(path))
                }
                _ => {
                    let users = self.known.iter().filter(|(_, scan)| scan.roles.contains_key(&stat.identity));
                    affected.extend(users.map(|(folder, _)| folder.clone()));
                    // Such a file is a hazard already, so the comparison would find nothing new, whatever is written.
                    if stat.links > 1 || Preview::after(disk, edit).read(path).is_err() {
                        violations.push(Rule::Uninspectable.at(path));
                    }
                }
            }
        }
        let names = new_names.iter().flat_map(|new_name| new_name.from.iter().chain([&new_name.to]));
        affected.extend(names.filter_map(|name| repository_marked_by(name)).map(Path::to_owned));
        violations.extend(self.compare(disk, rules, edit, new_names, &affected));
        self.pending.extend(affected);
        violations
    }

    /// Scans the `affected` folders before and after `edit`, and returns a violation for each hazard that is new.
    fn compare(
        &self,
        disk: &GuardDisk,
        rules: &Rules,
        edit: Edit<'_>,
        new_names: &[NewName],
        affected: &BTreeSet<PathBuf>,
    ) -> Vec<Violation> {
        let preview = Preview::after(disk, edit);
        let scan_all = |preview| {
            affected.iter().filter_map(|folder| scan(preview, rules, folder)).take(MAX_REPOSITORIES).collect::<Vec<_>>()
        };
        let affected_before = scan_all(Preview::current(disk));
        let after = scan_all(preview);
        let unaffected = self.known.iter().filter(|(folder, _)| !affected.contains(*folder)).map(|(_, scan)| scan);
        let before = || affected_before.iter().chain(unaffected.clone());

        let hazards = after.iter().flat_map(|scan| &scan.hazards);
        let mut violations: Vec<_> = hazards
            .filter(|(hazard, _)| !before().any(|scan| scan.hazards.contains_key(hazard)))
            .map(|(hazard, path)| hazard.violation(path))
            .collect();
        let is_growing = after.len() > affected_before.len()
            && unaffected.clone().filter(|scan| scan.depends_on_outside).count() >= MAX_REPOSITORIES;
        if is_growing || after.len() == MAX_REPOSITORIES {
            violations.extend(edit.paths().take(1).map(|path| Rule::Uninspectable.at(path)));
        }

        // Git would write through a symlink among its own files. In an existing git folder only the edit's symlinks are
        // checked. In one that the edit turns into a git folder, all are.
        let new_links: Vec<_> = new_names.iter().filter(|new_name| new_name.kind == FileType::Symlink).collect();
        let others = unaffected.clone().filter(|_| !new_links.is_empty());
        let git_folders: BTreeMap<_, _> = after.iter().chain(others).flat_map(|scan| &scan.git_folders).collect();
        for (identity, folder) in git_folders {
            let links = if before().any(|scan| scan.git_folders.contains_key(identity)) {
                let has_moved = new_names.iter().any(|new_name| new_name.to == *folder);
                if has_moved { Vec::new() } else { new_links.iter().map(|link| link.to.clone()).collect() }
            } else if let Ok(found) = preview.walk(folder, |inner| is_written_by_git(folder, &inner.join("any"))) {
                found.into_iter().filter(|entry| entry.kind == FileType::Symlink).map(|entry| entry.path).collect()
            } else {
                violations.push(Rule::Uninspectable.at(folder));
                Vec::new()
            };
            for link in links.iter().filter(|link| is_written_by_git(folder, link)) {
                let target = preview.read_link(link).unwrap_or_default().to_string_lossy().into_owned();
                if target != PROBE_TARGET {
                    violations.push(Violation { detail: Some(target), ..Rule::GitPointer.at(link) });
                }
            }
        }
        violations
    }
}

/// Returns whether `path` is at the top of `git_folder`, or in one of the subfolders that git writes to.
fn is_written_by_git(git_folder: &Path, path: &Path) -> bool {
    let path = FoldedPath::new(path);
    let Some(mut parts) = FoldedPath::new(git_folder).strip_from(&path).map(Path::iter) else { return false };
    parts.next().is_some_and(|first| parts.next().is_none() || WRITTEN_BY_GIT.iter().any(|name| first == *name))
}
