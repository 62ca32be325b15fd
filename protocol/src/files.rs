//! Operations on the guest's files, with exact bytes. They travel from a client to the bridge, and on to the agent.
//! Clients depend on the results: fields may only be added.

use serde::{Deserialize, Serialize};

use crate::error::ErrorKind;

/// What is done with a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileOperation {
    /// Sends a file's content.
    ReadFile,
    /// Replaces a file's content with the input, and creates the file and its folders if they are missing.
    WriteFile {
        /// The permissions to set.
        mode: Option<u32>,
    },
    /// Sends a folder's content as a tar archive.
    ReadFolder,
    /// Unpacks the input, a tar archive, into a folder, which is created if it is missing.
    WriteFolder,
    /// Describes what is at the path, without following a symlink there.
    Stat,
    /// Describes each entry of a folder.
    ListFolder,
    /// Creates a folder and its missing parents.
    MakeFolder,
    /// Removes a file, or a folder with all in it.
    Remove,
    /// Moves a file or a folder.
    Rename {
        /// The new path.
        to: String,
    },
}

impl FileOperation {
    /// Returns the name of its method.
    pub fn method(&self) -> &'static str {
        match self {
            Self::ReadFile => "readFile",
            Self::WriteFile { .. } => "writeFile",
            Self::ReadFolder => "readFolder",
            Self::WriteFolder => "writeFolder",
            Self::Stat => "stat",
            Self::ListFolder => "listFolder",
            Self::MakeFolder => "makeFolder",
            Self::Remove => "remove",
            Self::Rename { .. } => "rename",
        }
    }

    /// Returns the tool that it counts as for the policy.
    pub fn tool(&self) -> &'static str {
        match self {
            Self::ReadFile | Self::ReadFolder => "read",
            Self::Stat | Self::ListFolder => "ls",
            Self::WriteFile { .. } | Self::WriteFolder | Self::MakeFolder | Self::Remove | Self::Rename { .. } => {
                "write"
            }
        }
    }

    /// Whether it takes a stream of bytes.
    pub fn has_input(&self) -> bool {
        matches!(self, Self::WriteFile { .. } | Self::WriteFolder)
    }

    /// Whether it sends a stream of bytes.
    pub fn has_output(&self) -> bool {
        matches!(self, Self::ReadFile | Self::ReadFolder)
    }
}

/// One operation, as the agent gets it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileRequest {
    /// What to do.
    pub operation: FileOperation,
    /// An absolute guest path.
    pub path: String,
    /// The account whose permissions apply, if it is not that of the commands.
    pub user: Option<String>,
    /// The policy's regular expressions, which apply to each path below a folder too.
    pub denied_paths: Vec<String>,
    /// The host's vsock port of the operation's input or output, if it has either.
    pub port: Option<u32>,
}

/// What an operation has found or done.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FileResult {
    /// How many bytes of a file or an archive were read or written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// For `stat`, what is at the path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<Entry>,
    /// For `listFolder`, the entries, sorted by name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entries: Option<Vec<Entry>>,
    /// For `readFolder`, the first of the relative paths that could not be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<Vec<String>>,
}

/// Why an operation has failed, in the guest's words.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileFailure {
    /// What a program should make of it.
    pub kind: ErrorKind,
    /// The cause.
    pub message: String,
}

/// A name in a folder.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The last part of its path.
    pub name: String,
    /// What it is.
    #[serde(rename = "type")]
    pub kind: EntryKind,
    /// Its size in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When it was last modified, in seconds since 1970.
    pub modified: f64,
}

impl Entry {
    #[doc(hidden)]
    pub fn of(name: &std::ffi::OsStr, metadata: &std::fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let kind = match metadata.file_type() {
            kind if kind.is_file() => EntryKind::File,
            kind if kind.is_dir() => EntryKind::Folder,
            kind if kind.is_symlink() => EntryKind::Symlink,
            _ => EntryKind::Other,
        };
        let modified = metadata.mtime() as f64 + metadata.mtime_nsec() as f64 / 1e9;
        Self {
            name: name.to_string_lossy().into_owned(),
            kind,
            size: metadata.len(),
            mode: metadata.mode() & 0o7777,
            modified,
        }
    }
}

/// The type of an [`Entry`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symlink.
    Symlink,
    /// Anything else, such as a socket.
    #[serde(other)]
    Other,
}
