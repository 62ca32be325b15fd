//! Reads files that a guest could have written.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

/// Opens a regular file for reading. It follows no symlink anywhere in `path`, and never blocks on a FIFO.
pub fn open(path: &Path) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

/// Reads at most `limit` bytes from the start of a file that [`open`] accepts.
pub fn read_start(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    open(path)?.take(limit).read_to_end(&mut content).ok()?;
    Some(content)
}
