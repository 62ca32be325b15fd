//! Paths and what is at them, as they travel and as they are stored.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const MAX_PATH: usize = 4095;

/// A folder comes before what it holds.
pub type Listing = BTreeMap<Place, Entry>;

/// A path below the workspace, which cannot climb.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Place(PathBuf);

impl Place {
    pub fn new(path: PathBuf) -> Option<Self> {
        let bytes = path.as_os_str().as_bytes();
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        (bytes.len() <= MAX_PATH && bytes.split(|byte| *byte == b'/').all(is_name)).then_some(Self(path))
    }

    /// The outermost `.git` that it lies in.
    pub fn git_folder(&self) -> Option<Self> {
        self.ancestors().skip(1).filter(|folder| folder.ends_with(".git")).last().map(|folder| Self(folder.to_owned()))
    }

    pub fn is_git_object(&self) -> bool {
        self.git_folder().is_some() && self.iter().any(|part| part == "objects")
    }
}

impl std::ops::Deref for Place {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl TryFrom<String> for Place {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::new(decode(&text)).ok_or("a path does not lie below the workspace")
    }
}

impl From<Place> for String {
    fn from(place: Place) -> Self {
        encode(&place)
    }
}

/// A path need not be UTF-8.
pub fn encode(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

pub fn decode(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    Folder,
    /// With its target, encoded.
    Link(String),
    File {
        digest: String,
        executable: bool,
    },
    /// It is there, but takes no part. So it is neither replaced nor taken for deleted.
    Ignored,
    /// The same, for a reason that the user should hear.
    Withheld(String),
}

impl Entry {
    pub fn takes_part(&self) -> bool {
        !matches!(self, Self::Ignored | Self::Withheld(_))
    }

    pub fn why_withheld(&self) -> Option<String> {
        if let Self::Withheld(why) = self { Some(why.clone()) } else { None }
    }
}
