//! Each workspace's forks in vmtool's state folder.
//!
//! A fork's folder holds the manifest `fork.json`, the overlays that take the guest's writes, the records of its merges
//! and its undo journal. The VMM can write only the overlays and the journal's steps.

mod folders;
mod head;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_base::user::{User, canonical_so_far};
pub use vmtool_settings::ForkName;
use vmtool_settings::Settings;
use vmtool_settings::git_layout::{self, GitLayout};
use vmtool_share_fs::overlay::{Overlay, OverlayKind, OverlaySpec};

use crate::journal::{self, JournalStore};
use folders::{GIT_OVERLAY, OVERLAY, Temporary};

const VERSION: u32 = 1;
const MANIFEST_FILE: &str = "fork.json";
const MERGES: &str = "merges";

/// Why a fork cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ForkError {
    #[error("there is no fork {0} of {workspace}; 'vmtool fork list' shows its forks", workspace = .1.display())]
    Missing(ForkName, PathBuf),
    #[error("there is already a fork {0}; choose another name, or remove it with 'vmtool fork rm {0}'")]
    Exists(ForkName),
    #[error("the fork {0} is in use; end its sessions first ('vmtool status' lists them)")]
    InUse(ForkName),
    #[error("cannot create the fork {0} in {folder}; make room there, or set XDG_STATE_HOME", folder = .1.display())]
    Create(ForkName, PathBuf, #[source] io::Error),
    #[error("cannot read the fork {0} in {folder}; upgrade vmtool if a later version made it, or else repair or remove it", folder = .1.display())]
    Unreadable(ForkName, PathBuf, #[source] io::Error),
    #[error("cannot use {}", .0.display())]
    Io(PathBuf, #[source] io::Error),
}

/// The content of `fork.json`. These files outlive a release, so a change of format needs a new [`VERSION`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ForkManifest {
    version: u32,
    workspace: PathBuf,
    /// Seconds and nanoseconds since 1970.
    created: (i64, u32),
    start_commit: Option<String>,
}

/// A fork that exists. One that [`ForkStore::open`] has returned cannot be removed until it and its clones are dropped.
#[derive(Clone, Debug)]
pub struct Fork {
    pub name: ForkName,
    pub workspace: PathBuf,
    pub folder: PathBuf,
    /// When it parted from the workspace, in seconds and nanoseconds since 1970. A copy has the time of its original.
    pub created: (i64, u32),
    /// The commit that the workspace was at then.
    pub start_commit: Option<String>,
    /// The repository, if the workspace is a linked worktree or a submodule.
    git_folder: Option<PathBuf>,
    /// A shared lock on `folder`.
    _lease: Option<Arc<File>>,
}

impl Fork {
    /// The overlay that takes the writes to the workspace.
    pub fn overlay(&self) -> OverlaySpec {
        workspace_overlay(&self.folder)
    }

    /// For a linked worktree or a submodule, its repository and the overlay that takes the writes to that.
    pub fn git_overlay(&self) -> Option<(PathBuf, OverlaySpec)> {
        Some((self.git_folder.clone()?, git_overlay(&self.folder)))
    }

    /// All of its overlays, each with its lower folder.
    pub fn overlays(&self) -> Vec<(PathBuf, OverlaySpec)> {
        [(self.workspace.clone(), self.overlay())].into_iter().chain(self.git_overlay()).collect()
    }

    /// The folder for the records of its merges, which no guest can write.
    pub fn merges_folder(&self) -> PathBuf {
        self.folder.join(MERGES)
    }

    /// The journal of the calls that have run in it.
    pub fn journal(&self, user: &User) -> JournalStore {
        JournalStore::of_fork(user, &self.workspace, &self.name, &self.folder, self.overlays())
    }

    /// The space that it takes, with its journal.
    pub fn disk_usage(&self) -> u64 {
        folders::disk_usage(&self.folder)
    }
}

fn workspace_overlay(fork_folder: &Path) -> OverlaySpec {
    OverlaySpec { folder: fork_folder.join(OVERLAY), kind: OverlayKind::Fork }
}

fn git_overlay(fork_folder: &Path) -> OverlaySpec {
    OverlaySpec { folder: fork_folder.join(GIT_OVERLAY), kind: OverlayKind::ForkOfGitFolder }
}

/// Returns the journal that a session with these settings writes: its fork's, or else the workspace's. Neither has to
/// exist yet.
pub fn journal_for(settings: &Settings) -> JournalStore {
    let (user, workspace) = (settings.user(), settings.workspace());
    match settings.fork() {
        Some(name) => ForkStore::of(user, workspace).describe(name, (0, 0), None).journal(user),
        None => JournalStore::of(user, workspace),
    }
}

/// The forks of one workspace.
pub struct ForkStore {
    folder: PathBuf,
    home: PathBuf,
    pub workspace: PathBuf,
}

impl ForkStore {
    /// Returns the store of the canonical path `workspace`, without creating anything.
    pub fn of(user: &User, workspace: &Path) -> Self {
        let folder = journal::forks_folder(user).join(stored::file_name_for(workspace));
        Self { folder, home: canonical_so_far(&user.home), workspace: workspace.to_owned() }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the store of each workspace that has a readable fork.
    pub fn all(user: &User) -> Vec<Self> {
        let subfolders = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let workspace_in = |folder: PathBuf| subfolders(&folder).find_map(|fork| read_manifest(&fork).ok()?);
        let manifests = subfolders(&journal::forks_folder(user)).filter_map(workspace_in);
        manifests.map(|manifest| Self::of(user, &manifest.workspace)).collect()
    }

    /// Deletes what interrupted creations and removals have left for any workspace, and returns the bytes freed.
    pub fn sweep_all(user: &User) -> u64 {
        let stores = fs::read_dir(journal::forks_folder(user)).into_iter().flatten().flatten();
        stores.map(|entry| folders::sweep(&entry.path())).sum()
    }

    /// The folder of the fork `name`, which may not exist.
    pub fn folder_of(&self, name: &ForkName) -> PathBuf {
        self.folder.join(name.as_str())
    }

    /// Returns the names of all forks in order, including any that cannot be read.
    pub fn names(&self) -> Result<Vec<ForkName>, ForkError> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if is_missing(&error) => return Ok(Vec::new()),
            entries => entries.map_err(|error| ForkError::Io(self.folder.clone(), error))?,
        };
        let mut names: Vec<_> =
            entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// Returns all forks by name, each with why it cannot be read if it cannot. They do not count as in use.
    pub fn list(&self) -> Result<Vec<Result<Fork, ForkError>>, ForkError> {
        let forks = self.names()?.into_iter().map(|name| self.read(&name));
        Ok(forks.filter(|fork| !matches!(fork, Err(ForkError::Missing(..)))).collect())
    }

    /// Opens a fork that exists.
    pub fn open(&self, name: &ForkName) -> Result<Fork, ForkError> {
        let folder = self.folder_of(name);
        let lease = || loop {
            let opened = File::open(&folder)?;
            opened.lock_shared()?;
            // While we waited, the fork may have been removed, and another made in its place.
            if opened.metadata()?.ino() == folder.metadata()?.ino() {
                return Ok(opened);
            }
        };
        let lease = lease().map_err(|error| self.error_for(name, error))?;
        Ok(Fork { _lease: Some(lease.into()), ..self.read(name)? })
    }

    /// Opens a fork, and first creates it if it does not exist.
    pub fn open_or_create(&self, name: &ForkName) -> Result<Fork, ForkError> {
        match self.open(name) {
            Err(ForkError::Missing(..)) => match self.create(name, None) {
                Err(ForkError::Exists(_)) => self.open(name),
                created => created,
            },
            opened => opened,
        }
    }

    /// Creates a fork: without changes, or with those that `original` has now.
    pub fn create(&self, name: &ForkName, original: Option<&Fork>) -> Result<Fork, ForkError> {
        let folder = self.folder_of(name);
        let build = || {
            let temporary = Temporary::new(&self.folder)?;
            self.fill(&temporary.path, original)?;
            // This fails if the fork exists, because its folder is never empty.
            fs::rename(&temporary.path, &folder)
        };
        if folder.exists() {
            return Err(ForkError::Exists(name.clone()));
        }
        match build() {
            Ok(()) => self.open(name),
            Err(_) if folder.exists() => Err(ForkError::Exists(name.clone())),
            Err(error) => Err(ForkError::Create(name.clone(), self.folder.clone(), error)),
        }
    }

    /// Whether a session, a VM or another command has the fork open.
    pub fn is_in_use(&self, name: &ForkName) -> Result<bool, ForkError> {
        Ok(self.lock_if_unused(name)?.is_none())
    }

    /// Deletes a fork that is not in use, even one that cannot be read.
    pub fn remove(&self, name: &ForkName) -> Result<(), ForkError> {
        let _lock = self.lock_if_unused(name)?.ok_or_else(|| ForkError::InUse(name.clone()))?;
        let retired = folders::retire(&self.folder_of(name)).map_err(|error| self.error_for(name, error))?;
        folders::delete(&retired).map_err(|error| ForkError::Io(retired, error))?;
        folders::sweep(&self.folder);
        Ok(())
    }

    fn lock_if_unused(&self, name: &ForkName) -> Result<Option<File>, ForkError> {
        folders::lock_if_unused(&self.folder_of(name)).map_err(|error| self.error_for(name, error))
    }

    /// Writes all parts of a new fork into the empty `folder`.
    fn fill(&self, folder: &Path, original: Option<&Fork>) -> io::Result<()> {
        let (created, start_commit) = match original {
            Some(original) => {
                copy_changes(original, folder)?;
                (original.created, original.start_commit.clone())
            }
            None => {
                let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                let head_folder = git_layout::head_folder(&self.workspace, &self.home);
                let start_commit = head_folder.and_then(|folder| head::commit_in(&folder));
                ((now.as_secs().cast_signed(), now.subsec_nanos()), start_commit)
            }
        };
        Overlay::create(&folder.join(OVERLAY))?;
        Overlay::create(&folder.join(GIT_OVERLAY))?;
        stored::make_private_folder(&folder.join(MERGES))?;
        let manifest = ForkManifest { version: VERSION, workspace: self.workspace.clone(), created, start_commit };
        stored::write_atomically(&folder.join(MANIFEST_FILE), serde_json::to_string_pretty(&manifest)? + "\n")
    }

    fn read(&self, name: &ForkName) -> Result<Fork, ForkError> {
        let folder = self.folder_of(name);
        match read_manifest(&folder) {
            Ok(Some(manifest)) => Ok(self.describe(name, manifest.created, manifest.start_commit)),
            Ok(None) if !folder.exists() => Err(ForkError::Missing(name.clone(), self.workspace.clone())),
            Ok(None) => Err(ForkError::Unreadable(name.clone(), folder, io::Error::other("it has no fork.json"))),
            Err(error) => Err(ForkError::Unreadable(name.clone(), folder, error)),
        }
    }

    fn describe(&self, name: &ForkName, created: (i64, u32), start_commit: Option<String>) -> Fork {
        // This is not stored, so that a fork follows a repository that the user has moved.
        let git_folder = match git_layout::detect(&self.workspace, &self.home) {
            GitLayout::Linked { git_folder, .. } => Some(git_folder),
            _ => None,
        };
        let (workspace, folder) = (self.workspace.clone(), self.folder_of(name));
        Fork { name: name.clone(), workspace, folder, created, start_commit, git_folder, _lease: None }
    }

    fn error_for(&self, name: &ForkName, error: io::Error) -> ForkError {
        if is_missing(&error) {
            ForkError::Missing(name.clone(), self.workspace.clone())
        } else {
            ForkError::Io(self.folder_of(name), error)
        }
    }
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

fn read_manifest(fork_folder: &Path) -> io::Result<Option<ForkManifest>> {
    stored::read_versioned(&fork_folder.join(MANIFEST_FILE), VERSION)
}

/// Copies a fork's overlays and the records of its merges into `folder`. Its VMs' writes wait meanwhile.
fn copy_changes(original: &Fork, folder: &Path) -> io::Result<()> {
    let files = Overlay::open(&original.workspace, &original.overlay())?;
    let _lock = files.lock()?;
    if let Some((git_folder, spec)) = original.git_overlay() {
        Overlay::open(&git_folder, &spec)?.duplicate(&folder.join(GIT_OVERLAY))?;
    }
    files.duplicate(&folder.join(OVERLAY))?;
    match folders::copy_tree(&original.merges_folder(), &folder.join(MERGES)) {
        Err(_) if !original.merges_folder().exists() => Ok(()),
        copied => copied,
    }
}
