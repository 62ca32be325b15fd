//! The disks that outlive a VM. The guest has written them, so the host never looks inside.
//!
//! A disk's lock goes with its descriptor, which the VMM and QEMU hold. So it lasts exactly as long as anyone can write.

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
use vmtool_settings::config::DiskName;

pub use marker::DirtyMarker;

use crate::disk::{self, DiskError};
use crate::image::Image;

/// It covers the folders that the guest's agent has on the disk, too.
const VERSION: u64 = 1;
const MANIFEST: &str = "disk.json";
const DISK: &str = "disk.ext4";
/// A disk that is being made or deleted. No disk has this name.
const PARTIAL: &str = ".partial";
/// For a VM that has just been killed to let go.
const PATIENCE: Duration = Duration::from_secs(2);
const HOST_TOOLS: &str = "host tools";

#[derive(Debug, thiserror::Error)]
pub enum KeptError {
    #[error("cannot use the disk in {}; make room there and make it writable, or set XDG_DATA_HOME", .0.display())]
    Io(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Format(#[from] DiskError),
    #[error("the disk {0} is version {1}, and this vmtool reads {VERSION}; upgrade vmtool")]
    Newer(DiskName, u64),
    #[error("{} is missing or damaged; restore it, or delete the disk with 'vmtool disk reset {}'", .1.display(), .0)]
    Damaged(DiskName, PathBuf),
    #[error(
        "the disk {0} was made on {1}, and would not fit {2}; choose another name, or delete it with 'vmtool disk reset {0}'"
    )]
    OtherRoot(DiskName, String, String),
    #[error("there is no disk {0}; 'vmtool disk list' shows those that there are")]
    Unknown(DiskName),
    #[error("the disk {0} is in use; end its VM first ('vmtool status' lists the sessions)")]
    InUse(DiskName),
}

/// What lies beneath a disk's changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Root {
    /// An image's, or `host tools`.
    pub name: String,
    /// The image's id, or the host's distribution.
    version: String,
}

impl Root {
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

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    version: u64,
    created: String,
    /// The one that it was made on.
    root: Root,
    last_root_version: String,
}

/// Programs read this: fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    pub name: String,
    /// These two are null if the disk cannot be used.
    pub root: Option<Root>,
    created: Option<String>,
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub in_use: bool,
}

pub struct Store(PathBuf);

impl Store {
    pub fn of(user: &User) -> Self {
        Self(user.data().join("disks"))
    }

    fn folder(&self, name: &DiskName) -> PathBuf {
        self.0.join(name.to_string())
    }

    /// Runs `work` while no disk is being made or deleted.
    fn locked<T>(&self, name: &DiskName, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, KeptError> {
        let run = || {
            let _lock = stored::lock_folder(&self.0)?;
            fs::remove_dir_all(self.0.join(PARTIAL)).ok();
            work(&self.folder(name))
        };
        run().map_err(|error| KeptError::Io(self.folder(name), error))
    }

    fn manifest(&self, name: &DiskName) -> Result<Manifest, KeptError> {
        let path = self.folder(name).join(MANIFEST);
        let json: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap_or_default()).unwrap_or_default();
        match json["version"].as_u64() {
            Some(newer) if newer > VERSION => Err(KeptError::Newer(name.clone(), newer)),
            _ => serde_json::from_value(json).map_err(|_| KeptError::Damaged(name.clone(), path)),
        }
    }

    /// `None` if a VM has it. One that is flushing it is waited for. `prepare` runs before each try.
    fn hold(&self, name: &DiskName, prepare: impl Fn(&Path) -> io::Result<()>) -> Result<Option<File>, KeptError> {
        let start = Instant::now();
        let mut deadline = start + PATIENCE;
        loop {
            if DirtyMarker::is_flushing(&self.folder(name)) && start.elapsed() < shutdown::DEADLINE {
                deadline = Instant::now() + PATIENCE;
            }
            let held = self.locked(name, |folder| {
                prepare(folder)?;
                let disk = File::options().read(true).write(true).open(folder.join(DISK))?;
                match disk.try_lock() {
                    Err(fs::TryLockError::WouldBlock) => Ok(None),
                    other => Ok(other.map(|()| Some(disk))?),
                }
            });
            match held {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(50)),
                Err(KeptError::Io(folder, error)) if error.kind() == io::ErrorKind::NotFound && folder.exists() => {
                    return Err(KeptError::Damaged(name.clone(), folder.join(DISK)));
                }
                other => return other,
            }
        }
    }

    /// The disk for a VM, made if it is new. `None`, with a notice, if another VM has it.
    pub fn take(
        &self,
        name: &DiskName,
        root: Root,
        settings: &BaseSettings,
        notify: &dyn Fn(&str),
    ) -> Result<Option<File>, KeptError> {
        let formatter = disk::formatter(settings)?;
        let create = |folder: &Path| {
            let partial = self.0.join(PARTIAL);
            make_private_folder(&partial)?;
            disk::format(&formatter, &File::create_new(partial.join(DISK))?, settings.disk(), true)?;
            let created = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            write_manifest(
                &partial,
                &Manifest { version: VERSION, created, root: root.clone(), last_root_version: root.version.clone() },
            )?;
            fs::rename(partial, folder)
        };
        let disk = self.hold(name, |folder| if folder.exists() { Ok(()) } else { create(folder) })?;
        let manifest = self.manifest(name)?;
        let is_unchanged = manifest.last_root_version == root.version;
        if manifest.root.name != root.name && !is_unchanged {
            return Err(KeptError::OtherRoot(name.clone(), manifest.root.name, root.name));
        }
        if disk.is_some() && DirtyMarker::exists_in(&self.folder(name)) {
            notify(&format!(
                "the last VM with the disk {name} ended without flushing it. Files that it had written and not synced, above all in its last seconds, may be missing or incomplete; check them, and repeat any install that was running"
            ));
        }
        if disk.is_none() {
            notify(&format!(
                "another VM has the disk {name}, so this one gets a throw-away disk and keeps nothing; 'vmtool shell --session ID' joins a live one"
            ));
        } else if !is_unchanged {
            notify(&format!(
                "{} has changed since the disk {name} was last used. What the disk holds still lies on top; if that misbehaves, run 'vmtool disk reset {name}'",
                root.name
            ));
            self.locked(name, |folder| {
                write_manifest(folder, &Manifest { last_root_version: root.version, ..manifest })
            })?;
        }
        Ok(disk)
    }

    /// Must be called once a VM has taken the disk, before it runs any command.
    pub fn mark_dirty(&self, name: &DiskName) -> Result<DirtyMarker, KeptError> {
        DirtyMarker::create(&self.folder(name)).map_err(|error| KeptError::Io(self.folder(name), error))
    }

    pub fn list(&self) -> Vec<Listing> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<DiskName> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        let describe = |name: DiskName| {
            let disk = File::open(self.folder(&name).join(DISK)).ok();
            let (size_bytes, used_bytes) = disk
                .as_ref()
                .and_then(|disk| disk.metadata().ok())
                .map_or((0, 0), |stat| (stat.len(), stat.blocks() * 512));
            let (root, created) = self.manifest(&name).ok().map(|manifest| (manifest.root, manifest.created)).unzip();
            let in_use = disk.is_some_and(|disk| disk.try_lock_shared().is_err());
            Listing { name: name.to_string(), root, created, size_bytes, used_bytes, in_use }
        };
        names.into_iter().map(describe).collect()
    }

    /// Also one that is damaged.
    pub fn hold_for_reset(&self, name: &DiskName) -> Result<File, KeptError> {
        if !self.folder(name).exists() {
            return Err(KeptError::Unknown(name.clone()));
        }
        let have_a_file = |folder: &Path| File::options().append(true).create(true).open(folder.join(DISK)).map(drop);
        self.hold(name, have_a_file)?.ok_or_else(|| KeptError::InUse(name.clone()))
    }

    pub fn delete(&self, name: &DiskName, _held: File) -> Result<(), KeptError> {
        let partial = self.0.join(PARTIAL);
        self.locked(name, |folder| fs::rename(folder, &partial).and_then(|()| fs::remove_dir_all(&partial)))
    }
}

fn write_manifest(folder: &Path, manifest: &Manifest) -> io::Result<()> {
    stored::replace(&folder.join(MANIFEST), serde_json::to_vec_pretty(manifest)?)
}
