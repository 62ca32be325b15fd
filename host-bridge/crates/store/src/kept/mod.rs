//! Kept disks, which outlive a VM. The guest has written their content, so the host never looks inside.
//!
//! A disk's lock belongs to its file descriptor, which the VMM and QEMU hold. So the lock lasts exactly as long as any
//! process can write to the disk.

mod marker;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use vmtool_base::stored::make_private_folder;
use vmtool_base::user::User;
use vmtool_base::{shutdown, stored};
use vmtool_settings::BaseSettings;
use vmtool_settings::config::{DiskName, Size};
use vmtool_trace::OrTrace;

pub use marker::DirtyMarker;

use crate::disk::{self, DiskError, Ext4Journal};
use crate::image::Image;

/// The version of a kept disk's format. It covers both the manifest and the folders that the guest agent creates on the
/// disk.
const VERSION: u64 = 1;
const MANIFEST_FILE: &str = "disk.json";
const DISK_FILE: &str = "disk.ext4";
/// The folder of a disk that is being created or deleted. It is not a valid disk name.
const PARTIAL_FOLDER: &str = ".partial";
/// How long to wait for a disk's lock, which a VM that has just been killed may still hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// The name of the root of a VM that uses no image.
const HOST_TOOLS: &str = "host tools";

/// Why a kept disk cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum KeptDiskError {
    #[error("cannot use the disk in {}; make room there and make it writable, or set XDG_DATA_HOME", .0.display())]
    Io(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Format(#[from] DiskError),
    #[error("the disk {0} is version {1}, and this vmtool reads {VERSION}; upgrade vmtool")]
    NewerVersion(DiskName, u64),
    #[error("{} is missing or damaged; restore it, or delete the disk with 'vmtool disk reset {}'", .1.display(), .0)]
    Damaged(DiskName, PathBuf),
    #[error(
        "the disk {0} was created for a different guest system ({1}), and cannot be used with {2}; choose another name, or delete it with 'vmtool disk reset {0}'"
    )]
    DifferentRoot(DiskName, String, String),
    #[error("there is no disk {0}; 'vmtool disk list' lists the kept disks")]
    NotFound(DiskName),
    #[error("the disk {0} is in use; end its VM first ('vmtool status' lists the sessions)")]
    InUse(DiskName),
}

/// The read-only root on top of which a kept disk stores its changes: an image, or the host's tools.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BaseRoot {
    /// The image's name, or `host tools`.
    pub name: String,
    /// The image's id, or the name and version of the host's distribution.
    version: String,
}

impl BaseRoot {
    /// Describes the root of a VM that boots `image`, or the host's tools if there is none.
    pub fn of(image: Option<&Image>) -> Self {
        if let Some(Image { record, .. }) = image {
            return Self { name: record.name.clone(), version: record.id.to_string() };
        }
        let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let field =
            |name| release.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim_matches('"');
        Self { name: HOST_TOOLS.to_owned(), version: format!("{} {}", field("ID="), field("VERSION_ID=")) }
    }
}

/// The content of a kept disk's `disk.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    version: u64,
    created: String,
    /// The root that the disk was created for.
    root: BaseRoot,
    /// The version of the root with which the disk was last used.
    last_root_version: String,
}

/// A kept disk, as `vmtool disk list` shows it. Programs read its JSON, so fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptDiskInfo {
    pub name: String,
    /// The root that the disk was created for. This and `created` are null if the manifest cannot be used.
    pub root: Option<BaseRoot>,
    created: Option<String>,
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub in_use: bool,
}

/// All of a user's kept disks. Each has a folder with the disk's file, its manifest and perhaps a dirty marker.
pub struct KeptDiskStore {
    folder: PathBuf,
}

impl KeptDiskStore {
    pub fn of(user: &User) -> Self {
        Self { folder: user.data().join("disks") }
    }

    /// Opens and locks a disk for a VM that boots `root`, and creates the disk first if it is new.
    ///
    /// Returns `None` if another VM is using it. `notify` tells the user about that, about a disk that was not flushed,
    /// and about a root that has changed.
    pub fn acquire(
        &self,
        name: &DiskName,
        root: BaseRoot,
        settings: &BaseSettings,
        notify: &dyn Fn(&str),
    ) -> Result<Option<File>, KeptDiskError> {
        let mke2fs = disk::find_mke2fs(settings)?;
        let create_if_missing =
            |folder: &Path| if folder.exists() { Ok(()) } else { self.create(folder, &root, &mke2fs, settings.disk()) };
        let disk = self.lock_disk(name, create_if_missing)?;
        let manifest = self.read_manifest(name)?;
        let has_root_changed = manifest.last_root_version != root.version;
        // The same image under another name is still the same root.
        if has_root_changed && manifest.root.name != root.name {
            return Err(KeptDiskError::DifferentRoot(name.clone(), manifest.root.name, root.name));
        }
        let Some(disk) = disk else {
            notify(&format!(
                "another VM has the disk {name}, so this one gets a throw-away disk and keeps nothing; to join that VM, use 'vmtool shell --session ID'"
            ));
            return Ok(None);
        };
        if DirtyMarker::exists_in(&self.disk_folder(name)) {
            notify(&format!(
                "the last VM with the disk {name} ended without flushing it. Files that it had written and not synced, above all in its last seconds, may be missing or incomplete; check them, and repeat any install that was running"
            ));
        }
        if has_root_changed {
            notify(&format!(
                "{} has changed since the disk {name} was last used. Files on the disk still override the new system's; if that causes problems, run 'vmtool disk reset {name}'",
                root.name
            ));
            let updated = Manifest { last_root_version: root.version, ..manifest };
            self.with_store_lock(name, |folder| write_manifest(folder, &updated))?;
        }
        tracing::debug!(%name, "acquired the kept disk");
        Ok(Some(disk))
    }

    /// Creates the disk's dirty marker. Call this after a VM has acquired the disk, and before it runs any command.
    pub fn mark_dirty(&self, name: &DiskName) -> Result<DirtyMarker, KeptDiskError> {
        let folder = self.disk_folder(name);
        DirtyMarker::create(&folder).map_err(|error| KeptDiskError::Io(folder, error))
    }

    /// Describes every disk, sorted by name.
    pub fn list(&self) -> Vec<KeptDiskInfo> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut names: Vec<DiskName> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        names.iter().map(|name| self.describe(name)).collect()
    }

    /// Locks a disk so that it can be passed to [`Self::delete`]. This works for a damaged disk too.
    pub fn lock_for_deletion(&self, name: &DiskName) -> Result<File, KeptDiskError> {
        if !self.disk_folder(name).exists() {
            return Err(KeptDiskError::NotFound(name.clone()));
        }
        // If the disk's file is missing, an empty one is created to carry the lock.
        let touch = |folder: &Path| File::options().append(true).create(true).open(folder.join(DISK_FILE)).map(drop);
        self.lock_disk(name, touch)?.ok_or_else(|| KeptDiskError::InUse(name.clone()))
    }

    /// Deletes a disk, given the lock from [`Self::lock_for_deletion`].
    pub fn delete(&self, name: &DiskName, _lock: File) -> Result<(), KeptDiskError> {
        // The rename comes first, so that an interrupted deletion leaves no damaged disk.
        let partial = self.folder.join(PARTIAL_FOLDER);
        self.with_store_lock(name, |folder| fs::rename(folder, &partial).and_then(|()| fs::remove_dir_all(&partial)))
    }

    fn disk_folder(&self, name: &DiskName) -> PathBuf {
        self.folder.join(name.to_string())
    }

    /// Runs `work` on the disk's folder, while no other process can create or delete a disk.
    fn with_store_lock<T>(
        &self,
        name: &DiskName,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T, KeptDiskError> {
        let run = || {
            let _lock = stored::lock_folder(&self.folder)?;
            stored::remove_folder(&self.folder.join(PARTIAL_FOLDER)).ok_or_trace("remove an unfinished disk");
            work(&self.disk_folder(name))
        };
        run().map_err(|error| KeptDiskError::Io(self.disk_folder(name), error))
    }

    /// Creates a disk, which appears at `folder` only when it is complete. The caller must hold the store's lock.
    fn create(&self, folder: &Path, root: &BaseRoot, mke2fs: &Path, size: Size) -> io::Result<()> {
        tracing::debug!(?folder, %size, "creating a kept disk");
        let partial = self.folder.join(PARTIAL_FOLDER);
        make_private_folder(&partial)?;
        disk::format(mke2fs, &File::create_new(partial.join(DISK_FILE))?, size, Ext4Journal::Enabled)?;
        let manifest = Manifest {
            version: VERSION,
            created: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            root: root.clone(),
            last_root_version: root.version.clone(),
        };
        write_manifest(&partial, &manifest)?;
        fs::rename(partial, folder)
    }

    fn read_manifest(&self, name: &DiskName) -> Result<Manifest, KeptDiskError> {
        let path = self.disk_folder(name).join(MANIFEST_FILE);
        let json: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap_or_default()).unwrap_or_default();
        match json["version"].as_u64() {
            Some(newer) if newer > VERSION => Err(KeptDiskError::NewerVersion(name.clone(), newer)),
            _ => serde_json::from_value(json).map_err(|_| KeptDiskError::Damaged(name.clone(), path)),
        }
    }

    /// Opens and locks a disk's file. `prepare` runs on the disk's folder before each attempt.
    ///
    /// Returns `None` if a VM still has the disk after [`LOCK_TIMEOUT`]. A VM that is flushing the disk is waited for
    /// up to the shutdown deadline.
    fn lock_disk(
        &self,
        name: &DiskName,
        prepare: impl Fn(&Path) -> io::Result<()>,
    ) -> Result<Option<File>, KeptDiskError> {
        let start = Instant::now();
        let mut deadline = start + LOCK_TIMEOUT;
        loop {
            if DirtyMarker::is_flushing(&self.disk_folder(name)) && start.elapsed() < shutdown::DEADLINE {
                deadline = Instant::now() + LOCK_TIMEOUT;
            }
            let attempt = self.with_store_lock(name, |folder| {
                prepare(folder)?;
                let disk = File::options().read(true).write(true).open(folder.join(DISK_FILE))?;
                match disk.try_lock() {
                    Ok(()) => Ok(Some(disk)),
                    Err(fs::TryLockError::WouldBlock) => Ok(None),
                    Err(fs::TryLockError::Error(error)) => Err(error),
                }
            });
            match attempt {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(50)),
                Err(KeptDiskError::Io(folder, error)) if error.kind() == io::ErrorKind::NotFound && folder.exists() => {
                    return Err(KeptDiskError::Damaged(name.clone(), folder.join(DISK_FILE)));
                }
                other => return other,
            }
        }
    }

    fn describe(&self, name: &DiskName) -> KeptDiskInfo {
        let disk = File::open(self.disk_folder(name).join(DISK_FILE)).ok();
        let stat = disk.as_ref().and_then(|disk| disk.metadata().ok());
        let (root, created) = self.read_manifest(name).ok().map(|manifest| (manifest.root, manifest.created)).unzip();
        KeptDiskInfo {
            name: name.to_string(),
            root,
            created,
            size_bytes: stat.as_ref().map_or(0, |stat| stat.len()),
            used_bytes: stat.map_or(0, |stat| stat.blocks() * 512),
            in_use: disk.is_some_and(|disk| disk.try_lock_shared().is_err()),
        }
    }
}

fn write_manifest(folder: &Path, manifest: &Manifest) -> io::Result<()> {
    stored::write_atomically(&folder.join(MANIFEST_FILE), serde_json::to_vec_pretty(manifest)?)
}
