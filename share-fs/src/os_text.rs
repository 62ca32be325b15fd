//! Stores paths in JSON, although they need not be UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A path or another string of bytes. It is stored as a JSON string if it is UTF-8, and otherwise as an array of bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "OsTextRepr", into = "OsTextRepr")]
pub struct OsText(pub PathBuf);

/// How an [`OsText`] is stored.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum OsTextRepr {
    String(String),
    Bytes(Vec<u8>),
}

impl From<&Path> for OsText {
    fn from(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl From<OsTextRepr> for OsText {
    fn from(stored: OsTextRepr) -> Self {
        match stored {
            OsTextRepr::String(text) => Self(text.into()),
            OsTextRepr::Bytes(bytes) => Self(OsString::from_vec(bytes).into()),
        }
    }
}

impl From<OsText> for OsTextRepr {
    fn from(OsText(path): OsText) -> Self {
        path.into_os_string().into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::String)
    }
}
