//! A workspace's paths and what is at each, in the form in which they are sent and stored.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use vmtool_share_fs::git_index;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const MAX_PATH: usize = 4095;

/// The state of each path in a workspace. A folder comes before what it holds.
pub type Listing = BTreeMap<RelativePath, FileState>;

/// A path below the workspace. It has no `..`, so it cannot lead out.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RelativePath(PathBuf);

impl RelativePath {
    /// Returns `None` unless `path` is relative, is not too long, and consists of plain names.
    pub fn new(path: PathBuf) -> Option<Self> {
        let bytes = path.as_os_str().as_bytes();
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        (bytes.len() <= MAX_PATH && bytes.split(|byte| *byte == b'/').all(is_name)).then_some(Self(path))
    }

    /// Returns the outermost `.git` folder that this path lies in.
    pub fn git_folder(&self) -> Option<Self> {
        self.ancestors().skip(1).filter(|folder| folder.ends_with(".git")).last().map(|folder| Self(folder.to_owned()))
    }

    /// Returns whether other files of git refer to this one by its hash, so that it has to arrive before them.
    pub fn is_git_object(&self) -> bool {
        self.git_folder().is_some() && (self.iter().any(|part| part == "objects") || git_index::is_shared(self))
    }
}

impl std::ops::Deref for RelativePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl TryFrom<String> for RelativePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::new(decode(&text)).ok_or("a path does not lie below the workspace")
    }
}

impl From<RelativePath> for String {
    fn from(path: RelativePath) -> Self {
        encode(&path)
    }
}

/// Percent-encodes a path, since JSON can hold only UTF-8 and a path need not be that.
pub fn encode(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

/// Reverses [`encode`].
pub fn decode(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

/// Tells whether two files have the same content.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContentId {
    /// The SHA-256 of the file or, for an ordinary git index, of what it stages.
    pub digest: String,
    /// The digest of what a split or SHA-256 index stages. It is a field of its own, since an older remote end and the
    /// stored records know such an index only by its bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<String>,
}

impl PartialEq for ContentId {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest || (self.staged.is_some() && self.staged == other.staged)
    }
}

/// What is at a path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FileState {
    Folder,
    /// A symlink, with its encoded target.
    Link(String),
    File {
        #[serde(flatten)]
        content: ContentId,
        executable: bool,
    },
    /// Something is there, but is left out of the transfer. It is neither replaced nor taken for deleted.
    Ignored,
    /// Like `Ignored`, but for a reason that the user should hear, such as that it is a secret.
    Withheld(String),
}

impl FileState {
    /// Whether it can be sent.
    pub fn is_transferable(&self) -> bool {
        !matches!(self, Self::Ignored | Self::Withheld(_))
    }

    pub fn why_withheld(&self) -> Option<String> {
        if let Self::Withheld(why) = self { Some(why.clone()) } else { None }
    }
}
