//! The stored format of an overlay's log: a [`Heading`], and then one [`Record`] on each line, as JSON.
//!
//! An *origin* is the path that a file had in the lower folder when the overlay first saw it. It stays the same when the
//! folder above it is moved in the view.
//!
//! Users keep their forks, so any change of the format needs a new version, unless it only adds an optional field.

use std::path::{Component, Path};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::host::Stat;
use crate::os_text::OsText;

pub const VERSION: u64 = 1;

/// The first line of a log.
#[derive(Serialize, Deserialize)]
pub struct Heading {
    pub version: u64,
}

/// A file's attributes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    /// The permission bits and the type.
    pub mode: u32,
    /// The size in bytes.
    pub size: u64,
    /// The modification time, as seconds and nanoseconds since 1970.
    pub mtime: (i64, u32),
    /// The change time.
    pub ctime: (i64, u32),
    /// The inode number, which hard links of one file share.
    pub inode: u64,
}

impl FileInfo {
    /// Returns the file's type.
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    /// Returns whether the file is a folder.
    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }
}

impl From<&Stat> for FileInfo {
    fn from(Stat { identity, stamp, mode, .. }: &Stat) -> Self {
        Self { mode: *mode, size: stamp.size, mtime: stamp.mtime, ctime: stamp.ctime, inode: identity.inode }
    }
}

/// What a lower file was when the overlay first changed or deleted it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    /// Its attributes.
    pub info: FileInfo,
    /// The SHA-256 of a symlink's target, or of the content of a readable file of up to 8 MiB, in lower-case digits.
    pub sha256: Option<String>,
}

/// One change of the overlay's state.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Record {
    /// The file with this origin is about to be changed, replaced or deleted.
    Base { origin: OsText, base: Base },
    /// The file with this origin is not in its place in the view.
    Hide(OsText),
    /// It is in its place again.
    Reveal(OsText),
    /// Nothing at or below this origin is hidden or has a base.
    Forget(OsText),
    /// The folder at `path` in the view shows the lower folder with this origin.
    Redirect { path: OsText, origin: OsText },
    /// The upper file with the number `inode` is about to be renamed, which moves the redirects at and below it.
    /// Without `to`, it is about to be removed.
    Rename { from: OsText, to: Option<OsText>, exchange: bool, inode: u64 },
    /// Whether the last `Rename` was made. The redirects move only with this record.
    Renamed(bool),
    /// A merge moves the lower folder with this origin and inode number to `at`.
    Placed { origin: OsText, at: OsText, inode: u64 },
    /// The folder `snapshots/NUMBER` stands in for the git folder with this origin.
    Snapshot { origin: OsText, number: u64, time: (i64, u32) },
    /// The upper file at `path` is a git index that stages the same as the lower one with the attributes `lower`.
    /// Without those, it no longer is.
    Refreshed { path: OsText, lower: Option<FileInfo> },
}

impl Record {
    /// Returns whether none of its paths can leave the folder that it is relative to.
    pub fn is_valid(&self) -> bool {
        let is_plain = |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        let is_entry = |OsText(path): &OsText| is_plain(path) && path.file_name().is_some();
        match self {
            Self::Base { origin, base } => {
                let is_hash = |text: &String| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
                is_entry(origin) && base.sha256.as_ref().is_none_or(is_hash)
            }
            Self::Hide(path) | Self::Reveal(path) | Self::Refreshed { path, .. } => is_entry(path),
            Self::Forget(origin) | Self::Snapshot { origin, .. } => is_plain(&origin.0),
            Self::Rename { from, to, .. } => is_entry(from) && to.as_ref().is_none_or(is_entry),
            Self::Redirect { path: one, origin: other } | Self::Placed { origin: one, at: other, .. } => {
                is_entry(one) && is_entry(other)
            }
            Self::Renamed(_) => true,
        }
    }
}
