//! A change that the guest asks for. Paths are absolute, and no symlink leads to their last component.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::host::Stat;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Edit<'a> {
    /// `target` is a symlink's.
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
    /// For a deleted file, `path` is where it was.
    Modify {
        path: &'a Path,
        stat: &'a Stat,
        how: Modification<'a>,
    },
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Modification<'a> {
    /// Owner, times, and the mode if one is given.
    Attributes(Option<u32>),
    Resize(u64),
    /// With no offset, at the end.
    Write {
        offset: Option<u64>,
        bytes: &'a [u8],
    },
    /// Any change of the content.
    Unseen,
}

/// A name that an edit makes.
pub(super) struct Arrival {
    /// What gets the name, unless that is new.
    pub from: Option<PathBuf>,
    pub to: PathBuf,
    pub kind: FileType,
    pub inode: u64,
}

impl<'a> Edit<'a> {
    /// The path that ends up changed, and the one that it comes from.
    pub(super) fn paths(&self) -> impl Iterator<Item = &'a Path> + use<'a> {
        match *self {
            Self::Create { path, .. } | Self::Remove(path) | Self::Modify { path, .. } => [Some(path), None],
            Self::Rename { from, to, .. } | Self::Link { from, to } => [Some(to), Some(from)],
        }
        .into_iter()
        .flatten()
    }

    /// The file that this would close to its owner, and so to us, who could then not see what to guard behind it.
    pub(super) fn conceals(&self) -> Option<&'a Path> {
        let Self::Modify { path, stat, how: Modification::Attributes(Some(mode)) } = *self else { return None };
        let needed = libc::S_IRUSR | if stat.identity.is_folder() { libc::S_IXUSR } else { 0 };
        (stat.mode & needed & !mode != 0).then_some(path)
    }
}
