//! The changes that the guard checks.
//!
//! Paths are absolute, and only their last component can be a symlink.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::host::Stat;

/// A change that the guest asks for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Edit<'a> {
    /// Creates a file, folder or symlink. `target` is empty unless it is a symlink.
    Create {
        path: &'a Path,
        kind: FileType,
        target: &'a OsStr,
    },
    Remove(&'a Path),
    Rename {
        from: &'a Path,
        to: &'a Path,
        is_exchange: bool,
    },
    Link {
        from: &'a Path,
        to: &'a Path,
    },
    /// Changes an existing file. For a deleted file, `path` is where it was.
    Modify {
        path: &'a Path,
        stat: &'a Stat,
        how: Modification<'a>,
    },
}

/// How an existing file is changed.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Modification<'a> {
    /// Changes the owner or the times, and the mode if one is given.
    Attributes(Option<u32>),
    /// Truncates or extends the file to this size.
    Resize(u64),
    /// Writes these bytes. Without an offset, it appends them.
    Write { offset: Option<u64>, bytes: &'a [u8] },
    /// Changes the content in a way that the guard does not see.
    UnknownContent,
}

/// A path that an edit brings into existence. Moving a folder makes one for each file below it.
pub(super) struct NewName {
    /// The file's current path, or `None` if the file is new.
    pub from: Option<PathBuf>,
    pub to: PathBuf,
    pub kind: FileType,
    pub inode: u64,
}

impl<'a> Edit<'a> {
    /// Returns the path that the edit changes and then, for a rename or a link, its source.
    pub(super) fn paths(&self) -> impl Iterator<Item = &'a Path> + use<'a> {
        match *self {
            Self::Create { path, .. } | Self::Remove(path) | Self::Modify { path, .. } => [Some(path), None],
            Self::Rename { from, to, .. } | Self::Link { from, to } => [Some(to), Some(from)],
        }
        .into_iter()
        .flatten()
    }

    /// Returns the path that this edit would make unreadable to its owner.
    /// The guard could then not see what it has to protect there.
    pub(super) fn made_unreadable(&self) -> Option<&'a Path> {
        let Self::Modify { path, stat, how: Modification::Attributes(Some(mode)) } = *self else { return None };
        let needed = libc::S_IRUSR | if stat.identity.is_folder() { libc::S_IXUSR } else { 0 };
        (stat.mode & needed & !mode != 0).then_some(path)
    }
}
