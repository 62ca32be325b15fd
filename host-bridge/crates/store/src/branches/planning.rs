//! Decides which branches one repository gets, and under which names.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use vmtool_base::text;
use vmtool_share_fs::git_refs::{self, is_object_id};

use super::delivery::{Delivery, RefUpdate};
use super::folder::Folder;
use super::git::Git;
use super::import::Importer;
use super::names::{self, Origin, Placements};
use super::refs::{BRANCHES, RefState};
use super::repositories::ForkedRepository;
use super::{Branch, BranchReport, NO_GIT, left_behind};

/// The most branches that one merge imports from one repository. The next merge continues with the rest.
const MAX_BRANCHES: usize = 100;
const HEAD: &str = "HEAD";

/// A `HEAD` or a branch of the fork that may have new commits.
struct Candidate {
    /// See [`Origin::source`].
    source: String,
    /// What the user calls it. It is safe to print.
    label: String,
    /// What follows `fork/` in the name that it should get.
    stem: String,
    tip: String,
}

/// Plans the branches of one repository.
pub struct Planner<'p> {
    pub fork_name: &'p str,
    pub git: Option<&'p Git>,
    pub placements: &'p Placements,
    pub repository: &'p ForkedRepository<'p>,
    /// See [`Branch::repository`].
    pub shown_as: Option<String>,
    pub report: &'p mut BranchReport,
}

impl Planner<'_> {
    /// Adds the repository to the report, and returns what must be written to the host, if anything.
    pub fn plan(mut self) -> Option<Delivery> {
        self.try_plan().unwrap_or_else(|error| {
            self.report.add_failure(self.shown_as.as_deref(), "any new commits", &error);
            None
        })
    }

    fn try_plan(&mut self) -> io::Result<Option<Delivery>> {
        let fork = RefState::read(&self.repository.fork, self.git)?;
        let mut snapshot = RefState::read(&self.repository.snapshot, self.git)?;
        if fork == snapshot {
            return Ok(None);
        }
        if snapshot.heads.is_empty() {
            // The fork has cloned this submodule, so what came from its remote is not the fork's work.
            snapshot.refs = fork.refs.clone();
            snapshot.refs.retain(|name, _| name.starts_with("refs/remotes") || name.starts_with("refs/tags"));
        }
        let host = self.repository.host.as_ref().map(|host| RefState::read(host, self.git)).transpose()?;
        let host = host.unwrap_or_default();
        for phrase in left_behind::describe(self.repository, [&fork, &snapshot, &host])? {
            self.report.add_note(self.shown_as.as_deref(), &phrase);
        }

        let old_tips = snapshot.tips();
        let mut candidates = self.candidates(&fork);
        candidates.retain(|candidate| !old_tips.contains(&candidate.tip));
        let host_tips = host.tips();
        if candidates.iter().all(|candidate| host_tips.contains(&candidate.tip)) {
            return Ok(None);
        }
        let git = self.git.ok_or_else(|| io::Error::other(NO_GIT))?;
        let mut importer = Importer::new(git, self.repository, &host_tips)?;
        let updates = self.import_all(&mut importer, candidates, &old_tips, host)?;
        Ok((!updates.is_empty()).then(|| Delivery {
            git: git.clone(),
            share: self.repository.share.clone(),
            git_folder: self.repository.host_path.clone(),
            verified: importer.verified,
            updates,
        }))
    }

    /// Lists the fork's `HEAD`, its branches, and the detached `HEAD`s of its other worktrees.
    fn candidates(&self, fork: &RefState) -> Vec<Candidate> {
        let own = &self.repository.worktree;
        let stem = names::sanitize(self.fork_name);
        let other = |source: PathBuf, name: &Path, tip: &String| Candidate {
            source: source.to_string_lossy().into_owned(),
            label: text::excerpt(&name.to_string_lossy()),
            stem: format!("{stem}-{}", names::sanitize(&name.to_string_lossy())),
            tip: tip.to_lowercase(),
        };
        let current = fork.heads.get(own).and_then(|head| git_refs::target_of(head)?.strip_prefix(BRANCHES).ok());
        let head = fork
            .head_commit(own)
            .map(|tip| Candidate { stem: stem.clone(), ..other(HEAD.into(), current.unwrap_or(HEAD.as_ref()), tip) });
        let branches = fork.below(BRANCHES).filter(|(name, _)| Some(*name) != current);
        let branches = branches.map(|(name, tip)| other(Path::new(BRANCHES).join(name), name, tip));
        let detached = fork.heads.iter().filter(|(worktree, head)| *worktree != own && is_object_id(head));
        let detached = detached.map(|(worktree, tip)| {
            other(worktree.join(HEAD), worktree.file_name().map_or(HEAD.as_ref(), Path::new), tip)
        });
        head.into_iter().chain(branches).chain(detached).collect()
    }

    /// Imports each candidate that has commits which neither the snapshot nor the host has.
    fn import_all(
        &mut self,
        importer: &mut Importer<'_>,
        mut candidates: Vec<Candidate>,
        old_tips: &BTreeSet<String>,
        mut host: RefState,
    ) -> io::Result<Vec<RefUpdate>> {
        let mut old = importer.source.present(old_tips)?;
        let on_host = importer.source.present(&host.tips())?;
        let mut updates = Vec::<RefUpdate>::new();
        let mut attempts = 0;
        // Moving a branch can take commits from the host that another candidate needs, so those get another look.
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for candidate in std::mem::take(&mut candidates) {
                let known = &old | &(&host.tips() & &on_host);
                let count =
                    if known.contains(&candidate.tip) { Ok(0) } else { importer.count_new(&candidate.tip, &known) };
                if matches!(count, Ok(0)) {
                    candidates.push(candidate);
                    continue;
                }
                attempts += 1;
                if attempts > MAX_BRANCHES {
                    let error = io::Error::other(format!("one merge brings at most {MAX_BRANCHES}; merge again"));
                    self.report.add_failure(self.shown_as.as_deref(), "more branches", &error);
                    return Ok(updates);
                }
                match count.and_then(|count| self.import(importer, &candidate, count, &host, &updates)) {
                    Ok(update) => {
                        has_moved |= host.refs.remove(&update.ref_name()).is_some();
                        if candidate.source == HEAD {
                            old.insert(candidate.tip);
                        }
                        updates.push(update);
                    }
                    Err(error) => {
                        let what = format!("the commits of {}", candidate.label);
                        self.report.add_failure(self.shown_as.as_deref(), &what, &error);
                    }
                }
            }
        }
        Ok(updates)
    }

    fn import(
        &mut self,
        importer: &mut Importer<'_>,
        candidate: &Candidate,
        new_commits: usize,
        host: &RefState,
        planned: &[RefUpdate],
    ) -> io::Result<RefUpdate> {
        let folder = self.repository.host.as_ref().ok_or_else(|| {
            io::Error::other("you do not have that repository; if it is a submodule, initialize it and merge again")
        })?;
        let imported = importer.import(&candidate.tip, folder)?;
        let origin = Origin {
            fork: self.fork_name.to_owned(),
            repository: self.repository.host_path.to_string_lossy().into_owned(),
            source: candidate.source.clone(),
        };
        let (name, previous) = self.choose_name(&origin, &candidate.stem, (folder, host), planned)?;
        let branch = Branch {
            repository: self.shown_as.clone(),
            name,
            source: candidate.label.clone(),
            commit: candidate.tip.clone(),
            subject: imported.subject,
            new_commits,
            previous,
        };
        self.report.branches.push(branch.clone());
        Ok(RefUpdate { origin, branch, files: imported.files })
    }

    /// Returns the branch that an earlier merge made and its commit, if it may be moved. Otherwise returns a free name.
    fn choose_name(
        &self,
        origin: &Origin,
        stem: &str,
        (folder, host): (&Folder<'_>, &RefState),
        planned: &[RefUpdate],
    ) -> io::Result<(String, Option<String>)> {
        let checked_out = host.checked_out(folder)?;
        let full_name = |branch: &str| Path::new(BRANCHES).join(branch);
        for (branch, commit) in self.placements.of(origin) {
            if host.refs.get(&full_name(branch)) == Some(commit) && !checked_out.contains(&full_name(branch)) {
                return Ok((branch.clone(), Some(commit.clone())));
            }
        }
        let planned: Vec<_> = planned.iter().map(RefUpdate::ref_name).collect();
        let taken = || host.refs.keys().chain(&checked_out).chain(&planned).filter(|name| name.starts_with(BRANCHES));
        let is_prefix_taken = taken().any(|name| name.as_os_str().eq_ignore_ascii_case(full_name("fork")));
        for branch in names::candidates(stem, is_prefix_taken).take(10_000) {
            let name = full_name(&branch);
            // A damaged ref or an empty folder is in the way too.
            if !taken().any(|other| names::collide(&name, other)) && folder.kind(&name)?.is_none() {
                return Ok((branch, None));
            }
        }
        Err(io::Error::other(format!("no name like fork/{stem} is free")))
    }
}
