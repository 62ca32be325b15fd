//! Copying and checksumming content, and reaching files whose modes shut their own owner out.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::Errno;

use super::record::Text;
use crate::host::{self, ProcFds};

const CHUNK: usize = 8 << 20;
const BLOCK: usize = 4096;
const BLOCKS_PER_READ: usize = 64;

/// Makes the empty `to` hold the first `length` bytes of `from`, with their holes. A file system that can share the
/// blocks does. `progress` is called after each chunk.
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
            let copied =
                fs::copy_file_range(from, Some(&mut at.clone()), to, Some(&mut at.clone()), size).or_else(|_| {
                    let mut bytes = vec![0; size];
                    let count = from.read_at(&mut bytes, at)?;
                    to.write_all_at(&bytes[..count], at).map(|()| count)
                })?;
            // Someone has shortened it meanwhile.
            at = if copied == 0 { length } else { at + copied as u64 };
            progress();
        }
    }
    to.set_len(length)
}

/// The CRC-32 of a file's first `length` bytes: of each 4 KiB block that is not all zeros, preceded by its offset as eight
/// little-endian bytes. So holes cost nothing, and a copy that fills them has the same checksum.
pub fn checksum(file: &File, length: u64) -> io::Result<u32> {
    let at_most = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX).min(BLOCK * BLOCKS_PER_READ);
    let (mut hasher, mut buffer, mut at) = (crc32fast::Hasher::new(), vec![0; at_most(length)], 0);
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

/// Gives a file's owner some rights, until it is dropped.
pub struct Unlocked<'p> {
    proc_fds: &'p ProcFds,
    file: OwnedFd,
    mode: u32,
}

impl<'p> Unlocked<'p> {
    /// `None` if they have them, or if the file is not ours to change.
    pub fn new(proc_fds: &'p ProcFds, file: BorrowedFd<'_>, rights: u32) -> Option<Self> {
        let stat = host::stat_at(file, OsStr::new(""), false).ok()?;
        let is_locked = stat.mode & rights != rights && stat.identity.kind() != FileType::Symlink;
        let file = is_locked.then(|| file.try_clone_to_owned().ok())??;
        proc_fds.chmod(&file, stat.mode | rights).ok().map(|()| Self { proc_fds, file, mode: stat.mode })
    }
}

impl Drop for Unlocked<'_> {
    fn drop(&mut self) {
        self.proc_fds.chmod(&self.file, self.mode).ok();
    }
}

/// Opens the regular file or folder that `file` names, whatever its mode.
pub fn reopen(proc_fds: &ProcFds, file: impl AsFd, flags: OFlags) -> io::Result<File> {
    let kind = host::stat_at(&file, OsStr::new(""), false)?.identity.kind();
    if !matches!(kind, FileType::RegularFile | FileType::Directory) {
        return Err(Errno::INVAL.into());
    }
    let opened = proc_fds.reopen(&file, flags).or_else(|errno| {
        let right = if flags.contains(OFlags::WRONLY) { libc::S_IWUSR } else { libc::S_IRUSR };
        let _unlocked = (errno == Errno::ACCESS).then(|| Unlocked::new(proc_fds, file.as_fd(), right)).ok_or(errno)?;
        proc_fds.reopen(&file, flags)
    });
    Ok(opened?.into())
}

pub fn read_link(link: impl AsFd) -> io::Result<Text> {
    let target = fs::readlinkat(link, "", Vec::new())?.into_bytes();
    Ok(Text(OsString::from_vec(target).into()))
}
