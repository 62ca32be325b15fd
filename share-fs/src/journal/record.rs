//! What is stored. Users keep journals, so a change of form takes a new version, unless it adds a field that
//! may be missing.
//!
//! A journal is a folder of numbered steps. Each holds the changes of one call, up to the next step's start:
//! `records` (a [`Heading`] and then [`Record`]s, a line each), numbered files of saved content, and `end` (one line).
//! Each step has its own version. Version 1 has no checksums, no count of records, no extended attributes and
//! no values of refs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::host::{Stat, Time};

pub const VERSION: u32 = 2;
pub const RECORDS: &str = "records";
pub const END: &str = "end";

/// A file's extended attributes, as names and values.
pub type Xattrs = Vec<(Text, Text)>;

pub fn step_name(number: u64) -> String {
    format!("{number:010}")
}

/// The call that changes belong to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// `SESSION:NUMBER`.
    pub call: String,
    /// What it was, for people.
    pub label: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heading {
    pub version: u32,
    #[serde(flatten)]
    pub owner: Owner,
    /// How many steps the call has had before.
    pub part: u32,
    /// In milliseconds since 1970.
    pub time: u64,
    /// For an undo, the first and the last step that it takes back.
    pub undoes: Option<(u64, u64)>,
}

/// Missing if the writer was killed, or still writes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct End {
    pub bytes: u64,
    /// How many lines follow the heading.
    pub records: Option<u64>,
    /// Names the step if its heading is damaged.
    pub call: Option<String>,
    /// False for an undo that failed half-way.
    pub finished: bool,
}

/// Each but `After`, `Restamped` and `Restored` is written before its change is made, and is taken out again if that fails.
/// Paths are the host's at that moment. A `run` numbers a file's changes from this record to its next.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    Created {
        path: Text,
        run: u64,
        folder: bool,
        /// In an undo, the inode of the file that it brings back, by which earlier records know that.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        was: Option<u64>,
    },
    Linked {
        from: Text,
        path: Text,
    },
    Removed {
        path: Text,
        saved: Saved,
        /// If it was a loose ref or `packed-refs`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        refs: Option<Vec<Update>>,
    },
    Renamed {
        from: Text,
        to: Text,
        moved: State,
        replaced: Option<Saved>,
        exchange: bool,
        /// If `to` is git's index. Version 1 may lack it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        staged: Option<Staged>,
        /// If `to` is a loose ref or `packed-refs`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        refs: Option<Vec<Update>>,
    },
    /// Without a path if it is written through a descriptor, and we know none of its remaining names.
    Changed {
        path: Option<Text>,
        run: u64,
        saved: Saved,
    },
    /// A folder's entries are about to change, and with them its time.
    Entered {
        path: Text,
        run: u64,
        before: State,
    },
    /// What a run has led to so far. Anything else found there later is the user's work.
    After {
        run: u64,
        state: State,
    },
    /// We have moved a file's change time, but not its content.
    Restamped {
        state: State,
    },
    /// Ends an undo: what its changes to the files of a git directory have done to the refs and the index.
    Restored {
        git_dir: Text,
        updates: Vec<Update>,
    },
    /// Too many records: the rest of the call has none.
    Abandoned,
}

/// A change of a ref's value, or of the digest of what an index stages. A missing value means that there is no such ref.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Update {
    /// From the git directory.
    pub name: Text,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// Digests of what an index stages, which tell the user's staging from git's own refreshing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Staged {
    pub before: Option<String>,
    pub after: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved {
    pub state: State,
    pub content: Content,
    /// Of the first `state.size` bytes of a [`Content::File`], as `files::checksum` defines it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crc: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub xattrs: Option<Xattrs>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// It has none, or an earlier record of this step has what counts.
    None,
    /// It is still the start of the file.
    Intact,
    /// In the step's file of this number.
    File(u64),
    /// A symlink's.
    Target(Text),
    /// It was too large, or could not be read.
    Lost,
}

/// Mode with type, owner, group, size, links, modification time, change time, inode.
type Fields = (u32, u32, u32, u64, u32, Time, Time, u64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Fields", into = "Fields")]
pub struct State {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub links: u32,
    pub modified: Time,
    pub changed: Time,
    pub inode: u64,
}

impl State {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// As far as a restored copy can be the same. A folder's size and time only tell of its entries.
    pub fn looks_like(&self, other: &Self) -> bool {
        self.mode == other.mode && (self.is_folder() || self.has_content_of(other))
    }

    pub fn has_content_of(&self, other: &Self) -> bool {
        (self.kind(), self.size, self.modified) == (other.kind(), other.size, other.modified)
    }
}

impl From<&Stat> for State {
    fn from(Stat { identity, stamp, mode, uid, gid, links, .. }: &Stat) -> Self {
        (*mode, *uid, *gid, stamp.size, *links, stamp.modified, stamp.changed, identity.inode).into()
    }
}

impl From<Fields> for State {
    fn from((mode, uid, gid, size, links, modified, changed, inode): Fields) -> Self {
        Self { mode, uid, gid, size, links, modified, changed, inode }
    }
}

impl From<State> for Fields {
    fn from(State { mode, uid, gid, size, links, modified, changed, inode }: State) -> Self {
        (mode, uid, gid, size, links, modified, changed, inode)
    }
}

/// A path or a value: a string if it is UTF-8, and else its bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Spelling", into = "Spelling")]
pub struct Text(pub PathBuf);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Spelling {
    String(String),
    Bytes(Vec<u8>),
}

impl From<&Path> for Text {
    fn from(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl From<Spelling> for Text {
    fn from(spelling: Spelling) -> Self {
        match spelling {
            Spelling::String(text) => Self(text.into()),
            Spelling::Bytes(bytes) => Self(OsString::from_vec(bytes).into()),
        }
    }
}

impl From<Text> for Spelling {
    fn from(Text(path): Text) -> Self {
        path.into_os_string().into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::String)
    }
}
