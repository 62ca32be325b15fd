//! Each workspace's undo journal in our state folder, and how its calls are named and shown.
//!
//! The VMM can write only `steps/`. What an undo may touch is in the description beside that.

pub mod diff;
pub mod summary;
pub mod undo;
pub mod wipe;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_base::stored::make_private_folder;
use vmtool_base::user::User;
use vmtool_settings::host_tools;
use vmtool_share_fs::journal::{FileChange, Journal, JournalError, Limits, Step};

use crate::audit;

const VERSION: u32 = 1;
const DESCRIPTION: &str = "journal.json";

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error("cannot use {}; mend or remove that folder", .0.display())]
    Store(PathBuf, #[source] io::Error),
    #[error("no call has been journalled in {}; name another folder with --workspace", .0.display())]
    Empty(PathBuf),
    #[error("there is no call {0:?} in this workspace; 'vmtool log' lists them")]
    NoCall(String),
    #[error(
        "the journal no longer reaches back that far; `max-size` and `max-age` under [undo] in the config say how far it does"
    )]
    Dropped,
    #[error("another call has changed files meanwhile, so nothing was undone; try again")]
    Overtaken,
    #[error("the undo stopped half-way; mend the cause, and run 'vmtool undo' to finish it")]
    Unfinished(#[source] JournalError),
}

/// Users keep these, so a change of form takes a new version.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    version: u32,
    workspace: PathBuf,
    /// Every folder that a session has been able to write.
    roots: BTreeSet<PathBuf>,
    /// Those of the last session, for whoever trims it from elsewhere.
    max_bytes: u64,
    max_age_seconds: u64,
    /// The time of the latest step that has been dropped, in milliseconds since 1970.
    dropped_until: u64,
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    logs: PathBuf,
    /// The user's, in which git is looked for.
    env: BTreeMap<String, String>,
    pub workspace: PathBuf,
}

/// A point in a workspace's history.
pub enum Moment {
    /// Before the latest call that is in effect.
    Latest,
    /// The same, among the calls of this session.
    LatestOf(String),
    /// Before this call: `SESSION:NUMBER`, or a number in the last session.
    Call(String),
    /// In milliseconds since 1970.
    Time(u64),
}

/// `call` is `SESSION:NUMBER`.
pub fn session_of(call: &str) -> &str {
    call.split_once(':').map_or(call, |(session, _)| session)
}

impl Store {
    pub fn of(user: &User, workspace: &Path) -> Self {
        let folder = user.state().join("journal").join(stored::name_for(workspace));
        Self { folder, logs: audit::folder(user), env: user.env.clone(), workspace: workspace.to_owned() }
    }

    /// Whether a session has worked in this workspace.
    pub fn is_known(&self) -> bool {
        self.folder.exists() || audit::logs_of(&self.logs, &self.workspace).is_ok_and(|logs| !logs.is_empty())
    }

    pub fn steps(&self) -> PathBuf {
        self.folder.join("steps")
    }

    fn failed(&self) -> impl FnOnce(io::Error) -> HistoryError {
        |error| HistoryError::Store(self.folder.clone(), error)
    }

    fn describe(&self) -> io::Result<Option<Description>> {
        stored::read(&self.folder.join(DESCRIPTION), VERSION)
    }

    fn update(&self, change: impl FnOnce(&mut Description)) -> io::Result<()> {
        let _lock = stored::lock_folder(&self.folder)?;
        let old = self.describe()?;
        let mut new =
            Description { version: VERSION, workspace: self.workspace.clone(), ..old.clone().unwrap_or_default() };
        change(&mut new);
        if old.as_ref() == Some(&new) {
            return Ok(());
        }
        stored::replace(&self.folder.join(DESCRIPTION), serde_json::to_string_pretty(&new)? + "\n")
    }

    /// Makes it ready for a VM that can write `roots`.
    pub fn prepare(&self, roots: impl Iterator<Item = PathBuf>, limits: Limits) -> Result<(), HistoryError> {
        let note = |description: &mut Description| {
            description.roots.extend(roots);
            (description.max_bytes, description.max_age_seconds) = (limits.max_bytes, limits.max_age.as_secs());
        };
        make_private_folder(&self.steps()).and_then(|()| self.update(note)).map_err(self.failed())
    }

    fn roots(&self) -> Result<Vec<PathBuf>, HistoryError> {
        let description =
            self.describe().map_err(self.failed())?.ok_or_else(|| HistoryError::Empty(self.workspace.clone()))?;
        Ok(description.roots.into_iter().collect())
    }

    /// If `is_locked`, no other undo or trimming runs until it is dropped.
    pub fn open(&self, is_locked: bool) -> Result<Journal, HistoryError> {
        let open = if is_locked { Journal::open_locked } else { Journal::open };
        let roots = self.roots()?;
        let git = host_tools::find_program("git", &self.env, &roots);
        Ok(open(&self.steps(), roots)?.with_git(git))
    }

    /// What a recent call changed, and whether too little was kept to undo that.
    pub fn changes_of(&self, call: &str) -> Result<(Vec<FileChange>, bool), HistoryError> {
        Ok(Journal::open_back_to(&self.steps(), self.roots()?, call)?.changes_of(call)?)
    }

    /// Returns the bytes freed and those kept.
    pub fn trim(&self, limits: Limits) -> Result<(u64, u64), HistoryError> {
        if !self.steps().exists() {
            return Ok((0, 0));
        }
        let note =
            |time: u64| self.update(|description| description.dropped_until = description.dropped_until.max(time));
        let mut unnoted = None;
        let sizes = Journal::trim(&self.steps(), limits, |time| unnoted = note(time).err().map(|_| time))?;
        // On a full disk there is room for it only now.
        unnoted.map(note).transpose().map_err(self.failed()).map(|_| sizes)
    }

    /// Trims the journals of all other workspaces, each by its own limits. One that cannot be used is left alone.
    pub fn trim_others(&self) -> (u64, u64) {
        let folders = self.folder.parent().and_then(|all| fs::read_dir(all).ok()).into_iter().flatten().flatten();
        let trim = |folder: PathBuf| {
            let other = Self { folder, ..self.clone() };
            let Description { workspace, max_bytes, max_age_seconds, .. } = other.describe().ok()??;
            Self { workspace, ..other }.trim(Limits { max_bytes, max_age: Duration::from_secs(max_age_seconds) }).ok()
        };
        let sizes = folders.map(|entry| entry.path()).filter(|folder| *folder != self.folder).filter_map(trim);
        sizes.fold((0, 0), |(freed, kept), more| (freed + more.0, kept + more.1))
    }

    /// The whole name of a call that the user has named.
    pub fn full_name(&self, given: &str) -> String {
        let number = given.trim_start_matches('#');
        let last = number.parse::<u64>().ok().and_then(|_| audit::logs_of(&self.logs, &self.workspace).ok()?.pop());
        last.and_then(|(file, _)| Some(format!("{}:{number}", file.file_stem()?.to_str()?))).unwrap_or(given.to_owned())
    }

    /// The first step after a moment. `None` if nothing has changed since.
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
                let call = self.full_name(given);
                if let Some(first) = journal.steps().iter().find(|step| step.owner().call == call) {
                    return Ok(Some(first));
                }
                audit::time_of_call(&self.logs, &self.workspace, &call)
                    .ok_or_else(|| HistoryError::NoCall(given.clone()))?
            }
        };
        if self.describe().map_err(self.failed())?.is_some_and(|description| time <= description.dropped_until) {
            return Err(HistoryError::Dropped);
        }
        Ok(journal.steps().iter().find(|step| step.time() >= time))
    }

    /// From the workspace, if it lies there, and safe to print.
    pub fn show(&self, path: &Path) -> String {
        let relative = path.strip_prefix(&self.workspace).unwrap_or(path);
        vmtool_base::text::one_line(&if relative.as_os_str().is_empty() {
            ".".into()
        } else {
            relative.to_string_lossy()
        })
    }
}
