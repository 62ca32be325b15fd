//! The journal's stored format.
//!
//! A journal is a folder of numbered steps.
//! Each step is a folder with the changes of one call, up to the next step's start:
//!
//! - `records` has a [`Heading`] and then [`Record`]s, one on each line.
//! - Numbered files hold saved content.
//! - `end` has one line, a [`StepEnd`].
//!
//! Each step has its own version.
//! Version 1 has no checksums, no count of records, no extended attributes and no values of refs.
//!
//! Users keep their journals, so any change of the format needs a new version, unless it only adds an optional field.

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::host::{Stat, Timestamp};
pub use crate::os_text::OsText;

/// The version that new steps are written in.
pub const VERSION: u32 = 2;
/// The names of a step's two fixed files.
pub const RECORDS: &str = "records";
pub const END: &str = "end";

/// A file's extended attributes, as names and values.
pub type Xattrs = Vec<(OsText, OsText)>;

/// Returns the name of a step's folder.
pub fn step_name(number: u64) -> String {
    format!("{number:010}")
}

/// The call that changes belong to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The call's id, as `SESSION:NUMBER`.
    pub call: String,
    /// A description of the call, to show to the user.
    pub label: String,
}

/// The first line of a step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heading {
    pub version: u32,
    #[serde(flatten)]
    pub owner: Owner,
    /// How many earlier steps the same call has.
    pub part: u32,
    /// When the step began, in milliseconds since 1970.
    pub time: u64,
    /// For an undo, the first and the last step that it takes back.
    pub undoes: Option<(u64, u64)>,
}

/// The summary that completes a step. It is missing if the writer was killed or is still writing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StepEnd {
    /// The space that the step takes.
    pub bytes: u64,
    /// How many lines follow the heading.
    pub records: Option<u64>,
    /// The call's id, which identifies the step if its heading is damaged.
    pub call: Option<String>,
    /// False for an undo that failed half-way.
    pub finished: bool,
}

/// One change, or a note about the outcome of earlier ones.
///
/// Each record except `After`, `Restamped` and `Restored` is written before its change is made, and is removed again if
/// the change fails. Paths are the host's at that moment.
///
/// A *run* is the series of changes to one file from a record with a `run` number up to that file's next such record.
/// Only its start is recorded, and `After` gives its result.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    /// A file, folder or symlink is created.
    Created {
        path: OsText,
        run: u64,
        folder: bool,
        /// In an undo, the inode number of the file that it recreates. Earlier records know the file by that number.
        #[serde(rename = "was", default, skip_serializing_if = "Option::is_none")]
        original_inode: Option<u64>,
    },
    /// `path` becomes a hard link to `from`.
    Linked { from: OsText, path: OsText },
    /// A name is removed.
    Removed {
        path: OsText,
        saved: SavedState,
        /// The effect on git's refs, if the file was a loose ref or `packed-refs`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        refs: Option<Vec<GitUpdate>>,
    },
    /// A file is moved, which may replace another, or two are exchanged.
    Renamed {
        from: OsText,
        to: OsText,
        moved: FileState,
        replaced: Option<SavedState>,
        exchange: bool,
        /// The effect on what is staged, if `to` is git's index. Version 1 may lack it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        staged: Option<Staged>,
        /// The effect on git's refs, if `to` is a loose ref or `packed-refs`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        refs: Option<Vec<GitUpdate>>,
    },
    /// A file's content or attributes change.
    /// There is no path if it is written through a descriptor and none of its remaining names is known.
    Changed { path: Option<OsText>, run: u64, saved: SavedState },
    /// A folder's entries are about to change, and with them its modification time.
    Entered { path: OsText, run: u64, before: FileState },
    /// The state that a run has led to so far. Any other state found later is someone else's change.
    After { run: u64, state: FileState },
    /// One of our changes has moved a file's change time, but has not touched its content.
    Restamped { state: FileState },
    /// What an undo's changes to the files of a git folder have done to its refs and its index.
    /// These end an undo's step.
    Restored { git_dir: OsText, updates: Vec<GitUpdate> },
    /// The call has exceeded its budget, and its further changes are not recorded.
    Abandoned,
}

/// A change of a ref's value, or of the digest of what an index stages.
/// A missing value means that there is no such ref.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GitUpdate {
    /// The path of the ref or the index, relative to the git folder.
    pub name: OsText,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// Digests of what an index stages before and after a change. They tell real staging from git's own refreshing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Staged {
    pub before: Option<String>,
    pub after: String,
}

/// What is kept of a file from before a change.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedState {
    pub state: FileState,
    pub content: SavedContent,
    /// The checksum of the first `state.size` bytes of a [`SavedContent::File`], as `files::checksum` defines it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crc: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub xattrs: Option<Xattrs>,
}

/// Where a file's earlier content is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SavedContent {
    /// The file has no content, or an earlier record of this step has the content that matters.
    None,
    /// The content is still the start of the file itself.
    Intact,
    /// The content is in the step's file with this number.
    File(u64),
    /// The file is a symlink with this target.
    Target(OsText),
    /// The file is an overlay's lower file, which still exists. This is its origin, joined to the path of the view.
    Lower(OsText),
    /// The content was too large, or could not be read.
    Lost,
}

/// How a [`FileState`] is stored: mode with type, owner, group, size, links, modification time, change time and inode.
type FileStateTuple = (u32, u32, u32, u64, u32, Timestamp, Timestamp, u64);

/// A file's attributes, as the journal records them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "FileStateTuple", into = "FileStateTuple")]
pub struct FileState {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub links: u32,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub inode: u64,
}

impl FileState {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// Compares the attributes that a restored copy can share with its original. A folder's size and time are ignored,
    /// since they only reflect its entries.
    pub fn looks_like(&self, other: &Self) -> bool {
        self.mode == other.mode && (self.is_folder() || self.has_content_of(other))
    }

    /// Returns whether the type, size and modification time are equal, which suggests equal content.
    pub fn has_content_of(&self, other: &Self) -> bool {
        (self.kind(), self.size, self.mtime) == (other.kind(), other.size, other.mtime)
    }
}

impl From<&Stat> for FileState {
    fn from(Stat { identity, stamp, mode, uid, gid, links, .. }: &Stat) -> Self {
        (*mode, *uid, *gid, stamp.size, *links, stamp.mtime, stamp.ctime, identity.inode).into()
    }
}

impl From<FileStateTuple> for FileState {
    fn from((mode, uid, gid, size, links, mtime, ctime, inode): FileStateTuple) -> Self {
        Self { mode, uid, gid, size, links, mtime, ctime, inode }
    }
}

impl From<FileState> for FileStateTuple {
    fn from(FileState { mode, uid, gid, size, links, mtime, ctime, inode }: FileState) -> Self {
        (mode, uid, gid, size, links, mtime, ctime, inode)
    }
}
