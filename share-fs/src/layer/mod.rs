//! Rules laid over a share. They see paths relative to the share, already resolved without symlinks.

mod view;

use std::ffi::OsString;
use std::path::Path;

use rustix::io::Errno;

pub use view::View;

/// A change that the guest asks for.
#[derive(Debug, Clone, Copy)]
pub enum Operation<'a> {
    /// Make a new file, folder or link.
    Create(&'a Path),
    /// Change the content or attributes of an existing one.
    Modify(&'a Path),
    /// Delete a name.
    Remove(&'a Path),
    /// Move the first path to the second, or exchange them.
    Rename(&'a Path, &'a Path),
    /// Give the file at the first path the second as another name.
    Link(&'a Path, &'a Path),
}

/// One rule of a share. Every layer must agree before anything is shown or changed.
pub trait Layer: Send {
    /// Whether the entry at `path`, whose type and permissions are `mode`, exists for the guest.
    fn shows(&self, _path: &Path, _mode: u32) -> bool {
        true
    }

    /// The only names that `folder` can show, if they are known without reading it.
    fn fixed_listing(&self, _folder: &Path) -> Option<Vec<OsString>> {
        None
    }

    /// Whether it refuses every change.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Called before `operation` is carried out; an error refuses it.
    fn permits(&self, operation: Operation<'_>) -> Result<(), Errno>;
}

/// Refuses every change.
pub struct ReadOnly;

impl Layer for ReadOnly {
    fn is_read_only(&self) -> bool {
        true
    }

    fn permits(&self, _operation: Operation<'_>) -> Result<(), Errno> {
        Err(Errno::ROFS)
    }
}
