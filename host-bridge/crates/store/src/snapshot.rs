//! The cache of snapshots. Each file is named by a key, which covers all that the saved guest depends on.
//!
//! Any file here can be deleted at any time, at the cost of one cold boot.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use vmtool_base::user::User;
use vmtool_base::{stored, text};
use vmtool_trace::OrTrace;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// The most snapshots that are kept. Those that were used longest ago go first.
const MAX_SNAPSHOTS: usize = 6;
/// How long a snapshot is kept without being used.
const MAX_AGE: Duration = DAY.saturating_mul(14);
/// After this many failures with one key, no snapshot is made for it until [`RETRY_DELAY`] has passed.
const MAX_FAILURES: usize = 2;
const RETRY_DELAY: Duration = DAY;
const SNAPSHOT_EXTENSION: &str = "snapshot";
/// The extension of a file that has one line for each failure with its key.
const FAILURES_EXTENSION: &str = "failures";
/// The file that is being written. The name is fixed, so that the next maker replaces whatever a killed one has left.
const PARTIAL_FILE: &str = "partial";

/// The folder of snapshots.
pub struct SnapshotStore {
    pub folder: PathBuf,
}

impl SnapshotStore {
    pub fn of(user: &User) -> Self {
        Self { folder: user.cache().join("snapshots") }
    }

    /// Returns the place of the snapshot that depends on exactly what `key` describes.
    pub fn entry(&self, key: &str) -> SnapshotEntry {
        SnapshotEntry { folder: self.folder.clone(), name: stored::sha256_hex(key.as_bytes()) }
    }

    /// Returns the size of all snapshots.
    pub fn size(&self) -> u64 {
        list(&self.folder, SNAPSHOT_EXTENSION).iter().map(|file| file.size).sum()
    }

    /// Deletes the snapshots that have not been used for a day, and forgets all failures. Returns the bytes freed.
    pub fn sweep(&self) -> u64 {
        let mut freed = trim(&self.folder, SNAPSHOT_EXTENSION, MAX_SNAPSHOTS, DAY);
        freed += trim(&self.folder, FAILURES_EXTENSION, 0, DAY);
        if let Ok(folder) = File::open(&self.folder)
            && folder.try_lock().is_ok()
        {
            freed += remove(&self.folder.join(PARTIAL_FILE));
        }
        freed
    }
}

/// The place of one snapshot, which may not exist yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotEntry {
    folder: PathBuf,
    name: String,
}

impl SnapshotEntry {
    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(&self.name).with_extension(extension)
    }

    pub fn exists(&self) -> bool {
        self.path(SNAPSHOT_EXTENSION).exists()
    }

    /// Opens the snapshot if there is one, and notes that it has been used.
    pub fn open(&self) -> Option<File> {
        let file = File::open(self.path(SNAPSHOT_EXTENSION)).ok()?;
        file.set_modified(SystemTime::now()).ok_or_trace("note the use of a snapshot");
        Some(file)
    }

    pub fn remove(&self) {
        remove(&self.path(SNAPSHOT_EXTENSION));
    }

    /// Records that the snapshot could not be made or restored.
    pub fn record_failure(&self, reason: &str) {
        let path = self.path(FAILURES_EXTENSION);
        if self.recent_failures().is_empty() {
            remove(&path);
        }
        let line = text::excerpt(reason) + "\n";
        let file = File::options().append(true).create(true).open(path);
        file.and_then(|mut file| file.write_all(line.as_bytes())).ok_or_trace("record a snapshot's failure");
    }

    /// Returns the reasons of the failures that still count, oldest first.
    pub fn recent_failures(&self) -> Vec<String> {
        let path = self.path(FAILURES_EXTENSION);
        let is_recent = path.metadata().and_then(|stat| stat.modified()).is_ok_and(|time| age(time) < RETRY_DELAY);
        let lines = if is_recent { fs::read_to_string(path).unwrap_or_default() } else { String::new() };
        lines.lines().map(str::to_owned).collect()
    }

    /// Whether the snapshot has failed so often that it is not made for now.
    pub fn is_given_up(&self) -> bool {
        self.recent_failures().len() >= MAX_FAILURES
    }

    /// Takes the right to make a snapshot, which one process has at a time. Without `wait`, it returns `None` if another
    /// has it.
    pub fn lock(&self, wait: bool) -> io::Result<Option<SnapshotWriter<'_>>> {
        stored::make_private_folder(&self.folder)?;
        let lock = File::open(&self.folder)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) if wait => lock.lock()?,
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(Some(SnapshotWriter { entry: self, _lock: lock }))
    }
}

/// The right to make one snapshot.
pub struct SnapshotWriter<'e> {
    entry: &'e SnapshotEntry,
    _lock: File,
}

impl SnapshotWriter<'_> {
    /// Has `write` fill a new file, and makes that the snapshot. Old snapshots are deleted to make room.
    ///
    /// The file is not synced. If a power cut damages it, its checksums show that.
    pub fn create(self, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let folder = &self.entry.folder;
        trim(folder, SNAPSHOT_EXTENSION, MAX_SNAPSHOTS - 1, MAX_AGE);
        trim(folder, FAILURES_EXTENSION, MAX_SNAPSHOTS, RETRY_DELAY);
        let partial = folder.join(PARTIAL_FILE);
        let written = File::create(&partial).and_then(|file| write(&file));
        let result = written.and_then(|()| fs::rename(&partial, self.entry.path(SNAPSHOT_EXTENSION)));
        remove(&partial);
        result
    }
}

struct CachedFile {
    path: PathBuf,
    size: u64,
    age: Duration,
}

fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

/// Lists the files with this extension, newest first.
fn list(folder: &Path, extension: &str) -> Vec<CachedFile> {
    let describe = |entry: fs::DirEntry| {
        let stat = entry.metadata().ok()?;
        Some(CachedFile { path: entry.path(), size: stat.len(), age: age(stat.modified().ok()?) })
    };
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter_map(describe).collect();
    files.retain(|file| file.path.extension().is_some_and(|found| found == extension));
    files.sort_by_key(|file| file.age);
    files
}

/// Deletes the files with this extension, apart from the newest `keep` of those that are not too old. Returns their size.
fn trim(folder: &Path, extension: &str, keep: usize, max_age: Duration) -> u64 {
    let files = list(folder, extension).into_iter().enumerate();
    files.filter(|(rank, file)| *rank >= keep || file.age > max_age).map(|(_, file)| remove(&file.path)).sum()
}

/// Deletes a file if it exists, and returns its size.
fn remove(path: &Path) -> u64 {
    let Ok(stat) = path.symlink_metadata() else { return 0 };
    fs::remove_file(path).ok_or_trace("delete a file of the snapshot cache").map_or(0, |()| stat.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn new_store() -> (SnapshotStore, tempfile::TempDir) {
        let parent = tempfile::tempdir().unwrap();
        (SnapshotStore { folder: parent.path().join("snapshots") }, parent)
    }

    fn backdate(path: PathBuf, age: Duration) {
        File::open(path).unwrap().set_modified(SystemTime::now() - age).unwrap();
    }

    fn add(store: &SnapshotStore, key: &str, age: Duration) -> SnapshotEntry {
        let entry = store.entry(key);
        entry.lock(false).unwrap().unwrap().create(|mut file| file.write_all(b"guest")).unwrap();
        backdate(entry.path(SNAPSHOT_EXTENSION), age);
        entry
    }

    #[test]
    fn a_new_snapshot_replaces_the_one_that_was_used_longest_ago() {
        let (store, _parent) = new_store();
        let entries: Vec<_> = (1..=6).map(|hours| add(&store, &hours.to_string(), HOUR * hours)).collect();
        entries[5].open().unwrap();
        add(&store, "new", Duration::ZERO);
        let kept: Vec<_> = entries.iter().map(SnapshotEntry::exists).collect();
        assert_eq!(kept, [true, true, true, true, false, true]);
    }

    #[test]
    fn a_snapshot_that_is_not_used_expires() {
        let (store, _parent) = new_store();
        let old = add(&store, "old", MAX_AGE + HOUR);
        add(&store, "new", Duration::ZERO);
        assert!(!old.exists());
    }

    #[test]
    fn a_failed_write_leaves_no_file() {
        let (store, _parent) = new_store();
        let entry = store.entry("key");
        let full = entry.lock(false).unwrap().unwrap().create(|_| Err(io::ErrorKind::StorageFull.into()));
        assert!(full.is_err());
        assert_eq!(store.folder.read_dir().unwrap().count(), 0);
    }

    #[test]
    fn one_process_makes_a_snapshot_at_a_time_and_a_sweep_leaves_its_file() {
        let (store, _parent) = new_store();
        let entry = store.entry("key");
        let while_writing = |_: &File| {
            assert!(store.entry("other").lock(false).unwrap().is_none());
            store.sweep();
            Ok(())
        };
        entry.lock(false).unwrap().unwrap().create(while_writing).unwrap();
        assert!(entry.exists());
    }

    #[test]
    fn repeated_failures_stop_the_attempts_for_a_day() {
        let (store, _parent) = new_store();
        let entry = add(&store, "key", Duration::ZERO);
        entry.record_failure("first\nof two");
        assert!(!entry.is_given_up());
        entry.record_failure("second");
        assert!(entry.is_given_up());
        backdate(entry.path(FAILURES_EXTENSION), RETRY_DELAY + HOUR);
        entry.record_failure("third");
        assert_eq!(entry.recent_failures(), ["third"]);
    }
}
