//! Each workspace's and each fork's undo journal in vmtool's state folder, and how its calls are named and shown.
//!
//! A journal's folder holds `steps/` and the manifest, `journal.json`. The VMM can write only `steps/`, so the list of
//! folders that an undo may change is kept in the manifest.

mod actions;
pub mod diff;
pub mod summary;
pub mod undo;
mod undone;
pub mod wipe;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use vmtool_base::user::{User, canonical_so_far};
use vmtool_base::{stored, text};
use vmtool_settings::{ForkName, host_tools};
use vmtool_share_fs::journal::{FileChange, Journal, JournalError, Limits, RefChange, Step};
use vmtool_share_fs::overlay::{OverlayKind, OverlaySpec};
use vmtool_trace::OrTrace;

use crate::audit::{self, StoredLog};
use crate::held_overlay::held_overlay;

const VERSION: u32 = 1;
const MANIFEST_FILE: &str = "journal.json";
/// The name of the folder that holds the workspaces' journals, and of the journal in a fork's folder.
const JOURNAL_FOLDER: &str = "journal";
const FORKS_FOLDER: &str = "forks";

/// Why a workspace's history cannot be shown or undone.
#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error("cannot use {}; repair or remove that folder", .0.display())]
    Io(PathBuf, #[source] io::Error),
    #[error("no call has been journalled in {}; name another folder with --workspace", .0.display())]
    Empty(PathBuf),
    #[error("there is no call {0:?} in this workspace; 'vmtool log' lists them")]
    NoCall(String),
    #[error(
        "the journal no longer reaches back that far; to keep more, raise `max-size` and `max-age` under [undo] in the config"
    )]
    Trimmed,
    #[error("another call has changed files meanwhile, so nothing was undone; try again")]
    ConcurrentCall,
    #[error("the undo stopped half-way; fix the cause, and run 'vmtool undo' to finish it (with --fork, in a fork)")]
    Unfinished(#[source] JournalError),
}

/// The content of `journal.json`. These files outlive a release, so a change of format needs a new [`VERSION`].
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JournalManifest {
    version: u32,
    workspace: PathBuf,
    /// Every folder that a session has been able to write. An undo changes nothing outside them.
    roots: BTreeSet<PathBuf>,
    /// This and `max_age_seconds` are the limits of the last session. They apply when a process in another workspace
    /// trims this journal.
    max_bytes: u64,
    max_age_seconds: u64,
    /// The time of the latest step that trimming has dropped, in milliseconds since 1970.
    dropped_until: u64,
}

/// The stored journal of one workspace, or of one of its forks. It may not exist yet.
#[derive(Clone)]
pub struct JournalStore {
    folder: PathBuf,
    /// vmtool's state folder.
    state: PathBuf,
    audit_folder: PathBuf,
    /// The overlays that changes are read and undone through, each with its lower folder: a fork's, or else the one for
    /// held changes, which may not exist.
    overlays: Vec<(PathBuf, OverlaySpec)>,
    /// The user's environment, whose `PATH` is searched for git.
    env: BTreeMap<String, String>,
    pub workspace: PathBuf,
    pub fork: Option<ForkName>,
}

/// A point in a workspace's history.
pub enum Moment {
    /// Just before the latest call that has not been undone.
    Latest,
    /// Just before the latest call of this session that has not been undone.
    LatestOf(String),
    /// Just before this call, which is given as `SESSION:NUMBER`, or as a number in the last session.
    Call(String),
    /// This time, in milliseconds since 1970.
    Time(u64),
}

/// What one call has changed.
pub struct CallChanges {
    /// The changes, sorted by path.
    pub changes: Vec<FileChange>,
    /// What those changes have done to git's refs.
    pub refs: Vec<RefChange>,
    /// Whether the journal has too little to undo the call in full.
    pub is_incomplete: bool,
}

/// The result of trimming one or more journals.
#[derive(Debug, Clone, Copy, Default)]
pub struct TrimReport {
    pub freed_bytes: u64,
    pub kept_bytes: u64,
}

/// Returns the session in a call id of the form `SESSION:NUMBER`.
pub fn session_of(call: &str) -> &str {
    call.split_once(':').map_or(call, |(session, _)| session)
}

/// Returns the folder that has a subfolder for each workspace, with that workspace's forks in it.
pub(crate) fn forks_folder(user: &User) -> PathBuf {
    canonical_so_far(&user.state()).join(FORKS_FOLDER)
}

impl JournalStore {
    /// Returns the store of the canonical path `workspace`, without creating anything.
    pub fn of(user: &User, workspace: &Path) -> Self {
        Self {
            folder: user.state().join(JOURNAL_FOLDER).join(stored::file_name_for(workspace)),
            state: user.state(),
            audit_folder: audit::folder(user),
            overlays: vec![(workspace.to_owned(), held_overlay(user, workspace))],
            env: user.env.clone(),
            workspace: workspace.to_owned(),
            fork: None,
        }
    }

    pub(crate) fn of_fork(
        user: &User,
        workspace: &Path,
        name: &ForkName,
        fork_folder: &Path,
        overlays: Vec<(PathBuf, OverlaySpec)>,
    ) -> Self {
        let folder = fork_folder.join(JOURNAL_FOLDER);
        Self { folder, overlays, fork: Some(name.clone()), ..Self::of(user, workspace) }
    }

    /// Returns the audit logs of the sessions that write this journal, with the most recently written one last.
    pub fn logs(&self) -> io::Result<Vec<StoredLog>> {
        audit::logs_of(&self.audit_folder, &self.workspace, self.fork.as_ref())
    }

    /// In a fork's journal, the overlay through which the guest sees the workspace.
    fn fork_overlay(&self) -> Option<&OverlaySpec> {
        self.overlay_of_kind(OverlayKind::Fork)
    }

    fn overlay_of_kind(&self, kind: OverlayKind) -> Option<&OverlaySpec> {
        self.overlays.iter().map(|(_, spec)| spec).find(|spec| spec.kind == kind)
    }

    /// If the journal's `path` stands for a held change, returns the path that it has relative to the workspace.
    pub fn held_path<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        path.strip_prefix(self.overlay_of_kind(OverlayKind::Held)?.journal_root()).ok()
    }

    /// Returns the journal's `path` relative to the workspace if it is inside or held, and otherwise as it is.
    pub fn relative_path<'p>(&self, path: &'p Path) -> &'p Path {
        self.held_path(path).or_else(|| path.strip_prefix(&self.workspace).ok()).unwrap_or(path)
    }

    /// Whether any session has worked in this workspace, so that it has a journal or an audit log.
    pub fn is_known(&self) -> bool {
        self.folder.exists() || self.logs().is_ok_and(|logs| !logs.is_empty())
    }

    /// The folder to which the file server writes the journal's steps.
    pub fn steps_folder(&self) -> PathBuf {
        self.folder.join("steps")
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Creates the journal if it is missing, and records the `limits` and writable `roots` of a VM that is about to
    /// start. The root of held changes need not be among them.
    pub fn prepare(&self, roots: impl Iterator<Item = PathBuf>, limits: Limits) -> Result<(), HistoryError> {
        stored::make_private_folder(&self.steps_folder()).map_err(|error| self.io_error(error))?;
        self.update_manifest(|manifest| {
            // A fork's lower folders are not stored, so that none is ever a root without its overlay.
            manifest.roots.extend(roots.filter(|root| self.forked_roots().all(|forked| forked != root)));
            manifest.max_bytes = limits.max_bytes;
            manifest.max_age_seconds = limits.max_age.as_secs();
        })
    }

    /// Opens the journal for reading.
    pub fn open(&self) -> Result<Journal, HistoryError> {
        self.open_with(Journal::open)
    }

    /// Opens the journal and locks it, so that no other undo or trimming runs until it is dropped.
    pub fn open_locked(&self) -> Result<Journal, HistoryError> {
        self.open_with(Journal::open_locked)
    }

    fn open_with(
        &self,
        open: fn(&Path, Vec<PathBuf>) -> Result<Journal, JournalError>,
    ) -> Result<Journal, HistoryError> {
        let roots = self.roots()?;
        let git = host_tools::find_program("git", &self.env, &roots);
        Ok(open(&self.steps_folder(), roots)?.with_git(git).with_overlays(self.existing_overlays()))
    }

    /// Returns what `call` has changed. Only the steps since its start are read, so this is fast for a recent call.
    pub fn changes_of(&self, call: &str) -> Result<CallChanges, HistoryError> {
        let journal =
            Journal::open_back_to(&self.steps_folder(), self.roots()?, call)?.with_overlays(self.existing_overlays());
        let (changes, is_incomplete) = journal.changes_of(call)?;
        Ok(CallChanges { refs: journal.ref_changes_of(call, &changes)?, changes, is_incomplete })
    }

    /// Drops the oldest steps until the journal is within `limits`.
    pub fn trim(&self, limits: Limits) -> Result<TrimReport, HistoryError> {
        if !self.steps_folder().exists() {
            return Ok(TrimReport::default());
        }
        let record_dropped_until =
            |time: u64| self.update_manifest(|manifest| manifest.dropped_until = manifest.dropped_until.max(time));
        let mut unrecorded_time = None;
        let (freed_bytes, kept_bytes) = Journal::trim(&self.steps_folder(), limits, |time| {
            if record_dropped_until(time).is_err() {
                unrecorded_time = Some(time);
            }
        })?;
        // On a full disk, the manifest can be written only after the steps have been dropped.
        if let Some(time) = unrecorded_time {
            record_dropped_until(time)?;
        }
        tracing::debug!(folder = ?self.folder, freed_bytes, kept_bytes, "trimmed a journal");
        Ok(TrimReport { freed_bytes, kept_bytes })
    }

    /// Trims the journals of all other workspaces and forks, each by its own limits, and returns the totals. A journal
    /// that cannot be used is left alone.
    pub fn trim_others(&self) -> TrimReport {
        let mut total = TrimReport::default();
        let subfolders =
            |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let forks = subfolders(canonical_so_far(&self.state).join(FORKS_FOLDER)).flat_map(subfolders);
        let journals = subfolders(self.state.join(JOURNAL_FOLDER)).chain(forks.map(|fork| fork.join(JOURNAL_FOLDER)));
        for folder in journals.filter(|folder| *folder != self.folder) {
            let mut other = Self { folder, ..self.clone() };
            let Ok(Some(manifest)) = other.read_manifest() else { continue };
            other.workspace = manifest.workspace;
            let limits =
                Limits { max_bytes: manifest.max_bytes, max_age: Duration::from_secs(manifest.max_age_seconds) };
            if let Some(report) = other.trim(limits).ok_or_trace("trim the journal of another workspace") {
                total.freed_bytes += report.freed_bytes;
                total.kept_bytes += report.kept_bytes;
            }
        }
        total
    }

    /// Expands a call's number, with or without `#`, to `SESSION:NUMBER` in the last session. Any other text is
    /// returned as it is.
    pub fn full_call_id(&self, given: &str) -> String {
        let number = given.trim_start_matches('#');
        if number.parse::<u64>().is_ok()
            && let Ok(logs) = self.logs()
            && let Some(session) = logs.last().and_then(|log| log.session_id())
        {
            return format!("{session}:{number}");
        }
        given.to_owned()
    }

    /// Returns the first step after `moment`, or `None` if nothing has changed since then.
    pub fn first_step_after<'j>(
        &self,
        journal: &'j Journal,
        moment: &Moment,
    ) -> Result<Option<&'j Step>, HistoryError> {
        let time = match moment {
            Moment::Latest => return Ok(journal.latest(|_| true)?),
            Moment::LatestOf(session) => return Ok(journal.latest(|owner| session_of(&owner.call) == session)?),
            Moment::Time(time) => *time,
            Moment::Call(given) => {
                let call = self.full_call_id(given);
                if let Some(first) = journal.steps().iter().find(|step| step.owner().call == call) {
                    return Ok(Some(first));
                }
                // The call changed nothing, or its steps have been dropped. The audit log still has its time.
                audit::time_of_call(&self.logs().unwrap_or_default(), &call)
                    .ok_or_else(|| HistoryError::NoCall(given.clone()))?
            }
        };
        if self.read_manifest()?.is_some_and(|manifest| time <= manifest.dropped_until) {
            return Err(HistoryError::Trimmed);
        }
        Ok(journal.steps().iter().find(|step| step.time() >= time))
    }

    /// Formats `path` for people: relative to the workspace if it is inside, and safe to print.
    pub fn display_path(&self, path: &Path) -> String {
        let relative = self.relative_path(path).to_string_lossy();
        let shown = if relative.is_empty() { ".".to_owned() } else { text::one_line(&relative) };
        if self.held_path(path).is_some() { shown + " (held)" } else { shown }
    }

    /// Returns the overlays to open. A workspace in which nothing could be held yet has none.
    fn existing_overlays(&self) -> Vec<(PathBuf, OverlaySpec)> {
        // A fork's overlay is never left out, since an undo would then change the workspace itself.
        let is_needed = |spec: &OverlaySpec| spec.kind != OverlayKind::Held || spec.folder.exists();
        self.overlays.iter().filter(|(_, spec)| is_needed(spec)).cloned().collect()
    }

    /// Returns the folders that an undo may change.
    fn roots(&self) -> Result<Vec<PathBuf>, HistoryError> {
        let manifest = self.read_manifest()?.ok_or_else(|| HistoryError::Empty(self.workspace.clone()))?;
        let held_root = self.overlay_of_kind(OverlayKind::Held).map(OverlaySpec::journal_root);
        Ok(manifest.roots.into_iter().chain(self.forked_roots().cloned()).chain(held_root).collect())
    }

    /// The folders whose changes go to a fork.
    fn forked_roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.overlays.iter().filter(|(_, spec)| spec.kind != OverlayKind::Held).map(|(lower, _)| lower)
    }

    fn read_manifest(&self) -> Result<Option<JournalManifest>, HistoryError> {
        stored::read_versioned(&self.folder.join(MANIFEST_FILE), VERSION).map_err(|error| self.io_error(error))
    }

    /// Applies `change` to the manifest under a lock, and writes the result if it differs.
    fn update_manifest(&self, change: impl FnOnce(&mut JournalManifest)) -> Result<(), HistoryError> {
        // Nothing is created here, so that trimming cannot bring back the folder of a fork that has just been removed.
        let lock = fs::File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder));
        let _lock = lock.map_err(|error| self.io_error(error))?;
        let old = self.read_manifest()?;
        let mut new =
            JournalManifest { version: VERSION, workspace: self.workspace.clone(), ..old.clone().unwrap_or_default() };
        change(&mut new);
        if old.as_ref() == Some(&new) {
            return Ok(());
        }
        let write =
            || stored::write_atomically(&self.folder.join(MANIFEST_FILE), serde_json::to_string_pretty(&new)? + "\n");
        write().map_err(|error| self.io_error(error))
    }

    fn io_error(&self, error: io::Error) -> HistoryError {
        HistoryError::Io(self.folder.clone(), error)
    }
}
