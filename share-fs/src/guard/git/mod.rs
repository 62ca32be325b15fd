//! Keeps the guest from giving the host's git anything to run.
//!
//! One rule covers every route: the repositories that an edit bears on are surveyed as they are and as they would be,
//! and the edit must add no hazard.

mod allowlist;
mod config;
mod survey;
mod worktrees;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::disk::Disk;
use super::edit::{Arrival, Edit, Modification};
use super::key::Key;
use super::outlook::Outlook;
use super::rules::{Breach, Rule, Rules};
use crate::host::Identity;
use survey::{Role, Survey, is_sample, survey};

/// The names that can make their folder a checkout or a git folder.
const MARKERS: [&str; 5] = [".git", "head", "objects", "refs", "commondir"];
/// Where in a git folder, besides its top, git writes through a symlink.
const WRITTEN_BY_GIT: [&str; 9] =
    ["logs", "refs", "reftable", "objects", "info", "rebase-merge", "rebase-apply", "sequencer", "rr-cache"];
/// `git init` makes a link to this, to learn whether it can.
const PROBE_TARGET: &str = "testing";
const MAX_REPOSITORIES: usize = 4096;
const MAX_SEARCHED: usize = 100_000;

#[derive(Default)]
pub(super) struct Repositories {
    known: BTreeMap<PathBuf, Survey>,
    /// Folders to survey, again or for the first time, before the next decision.
    due: BTreeSet<PathBuf>,
    /// Folders that are known, due, or no repository.
    searched: HashSet<PathBuf>,
}

/// The folder that `path` can make a repository.
fn marked_by(path: &Path) -> Option<&Path> {
    path.parent().filter(|_| Key::is_named(path, &MARKERS))
}

impl Repositories {
    pub fn note_name(&mut self, path: &Path) {
        self.due.extend(marked_by(path).map(Path::to_owned));
    }

    /// A repository that keeps to its own folder is found again from any path in it. The others are kept, and with
    /// `all` surveyed again.
    pub fn expire(&mut self, all: bool) {
        self.searched.clear();
        self.known.retain(|_, survey| survey.reaches_out);
        if all {
            self.due.extend(std::mem::take(&mut self.known).into_keys());
        }
    }

    /// Makes sure that every repository that one of `paths` lies in is known.
    fn look_around<'a>(&mut self, disk: &Disk, rules: &Rules, paths: impl IntoIterator<Item = &'a Path>) {
        if self.searched.len() > MAX_SEARCHED || self.known.len() > 2 * MAX_REPOSITORIES {
            self.expire(false);
        }
        for path in paths {
            let new: Vec<_> = path.ancestors().skip(1).take_while(|folder| !self.searched.contains(*folder)).collect();
            self.due.extend(new.iter().filter(|folder| disk.is_shared(folder)).map(PathBuf::from));
            self.searched.extend(new.into_iter().map(PathBuf::from));
        }
        for folder in std::mem::take(&mut self.due) {
            match survey(Outlook::now(disk), rules, &folder) {
                Some(survey) => self.known.insert(folder, survey),
                None => self.known.remove(&folder),
            };
        }
    }

    fn role_of(&self, file: Identity) -> Option<Role> {
        self.known.values().filter_map(|survey| survey.roles.get(&file).copied()).min_by_key(|role| *role as u8)
    }

    /// Whether each write to the file has to be judged.
    pub fn is_judged(&mut self, disk: &Disk, rules: &Rules, path: &Path, file: Identity) -> bool {
        self.look_around(disk, rules, [path]);
        self.role_of(file).is_some_and(|role| role != Role::Hook)
    }

    /// Whether the last edit bore on a repository.
    pub fn is_unsettled(&self) -> bool {
        !self.due.is_empty()
    }

    fn is_hook(&self, path: &Path) -> bool {
        let key = Key::of(path);
        let is_in =
            |folder: &Key| folder.rest_of(&key).is_some_and(|name| !name.as_os_str().is_empty() && !is_sample(name));
        self.known.values().any(|survey| {
            survey.hook_folders.iter().any(is_in) || survey.hook_targets.iter().any(|target| target.holds(&key))
        })
    }

    fn depending_on(&self, path: &Path) -> impl Iterator<Item = &PathBuf> {
        let key = Key::of(path);
        self.known.iter().filter(move |(_, survey)| survey.consulted.contains(&key)).map(|(folder, _)| folder)
    }

    pub fn breaches(&mut self, disk: &Disk, rules: &Rules, edit: Edit<'_>, arrivals: &[Arrival]) -> Vec<Breach> {
        self.look_around(disk, rules, edit.paths());
        let mut affected: BTreeSet<_> = edit.paths().flat_map(|path| self.depending_on(path)).cloned().collect();
        let mut breaches = Vec::from_iter(worktrees::breach(disk, edit, arrivals));
        // Taking something away gives git nothing to run.
        if let Edit::Remove(_) = edit {
            self.due.extend(affected);
            return breaches;
        }
        breaches.extend(edit.paths().filter(|path| self.is_hook(path)).map(|path| Rule::GitHook.at(path)));
        if let Edit::Modify { path, stat, how } = edit {
            let is_concealed = edit.conceals().is_some() && !affected.is_empty();
            breaches.extend(is_concealed.then(|| Rule::Uninspectable.at(path)));
            affected.clear();
            match (self.role_of(stat.identity), how) {
                (Some(Role::Hook), _) => breaches.push(Rule::GitHook.at(path)),
                (None, _) | (_, Modification::Attributes(_)) => {}
                // If what follows were refused, the user's settings would be lost.
                (Some(Role::Config), Modification::Resize(size)) if size < stat.stamp.size => {
                    breaches.push(Rule::GitConfig.at(path))
                }
                _ => {
                    let users = self.known.iter().filter(|(_, survey)| survey.roles.contains_key(&stat.identity));
                    affected.extend(users.map(|(folder, _)| folder.clone()));
                    // The file's flaw would otherwise excuse whatever is written.
                    let is_opaque = stat.links > 1 || Outlook::after(disk, edit).read(path).is_err();
                    breaches.extend(is_opaque.then(|| Rule::Uninspectable.at(path)));
                }
            }
        }
        let names = arrivals.iter().flat_map(|arrival| arrival.from.iter().chain([&arrival.to]));
        affected.extend(names.filter_map(|name| marked_by(name)).map(Path::to_owned));
        breaches.extend(self.compare(disk, rules, edit, arrivals, &affected));
        self.due.extend(affected);
        breaches
    }

    fn compare(
        &self,
        disk: &Disk,
        rules: &Rules,
        edit: Edit<'_>,
        arrivals: &[Arrival],
        affected: &BTreeSet<PathBuf>,
    ) -> Vec<Breach> {
        let outlook = Outlook::after(disk, edit);
        let survey_all = |outlook| {
            affected
                .iter()
                .filter_map(|folder| survey(outlook, rules, folder))
                .take(MAX_REPOSITORIES)
                .collect::<Vec<_>>()
        };
        let (fresh, after) = (survey_all(Outlook::now(disk)), survey_all(outlook));
        let unaffected = self.known.iter().filter(|(folder, _)| !affected.contains(*folder)).map(|(_, survey)| survey);
        let before = || fresh.iter().chain(unaffected.clone());

        let hazards = after.iter().flat_map(|survey| &survey.hazards);
        let mut breaches: Vec<_> = hazards
            .filter(|(hazard, _)| !before().any(|survey| survey.hazards.contains_key(hazard)))
            .map(|(hazard, path)| hazard.breach(path))
            .collect();
        let is_growing = after.len() > fresh.len()
            && unaffected.clone().filter(|survey| survey.reaches_out).count() >= MAX_REPOSITORIES;
        if is_growing || after.len() == MAX_REPOSITORIES {
            breaches.extend(edit.paths().take(1).map(|path| Rule::Uninspectable.at(path)));
        }

        let new_links: Vec<_> = arrivals.iter().filter(|arrival| arrival.kind == FileType::Symlink).collect();
        let others = unaffected.clone().filter(|_| !new_links.is_empty());
        let git_folders: BTreeMap<_, _> = after.iter().chain(others).flat_map(|survey| &survey.git_folders).collect();
        for (identity, folder) in git_folders {
            let links = if before().any(|survey| survey.git_folders.contains_key(identity)) {
                let has_moved = arrivals.iter().any(|arrival| arrival.to == *folder);
                new_links.iter().filter(|_| !has_moved).map(|link| link.to.clone()).collect()
            } else if let Ok(found) = outlook.walk(folder, |inner| is_written_by_git(folder, &inner.join("any"))) {
                found.into_iter().filter(|one| one.kind == FileType::Symlink).map(|one| one.path).collect()
            } else {
                breaches.push(Rule::Uninspectable.at(folder));
                Vec::new()
            };
            for link in links.iter().filter(|link| is_written_by_git(folder, link)) {
                let target = outlook.read_link(link).unwrap_or_default().to_string_lossy().into_owned();
                breaches.extend(
                    (target != PROBE_TARGET).then(|| Breach { detail: Some(target), ..Rule::GitPointer.at(link) }),
                );
            }
        }
        breaches
    }
}

fn is_written_by_git(git_folder: &Path, path: &Path) -> bool {
    let path = Key::of(path);
    let Some(mut parts) = Key::of(git_folder).rest_of(&path).map(Path::iter) else { return false };
    parts.next().is_some_and(|first| parts.next().is_none() || WRITTEN_BY_GIT.iter().any(|name| first == *name))
}
