//! The image cache. It has a disk for each image, named by the digest of the image's config, and a record for each name
//! under which an image was pulled.
//!
//! The config lists the digests of the uncompressed layers, and those are verified, so one image cannot pass for
//! another.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_base::user::User;
use vmtool_trace::OrTrace;

use super::digest::Digest;
use super::{Image, Progress};

/// The cache's folder. Its last component is the version of the format of everything in it.
const FOLDER: &str = "images/1";
const RECORD_EXTENSION: &str = "json";
const DISK_EXTENSION: &str = "erofs";
/// The extension of a file that is still being written. A partial disk is locked by the pull that writes it.
const PARTIAL_EXTENSION: &str = "partial";

/// The stored link from an image's name to its disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImageRecord {
    /// The canonical name under which the image was pulled.
    pub name: String,
    /// The digest of the image's config, which also names its disk.
    pub id: Digest,
    /// The variables that the image's config sets.
    pub env: BTreeMap<String, String>,
    /// The `config` object of the image's config, which holds the defaults for its containers. An earlier release's
    /// record has none.
    #[serde(default)]
    pub run_config: Option<serde_json::Value>,
    /// For a local image, a text that changes when its file does.
    pub stamp: Option<String>,
    pub pulled: SystemTime,
}

/// An image in the cache, as `vmtool image list` shows it.
pub struct CachedImage {
    pub record: ImageRecord,
    /// The space that the image's disk takes on the host.
    pub disk_bytes: u64,
}

/// A user's image cache.
pub struct ImageStore {
    folder: PathBuf,
}

impl ImageStore {
    pub fn of(user: &User) -> Self {
        Self { folder: user.cache().join(FOLDER) }
    }

    /// Returns the cached images, sorted by name.
    pub fn list(&self) -> Vec<CachedImage> {
        let with_size = |record: ImageRecord| {
            let stat = self.path(&record.id, DISK_EXTENSION).metadata().ok()?;
            Some(CachedImage { record, disk_bytes: stat.blocks() * 512 })
        };
        let mut images: Vec<_> = self.records().filter_map(with_size).collect();
        images.sort_by(|a, b| a.record.name.cmp(&b.record.name));
        images
    }

    /// Removes a name, and its disk unless another name refers to it. Returns the bytes freed. A running VM can go on
    /// using the disk.
    pub fn remove(&self, name: &str) -> io::Result<u64> {
        let _lock = self.lock()?;
        fs::remove_file(self.record_path(name))?;
        Ok(self.sweep_locked())
    }

    /// Removes the files that interrupted pulls have left, and the disks that no name refers to. Returns the bytes
    /// freed.
    pub fn sweep(&self) -> io::Result<u64> {
        if !self.folder.exists() {
            return Ok(0);
        }
        let _lock = self.lock()?;
        Ok(self.sweep_locked())
    }

    /// Opens the image with this canonical name, if it is cached.
    pub(super) fn open(&self, name: &str) -> io::Result<Option<Image>> {
        let _lock = self.lock()?;
        let Some(record) = read_record(&self.record_path(name)) else { return Ok(None) };
        let disk = File::open(self.path(&record.id, DISK_EXTENSION)).ok();
        Ok(disk.map(|disk| Image { record, disk }))
    }

    /// Adds an image to the cache. `build` is called to write its disk to an empty file, unless the disk is cached
    /// already or a concurrent pull provides it.
    pub(super) fn add(
        &self,
        record: ImageRecord,
        progress: &Progress<'_>,
        build: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<Image> {
        let disk_path = self.path(&record.id, DISK_EXTENSION);
        let partial_path = self.path(&record.id, PARTIAL_EXTENSION);
        let partial = loop {
            let lock = self.lock()?;
            if disk_path.exists() {
                return self.commit_record(record);
            }
            self.sweep_locked();
            let partial = File::options().read(true).write(true).create(true).truncate(false).open(&partial_path)?;
            // The sweep has removed every partial file that no pull holds. So if this one can be locked, it is new, or
            // its pull has only just failed.
            if partial.try_lock().is_ok() {
                break partial;
            }
            drop(lock);
            progress.begin_stage("waiting for another pull of this image", 0);
            partial.lock()?;
        };
        let built = partial.set_len(0).and_then(|()| build(&partial)).and_then(|()| partial.sync_all());
        let _lock = self.lock()?;
        if let Err(error) = built {
            fs::remove_file(&partial_path).ok_or_trace("remove the image's partial disk");
            return Err(error);
        }
        partial.set_permissions(Permissions::from_mode(0o400))?;
        fs::rename(partial_path, disk_path)?;
        self.commit_record(record)
    }

    /// Stores the record of a disk that exists, and opens the disk. The caller must hold the lock.
    fn commit_record(&self, record: ImageRecord) -> io::Result<Image> {
        let path = self.record_path(&record.name);
        fs::write(path.with_extension(PARTIAL_EXTENSION), serde_json::to_vec(&record)?)?;
        fs::rename(path.with_extension(PARTIAL_EXTENSION), path)?;
        // The name may have referred to another disk.
        self.sweep_locked();
        Ok(Image { disk: File::open(self.path(&record.id, DISK_EXTENSION))?, record })
    }

    /// Like [`Self::sweep`], for a caller that holds the lock.
    fn sweep_locked(&self) -> u64 {
        let in_use: Vec<_> = self.records().map(|record| self.path(&record.id, DISK_EXTENSION)).collect();
        let unused = self.files(DISK_EXTENSION).filter(|disk| !in_use.contains(disk));
        let abandoned =
            self.files(PARTIAL_EXTENSION).filter(|path| File::open(path).is_ok_and(|file| file.try_lock().is_ok()));
        let mut freed_bytes = 0;
        for path in unused.chain(abandoned) {
            let Ok(stat) = path.metadata() else { continue };
            if fs::remove_file(path).ok_or_trace("remove an unused file from the image cache").is_some() {
                freed_bytes += stat.blocks() * 512;
            }
        }
        freed_bytes
    }

    /// Locks the cache, so that a sweep cannot remove a new disk before its record is written. The lock is held only
    /// briefly, and never during a download.
    fn lock(&self) -> io::Result<File> {
        stored::lock_folder(&self.folder).map_err(|error| {
            io::Error::other(format!(
                "cannot use {}: {error}; make it writable, or set XDG_CACHE_HOME",
                self.folder.display()
            ))
        })
    }

    fn path(&self, digest: &Digest, extension: &str) -> PathBuf {
        self.folder.join(digest.hex()).with_extension(extension)
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.path(&Digest::of(name.as_bytes()), RECORD_EXTENSION)
    }

    fn files(&self, extension: &str) -> impl Iterator<Item = PathBuf> {
        let paths = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(move |path| path.extension().is_some_and(|found| found == extension))
    }

    /// Returns every record that can be read.
    fn records(&self) -> impl Iterator<Item = ImageRecord> {
        self.files(RECORD_EXTENSION).filter_map(|path| read_record(&path))
    }
}

fn read_record(path: &Path) -> Option<ImageRecord> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
