//! Each workspace's undo journal in vmtool's state folder, and how its calls are named and shown.
//!
//! A journal's folder holds `steps/` and the manifest, `journal.json`. The VMM can write only `steps/`, so the list of
//! folders that an undo may change is kept in the manifest.

pub mod diff;
pub mod summary;
pub mod undo;
pub mod wipe;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use vmtool_base::user::User;
use vmtool_base::{stored, text};
use vmtool_settings::host_tools;
use vmtool_share_fs::journal::{FileChange, Journal, JournalError, Limits, Step};
use vmtool_trace::OrTrace;

use crate::audit;

const VERSION: u32 = 1;
const MANIFEST_FILE: &str = "journal.json";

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
    #[error("the undo stopped half-way; fix the cause, and run 'vmtool undo' to finish it")]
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

/// The stored journal of one workspace. It may not exist yet.
#[derive(Clone)]
pub struct JournalStore {
    folder: PathBuf,
    audit_folder: PathBuf,
    /// The user's environment, whose `PATH` is searched for git.
    env: BTreeMap<String, String>,
    pub workspace: PathBuf,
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

impl JournalStore {
    /// Returns the store of the canonical path `workspace`, without touching the disk.
    pub fn of(user: &User, workspace: &Path) -> Self {
        let folder = user.state().join("journal").join(stored::file_name_for(workspace));
        Self { folder, audit_folder: audit::folder(user), env: user.env.clone(), workspace: workspace.to_owned() }
    }

    /// Whether any session has worked in this workspace, so that it has a journal or an audit log.
    pub fn is_known(&self) -> bool {
        self.folder.exists() || audit::logs_of(&self.audit_folder, &self.workspace).is_ok_and(|logs| !logs.is_empty())
    }

    /// The folder to which the file server writes the journal's steps.
    pub fn steps_folder(&self) -> PathBuf {
        self.folder.join("steps")
    }

    /// Creates the journal if it is missing, and records the `limits` and writable `roots` of a VM that is about to
    /// start.
    pub fn prepare(&self, roots: impl Iterator<Item = PathBuf>, limits: Limits) -> Result<(), HistoryError> {
        stored::make_private_folder(&self.steps_folder()).map_err(|error| self.io_error(error))?;
        self.update_manifest(|manifest| {
            manifest.roots.extend(roots);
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
        Ok(open(&self.steps_folder(), roots)?.with_git(git))
    }

    /// Returns what `call` has changed. Only the steps since its start are read, so this is fast for a recent call.
    pub fn changes_of(&self, call: &str) -> Result<CallChanges, HistoryError> {
        let journal = Journal::open_back_to(&self.steps_folder(), self.roots()?, call)?;
        let (changes, is_incomplete) = journal.changes_of(call)?;
        Ok(CallChanges { changes, is_incomplete })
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

    /// Trims the journals of all other workspaces, each by its own limits, and returns the totals. A journal that
    /// cannot be used is left alone.
    pub fn trim_others(&self) -> TrimReport {
        let mut total = TrimReport::default();
        let Some(Ok(entries)) = self.folder.parent().map(fs::read_dir) else { return total };
        for folder in entries.flatten().map(|entry| entry.path()).filter(|folder| *folder != self.folder) {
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
            && let Ok(logs) = audit::logs_of(&self.audit_folder, &self.workspace)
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
                audit::time_of_call(&self.audit_folder, &self.workspace, &call)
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
        let relative = path.strip_prefix(&self.workspace).unwrap_or(path);
        if relative.as_os_str().is_empty() { ".".to_owned() } else { text::one_line(&relative.to_string_lossy()) }
    }

    /// Returns the folders that an undo may change.
    fn roots(&self) -> Result<Vec<PathBuf>, HistoryError> {
        let manifest = self.read_manifest()?.ok_or_else(|| HistoryError::Empty(self.workspace.clone()))?;
        Ok(manifest.roots.into_iter().collect())
    }

    fn read_manifest(&self) -> Result<Option<JournalManifest>, HistoryError> {
        stored::read_versioned(&self.folder.join(MANIFEST_FILE), VERSION).map_err(|error| self.io_error(error))
    }

    /// Applies `change` to the manifest under a lock, and writes the result if it differs.
    fn update_manifest(&self, change: impl FnOnce(&mut JournalManifest)) -> Result<(), HistoryError> {
        let _lock = stored::lock_folder(&self.folder).map_err(|error| self.io_error(error))?;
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
