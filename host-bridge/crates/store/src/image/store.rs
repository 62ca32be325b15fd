//! The cache: a disk for each image, named by the digest of its config, and a record for each name that leads to one.
//!
//! That digest covers those of the unpacked layers, which are checked, so no image can pass for another.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_base::user::User;

use super::digest::Digest;
use super::{Image, Progress};

/// The folder's name is the version of all that it holds.
const FOLDER: &str = "images/1";
const RECORD: &str = "json";
const DISK: &str = "erofs";
/// Locked by the pull that is writing it.
const PARTIAL: &str = "partial";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub id: Digest,
    pub env: BTreeMap<String, String>,
    /// Of a local image, what changes when its file does.
    pub stamp: Option<String>,
    pub pulled: SystemTime,
}

pub struct Store(PathBuf);

impl Store {
    pub fn of(user: &User) -> Self {
        Self(user.cache().join(FOLDER))
    }

    fn path(&self, digest: &Digest, kind: &str) -> PathBuf {
        self.0.join(digest.hex()).with_extension(kind)
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.path(&Digest::of(name.as_bytes()), RECORD)
    }

    /// Held for moments only, so that no disk is swept away between its making and its record's.
    fn lock(&self) -> io::Result<File> {
        stored::lock_folder(&self.0).map_err(|error| {
            io::Error::other(format!(
                "cannot use {}: {error}; make it writable, or set XDG_CACHE_HOME",
                self.0.display()
            ))
        })
    }

    fn files(&self, kind: &str) -> impl Iterator<Item = PathBuf> {
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(move |path| path.extension().is_some_and(|extension| extension == kind))
    }

    pub(super) fn open(&self, name: &str) -> io::Result<Option<Image>> {
        let _lock = self.lock()?;
        let open = |record: Record| Some(Image { disk: File::open(self.path(&record.id, DISK)).ok()?, record });
        Ok(read_record(&self.record_path(name)).and_then(open))
    }

    /// By name, each with the bytes that its disk takes.
    pub fn list(&self) -> Vec<(Record, u64)> {
        let measure = |record: Record| Some((self.path(&record.id, DISK).metadata().ok()?.blocks() * 512, record));
        let mut images: Vec<_> = self
            .files(RECORD)
            .filter_map(|path| measure(read_record(&path)?))
            .map(|(bytes, record)| (record, bytes))
            .collect();
        images.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        images
    }

    /// `build` fills an empty file, unless the image is here already or another pull brings it meanwhile.
    pub(super) fn add(
        &self,
        record: Record,
        progress: &Progress<'_>,
        build: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<Image> {
        let (path, partial_path) = (self.path(&record.id, DISK), self.path(&record.id, PARTIAL));
        let partial = loop {
            let lock = self.lock()?;
            if path.exists() {
                return self.enter(record);
            }
            self.sweep_locked();
            let partial = File::options().read(true).write(true).create(true).truncate(false).open(&partial_path)?;
            // The sweep has removed any that no pull holds, so one that can be locked is new, or has just failed.
            if partial.try_lock().is_ok() {
                break partial;
            }
            drop(lock);
            progress.begin("waiting for another pull of this image", 0);
            partial.lock()?;
        };
        let built = partial.set_len(0).and_then(|()| build(&partial)).and_then(|()| partial.sync_all());
        let _lock = self.lock()?;
        built.inspect_err(|_| fs::remove_file(&partial_path).unwrap_or_default())?;
        partial.set_permissions(Permissions::from_mode(0o400))?;
        fs::rename(partial_path, path)?;
        self.enter(record)
    }

    /// Needs the lock.
    fn enter(&self, record: Record) -> io::Result<Image> {
        let path = self.record_path(&record.name);
        fs::write(path.with_extension(PARTIAL), serde_json::to_vec(&record)?)?;
        fs::rename(path.with_extension(PARTIAL), path)?;
        self.sweep_locked();
        Ok(Image { disk: File::open(self.path(&record.id, DISK))?, record })
    }

    /// Returns the bytes freed. A VM that has the disk keeps it until it ends.
    pub fn remove(&self, name: &str) -> io::Result<u64> {
        let _lock = self.lock()?;
        fs::remove_file(self.record_path(name))?;
        Ok(self.sweep_locked())
    }

    /// Removes what interrupted pulls have left, and disks that have no name. Returns the bytes freed.
    pub fn sweep(&self) -> io::Result<u64> {
        if self.0.exists() { self.lock().map(|_lock| self.sweep_locked()) } else { Ok(0) }
    }

    fn sweep_locked(&self) -> u64 {
        let named: Vec<_> =
            self.files(RECORD).filter_map(|path| Some(self.path(&read_record(&path)?.id, DISK))).collect();
        let abandoned = self.files(PARTIAL).filter(|path| File::open(path).is_ok_and(|file| file.try_lock().is_ok()));
        let remove =
            |path: PathBuf| path.metadata().and_then(|stat| fs::remove_file(path).map(|()| stat.blocks() * 512)).ok();
        self.files(DISK).filter(|disk| !named.contains(disk)).chain(abandoned).filter_map(remove).sum()
    }
}

fn read_record(path: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
