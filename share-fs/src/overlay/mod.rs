//! The copy-on-write layer. An overlay takes the changes to a *lower* folder, which it never writes.
//!
//! Its *view* is the lower folder as it is now, with the overlay's changes on top. An overlay's folder holds:
//!
//! - `files/`, the *upper* tree, with each file that has been created or changed, at its path in the view.
//! - `log`, which says which lower files are deleted or moved, and what each was when it was first changed.
//! - `bases/`, the content that changed text files had then, by its SHA-256.
//! - `snapshots/`, the git folders that a fork has taken over.
//! - `tmp/` and `generation`, which only processes that have the overlay open use.
//!
//! Each change takes effect with one system call, and the steps before it leave the view as it is. So a kill leaves the
//! view as it was either before or after the change.
//!
//! The VMM can write all of this, so it is as untrusted as the guest.

mod bases;
mod changes;
mod copy_up;
mod edits;
mod held;
mod log;
mod record;
mod repositories;
mod state;
mod trees;
mod view;
mod views;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vmtool_trace::OrTrace;

pub use changes::{Change, Changes, Move, Repository};
pub use record::{Base, FileInfo};
pub(crate) use state::join;
pub(crate) use trees::Listed;
pub(crate) use view::Entry;
pub(crate) use views::Views;

use crate::host::{self, BirthTime, ProcFds};
use crate::{Result, files};
use log::Log;
use record::Record;
use state::State;

const FILES: &str = "files";
const BASES: &str = "bases";
const SNAPSHOTS: &str = "snapshots";
const TEMPORARY: &str = "tmp";
const GENERATION: &str = "generation";

/// Where an overlay is stored, and what it is for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OverlaySpec {
    /// The overlay's folder.
    pub folder: PathBuf,
    /// Which changes it takes.
    pub kind: OverlayKind,
}

/// Which changes an overlay takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OverlayKind {
    /// All changes.
    Fork,
    /// All changes, and the lower folder is itself a git folder.
    ForkOfGitFolder,
    /// The changes that the guard holds for the user's review.
    Held,
}

impl OverlaySpec {
    /// Returns the path under which a workspace's journal records the changes that a [`OverlayKind::Held`] overlay takes.
    pub fn journal_root(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    /// Returns whether the overlay takes all changes, so that the lower folder is only read.
    pub fn is_fork(&self) -> bool {
        self.kind != OverlayKind::Held
    }
}

/// An open overlay. Its clones share one lock.
#[derive(Clone)]
pub struct Overlay(Arc<OpenOverlay>);

struct OpenOverlay {
    spec: OverlaySpec,
    lower_path: PathBuf,
    lower: OwnedFd,
    /// The overlay's folder. Its exclusive lock is held during each change.
    folder: File,
    /// The upper tree. Its shared lock shows that the overlay is in use.
    upper: File,
    bases: File,
    snapshots: File,
    temporary: File,
    /// A counter that each process raises after it has made changes, which tells the others to look for them.
    generation: File,
    proc_fds: ProcFds,
    birth_time: BirthTime,
    memory: Mutex<Memory>,
}

/// What this process knows about an overlay.
#[derive(Default)]
struct Memory {
    log: Log,
    state: State,
    /// How many [`OverlayLock`]s exist.
    locks: usize,
    generation: u64,
    /// Whether this process has made changes since it last raised the generation.
    has_own_changes: bool,
    has_foreign_changes: bool,
    /// Whether the view is known to equal the lower folder.
    is_empty: bool,
}

/// Keeps other processes from changing an overlay until it is dropped.
pub struct OverlayLock(Overlay);

impl Drop for OverlayLock {
    fn drop(&mut self) {
        let mut memory = self.0.memory();
        memory.locks -= 1;
        if memory.locks == 0 {
            self.0.0.folder.unlock().ok_or_trace("unlock an overlay");
        }
    }
}

impl Drop for OpenOverlay {
    /// Unlocks explicitly, since a child process that another thread is starting may have a copy of the descriptor.
    fn drop(&mut self) {
        self.upper.unlock().ok_or_trace("release an overlay");
    }
}

/// Opens the folder `name` in `parent`, and creates it if it is missing.
fn open_subfolder(parent: &File, name: &str) -> Result<File> {
    match fs::mkdirat(parent, name, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno),
    }
    Ok(fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Opens the regular file `name` in `parent` for reading and writing, and creates it if it is missing.
fn open_own_file(parent: &File, name: &str) -> Result<File> {
    let flags = OFlags::CREATE | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = fs::openat(parent, name, flags, Mode::RUSR | Mode::WUSR)?;
    if host::stat(&file)?.identity.kind() == fs::FileType::RegularFile { Ok(file.into()) } else { Err(Errno::INVAL) }
}

impl Overlay {
    /// Creates an empty overlay in `folder`, unless there is one. The folder's parent must exist.
    pub fn create(folder: &Path) -> io::Result<()> {
        match fs::mkdir(folder, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let folder = File::open(folder)?;
        for name in [FILES, BASES, SNAPSHOTS, TEMPORARY] {
            open_subfolder(&folder, name)?;
        }
        open_own_file(&folder, GENERATION)?;
        folder.lock()?;
        let created = Log::create(&folder);
        folder.unlock().and(created)
    }

    /// Opens an overlay over the folder `lower`. It counts as in use until it is dropped.
    pub fn open(lower: &Path, spec: &OverlaySpec) -> io::Result<Self> {
        Self::open_with(lower, spec, BirthTime::Ignore)
    }

    pub(crate) fn open_with(lower: &Path, spec: &OverlaySpec, birth_time: BirthTime) -> io::Result<Self> {
        let folder = File::open(&spec.folder)?;
        let upper = open_subfolder(&folder, FILES)?;
        upper.lock_shared()?;
        let overlay = Self(Arc::new(OpenOverlay {
            spec: spec.clone(),
            lower_path: lower.to_owned(),
            lower: fs::open(lower, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?,
            bases: open_subfolder(&folder, BASES)?,
            snapshots: open_subfolder(&folder, SNAPSHOTS)?,
            temporary: open_subfolder(&folder, TEMPORARY)?,
            generation: open_own_file(&folder, GENERATION)?,
            upper,
            folder,
            proc_fds: ProcFds::open()?,
            birth_time,
            memory: Mutex::default(),
        }));
        let _lock = overlay.lock()?;
        // Temporary files are used only under the lock, so these are what a killed process has left.
        overlay.clear_folder(overlay.0.temporary.as_fd())?;
        overlay.drop_outdated_indexes()?;
        overlay.note_whether_empty()?;
        overlay.memory().has_foreign_changes = false;
        Ok(overlay)
    }

    /// Returns whether any process has the overlay in `folder` open.
    pub fn is_in_use(folder: &Path) -> bool {
        Self::lock_out_users(folder).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
    }

    fn lock_out_users(folder: &Path) -> io::Result<File> {
        let upper = open_subfolder(&File::open(folder)?, FILES)?;
        match upper.try_lock() {
            Ok(()) => Ok(upper),
            Err(std::fs::TryLockError::WouldBlock) => Err(io::ErrorKind::ResourceBusy.into()),
            Err(std::fs::TryLockError::Error(error)) => Err(error),
        }
    }

    /// Deletes the overlay in `folder`. Fails with [`io::ErrorKind::ResourceBusy`] while it is in use.
    pub fn remove(folder: &Path) -> io::Result<()> {
        let _lock = Self::lock_out_users(folder)?;
        trees::clear(&ProcFds::open()?, File::open(folder)?.as_fd())?;
        std::fs::remove_dir(folder)
    }

    /// Copies the overlay to the new folder `to`.
    pub fn duplicate(&self, to: &Path) -> io::Result<()> {
        let _lock = self.lock()?;
        fs::mkdir(to, Mode::RWXU)?;
        let copy = File::open(to)?;
        // The overlay never changes a base or a snapshot, so two overlays can share them.
        let choose = |path: &Path| match path.iter().next().and_then(|top| top.to_str()) {
            Some(BASES | SNAPSHOTS) => trees::Action::Link,
            Some(TEMPORARY | GENERATION) => trees::Action::Skip,
            _ => trees::Action::Copy,
        };
        trees::copy(&self.0.proc_fds, self.0.folder.as_fd(), copy.as_fd(), trees::Source::Overlay, choose)?;
        Ok(fs::syncfs(&copy)?)
    }

    /// Waits until no other process is changing the overlay, and loads what they have changed. It can be nested.
    pub fn lock(&self) -> io::Result<OverlayLock> {
        let mut memory = self.memory();
        if memory.locks > 0 {
            memory.locks += 1;
            return Ok(OverlayLock(self.clone()));
        }
        self.0.folder.lock()?;
        memory.locks = 1;
        drop(memory);
        let lock = OverlayLock(self.clone());
        self.catch_up()?;
        self.finish_interrupted_rename()?;
        Ok(lock)
    }

    /// Like [`Self::lock`], for a change.
    pub(crate) fn lock_for_change(&self) -> Result<OverlayLock> {
        let lock = self.lock().map_err(files::errno_of)?;
        self.note_own_change();
        Ok(lock)
    }

    /// Notes that this process is changing the overlay, so that [`Self::publish`] tells the others.
    pub(crate) fn note_own_change(&self) {
        let mut memory = self.memory();
        memory.has_own_changes = true;
        memory.is_empty = false;
    }

    fn catch_up(&self) -> io::Result<()> {
        let generation = self.read_generation()?;
        let memory = &mut *self.memory();
        let has_new_records = memory.log.read_new(&self.0.folder, &mut memory.state).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot read {}: {error}", self.0.spec.folder.join(log::NAME).display()),
            )
        })?;
        if std::mem::replace(&mut memory.generation, generation) != generation || has_new_records {
            memory.has_foreign_changes = true;
            memory.is_empty = false;
        }
        Ok(())
    }

    fn read_generation(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        // The file is empty until the first change.
        self.0.generation.read_at(&mut bytes, 0).map(|_| u64::from_le_bytes(bytes))
    }

    /// Tells the other processes that use the overlay to look for this one's changes, if it has made any.
    pub(crate) fn publish(&self) -> io::Result<()> {
        if !self.memory().has_own_changes {
            return Ok(());
        }
        let _lock = self.lock()?;
        let mut memory = self.memory();
        let next = memory.generation.wrapping_add(1);
        self.0.generation.write_all_at(&next.to_le_bytes(), 0)?;
        memory.generation = next;
        memory.has_own_changes = false;
        Ok(())
    }

    /// Returns whether this process has begun a change since it last published its changes.
    pub(crate) fn has_own_changes(&self) -> bool {
        self.memory().has_own_changes
    }

    /// Returns whether another process has changed the overlay since the last time.
    pub(crate) fn take_foreign_changes(&self) -> io::Result<bool> {
        if self.read_generation()? != self.memory().generation {
            let _lock = self.lock()?;
            self.note_whether_empty()?;
        }
        Ok(std::mem::take(&mut self.memory().has_foreign_changes))
    }

    /// Returns whether the view is known to equal the lower folder.
    pub(crate) fn is_empty(&self) -> bool {
        self.memory().is_empty
    }

    fn note_whether_empty(&self) -> Result<()> {
        let has_no_files = trees::names(&self.0.proc_fds, self.0.upper.as_fd())?.is_empty();
        let mut memory = self.memory();
        memory.is_empty = has_no_files && memory.state.is_empty();
        Ok(())
    }

    /// Returns where the overlay is stored, and what it is for.
    pub fn spec(&self) -> &OverlaySpec {
        &self.0.spec
    }

    /// Returns the path under which a journal records the changes that the overlay takes.
    pub(crate) fn journal_root(&self) -> PathBuf {
        if self.0.spec.is_fork() { self.0.lower_path.clone() } else { self.0.spec.journal_root() }
    }

    /// Returns the root of the upper tree.
    pub(crate) fn upper_root(&self) -> &File {
        &self.0.upper
    }

    /// Makes the deletions and moves so far survive a power cut.
    pub(crate) fn sync_log(&self) -> Result<()> {
        self.log_file()?.map_or(Ok(()), fs::fdatasync)
    }

    /// Returns the file that [`Self::sync_log`] syncs.
    pub(crate) fn log_file(&self) -> Result<Option<File>> {
        self.memory().log.duplicate_file()
    }

    /// Returns the folder in which copies are made before they are moved into place.
    pub(crate) fn temporary_folder(&self) -> &File {
        &self.0.temporary
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `record` to the log and to the state. The caller must hold the lock.
    fn append(&self, record: Record) -> Result<()> {
        let memory = &mut *self.memory();
        memory.log.append(&record)?;
        memory.state.apply(record);
        Ok(())
    }

    fn clear_folder(&self, folder: std::os::fd::BorrowedFd<'_>) -> Result<()> {
        trees::clear(&self.0.proc_fds, folder)
    }
}
