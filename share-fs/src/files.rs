//! Copies and checksums files, and opens those whose modes deny access to their own owner.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::Errno;
use vmtool_trace::OrTrace;

use crate::host::{self, ProcFds};
use crate::os_text::OsText;

/// The most bytes that one system call copies.
const CHUNK: usize = 8 << 20;
/// The unit of the checksum. It is part of the journal's format.
const BLOCK: usize = 4096;
const BLOCKS_PER_READ: usize = 64;

/// Copies the first `length` bytes of `from` to the empty file `to`, keeping holes.
///
/// The blocks are shared (a reflink) if the file system can do that. `progress` is called after each chunk.
pub fn copy(from: &File, to: &File, length: u64, mut progress: impl FnMut()) -> io::Result<()> {
    let mut at = 0;
    while at < length {
        let end = match fs::seek(from, SeekFrom::Data(at)) {
            Ok(start) => {
                at = start;
                fs::seek(from, SeekFrom::Hole(start))?.min(length)
            }
            Err(Errno::NXIO) => break,
            Err(_) => length,
        };
        while at < end {
            let size = usize::try_from(end - at).map_or(CHUNK, |left| left.min(CHUNK));
            let copied = match fs::copy_file_range(from, Some(&mut at.clone()), to, Some(&mut at.clone()), size) {
                Ok(copied) => copied,
                Err(_) => {
                    let mut bytes = vec![0; size];
                    let count = from.read_at(&mut bytes, at)?;
                    to.write_all_at(&bytes[..count], at)?;
                    count
                }
            };
            // If nothing was copied, someone has truncated the file meanwhile.
            at = if copied == 0 { length } else { at + copied as u64 };
            progress();
        }
    }
    to.set_len(length)
}

/// Returns the CRC-32 of a file's first `length` bytes.
///
/// It covers each 4 KiB block that is not all zeros, preceded by its offset as eight little-endian bytes. So holes cost
/// nothing, and a copy that fills them has the same checksum.
pub fn checksum(file: &File, length: u64) -> io::Result<u32> {
    let at_most = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX).min(BLOCK * BLOCKS_PER_READ);
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = vec![0; at_most(length)];
    let mut at = 0;
    while at < length {
        at = match fs::seek(file, SeekFrom::Data(at)) {
            Ok(start) if start < length => start - start % BLOCK as u64,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(_) => at,
        };
        let bytes = &mut buffer[..at_most(length - at)];
        file.read_exact_at(bytes, at)?;
        for block in bytes.chunks(BLOCK) {
            if *block != [0; BLOCK][..block.len()] {
                hasher.update(&at.to_le_bytes());
                hasher.update(block);
            }
            at += block.len() as u64;
        }
    }
    Ok(hasher.finalize())
}

/// Adds permission bits to a file's mode, and restores the mode when it is dropped.
pub struct TemporaryAccess<'p> {
    proc_fds: &'p ProcFds,
    file: OwnedFd,
    mode: u32,
}

impl<'p> TemporaryAccess<'p> {
    /// Adds the bits `rights`. Returns `None` if the file has them already, or if its mode cannot be changed.
    pub fn new(proc_fds: &'p ProcFds, file: BorrowedFd<'_>, rights: u32) -> Option<Self> {
        let stat = host::stat(file).ok()?;
        if stat.mode & rights == rights || stat.identity.kind() == FileType::Symlink {
            return None;
        }
        let file = file.try_clone_to_owned().ok_or_trace("duplicate a descriptor")?;
        proc_fds.chmod(&file, stat.mode | rights).ok_or_trace("make a file accessible")?;
        Some(Self { proc_fds, file, mode: stat.mode })
    }
}

impl Drop for TemporaryAccess<'_> {
    fn drop(&mut self) {
        self.proc_fds.chmod(&self.file, self.mode).ok_or_trace("restore a file's mode");
    }
}

/// Opens the regular file or folder that `file` names, whatever its mode.
pub fn reopen(proc_fds: &ProcFds, file: impl AsFd, flags: OFlags) -> io::Result<File> {
    let kind = host::stat(&file)?.identity.kind();
    if !matches!(kind, FileType::RegularFile | FileType::Directory) {
        return Err(Errno::INVAL.into());
    }
    let opened = match proc_fds.reopen(&file, flags) {
        Err(Errno::ACCESS) => {
            let right = if flags.contains(OFlags::WRONLY) { libc::S_IWUSR } else { libc::S_IRUSR };
            let _access = TemporaryAccess::new(proc_fds, file.as_fd(), right);
            proc_fds.reopen(&file, flags)
        }
        other => other,
    };
    Ok(opened?.into())
}

/// Returns the target of the symlink that the `O_PATH` descriptor `link` names.
pub fn read_link(link: impl AsFd) -> io::Result<OsText> {
    let target = fs::readlinkat(link, "", Vec::new())?.into_bytes();
    Ok(OsText(OsString::from_vec(target).into()))
}

/// Returns the error's code, or `EINVAL` if it has none.
pub fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}
