//! Layers restrict what a share shows and what may change in it.
//!
//! They see paths that are relative to the share and contain no symlinks.

mod content;
mod view;

use std::ffi::OsString;
use std::path::Path;

use rustix::io::Errno;

pub use content::{ContentFilter, ContentRules, FolderRule, Original};
pub use view::View;

/// A change that the guest asks for.
#[derive(Debug, Clone, Copy)]
pub enum Operation<'a> {
    /// Make a new file, folder or link.
    Create(&'a Path),
    /// Change the content or attributes of an existing file.
    Modify(&'a Path),
    /// Delete a name.
    Remove(&'a Path),
    /// Move the first path to the second, or exchange them.
    Rename(&'a Path, &'a Path),
    /// Make the second path a hard link to the file at the first.
    Link(&'a Path, &'a Path),
}

/// One restriction on a share. Every layer must agree before anything is shown or changed.
pub trait Layer: Send {
    /// Returns whether the file at `path`, whose type and permissions are `mode`, exists for the guest.
    fn shows(&self, _path: &Path, _mode: u32) -> bool {
        true
    }

    /// Returns false if nothing at `path` would be shown, whatever it is. The host is then not asked about it, which it
    /// might refuse.
    fn may_show(&self, _path: &Path) -> bool {
        true
    }

    /// Returns whether [`Self::shows`] is ever false. If so, a listing has to stat each entry, and leaves out those that it
    /// cannot.
    fn hides_files(&self) -> bool;

    /// Returns the only names that `folder` can show, if they are known without reading it.
    fn fixed_listing(&self, _folder: &Path) -> Option<Vec<OsString>> {
        None
    }

    /// Returns whether the layer refuses every change.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Tells the layer that the guest is making a symlink at `path`.
    fn note_symlink(&self, _path: &Path, _target: &Path) {}

    /// Checks `operation` before it is carried out. An error refuses it.
    fn permits(&self, operation: Operation<'_>) -> Result<(), Errno>;
}

/// A layer that refuses every change.
pub struct ReadOnly;

impl Layer for ReadOnly {
    fn hides_files(&self) -> bool {
        false
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn permits(&self, _operation: Operation<'_>) -> Result<(), Errno> {
        Err(Errno::ROFS)
    }
}
