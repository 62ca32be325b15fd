//! Reads the files of a local image by name, whether they are in a folder or in a tar archive.
//!
//! The guest may control the names and the files, so no name can lead outside the folder, and no read blocks on a FIFO.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::image::limits::{LIMITS, LimitedReader};
use crate::image::{malformed, tarball};

const MAX_MEMBERS: usize = 100_000;
/// The limit on the length of a member's path and link target together.
const MAX_PATH_BYTES: usize = 4096;
const OPEN_FLAGS: OFlags = OFlags::NONBLOCK.union(OFlags::CLOEXEC);

/// An open folder or archive.
pub enum LocalFiles {
    Folder(File),
    /// An uncompressed archive, with a reader for each of its members by path.
    Archive(HashMap<PathBuf, MemberReader>),
}

/// A reader of one range of a file.
#[derive(Clone)]
pub struct MemberReader {
    file: Rc<File>,
    offset: u64,
    remaining: u64,
}

impl MemberReader {
    /// The number of bytes that have not been read yet.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }
}

impl Read for MemberReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = usize::try_from(self.remaining).map_or(buffer.len(), |remaining| remaining.min(buffer.len()));
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        self.remaining -= count as u64;
        Ok(count)
    }
}

impl LocalFiles {
    /// Opens a folder or an archive. A compressed archive is first decompressed to an unnamed file in
    /// `temporary_folder`.
    pub fn open(path: &Path, temporary_folder: &Path) -> io::Result<Self> {
        let mut file = File::from(rustix::fs::open(path, OPEN_FLAGS, Mode::empty())?);
        if file.metadata()?.is_dir() {
            return Ok(Self::Folder(file));
        }
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0)?;
        if tarball::is_compressed(&magic) {
            let mut decompressed = tempfile::tempfile_in(temporary_folder)?;
            io::copy(&mut LimitedReader::new(tarball::decompressing_reader(file)?, LIMITS.bytes), &mut decompressed)?;
            decompressed.rewind()?;
            file = decompressed;
        }
        index_archive(file).map(Self::Archive)
    }

    /// Returns a reader of the file `name`.
    pub fn member(&self, name: &str) -> io::Result<MemberReader> {
        let missing = || malformed(format!("it lacks the file {name}; save it again"));
        match self {
            Self::Archive(members) => members.get(&normalize(name.as_ref())).cloned().ok_or_else(missing),
            Self::Folder(folder) => {
                let opened = rustix::fs::openat2(folder, name, OPEN_FLAGS, Mode::empty(), ResolveFlags::BENEATH);
                let file = File::from(opened.map_err(|_| missing())?);
                let stat = file.metadata()?;
                if !stat.is_file() {
                    return Err(missing());
                }
                Ok(MemberReader { file: file.into(), offset: 0, remaining: stat.len() })
            }
        }
    }
}

/// Finds the content of each member of an uncompressed archive. A symlink to a member gets that member's content.
fn index_archive(archive: File) -> io::Result<HashMap<PathBuf, MemberReader>> {
    let archive = Rc::new(archive);
    let mut cursor = &*archive;
    let mut members = HashMap::new();
    let mut symlinks = Vec::new();
    while let Some(entry) = tarball::next_entry(&mut cursor)? {
        let path = normalize(Path::new(OsStr::from_bytes(&entry.path)));
        if entry.header.entry_type().is_symlink() {
            // Docker stores a layer that occurs twice as a symlink to its first copy.
            let target = normalize(&path.with_file_name(OsStr::from_bytes(&entry.link)));
            symlinks.push((path, target));
        } else {
            let offset = cursor.stream_position()?;
            members.insert(path, MemberReader { file: archive.clone(), offset, remaining: entry.size });
        }
        if members.len() + symlinks.len() > MAX_MEMBERS || entry.path.len() + entry.link.len() > MAX_PATH_BYTES {
            return Err(malformed("it is an archive of files, not of an image; make one with 'docker save'"));
        }
        let length = i64::try_from(entry.size.saturating_add(entry.padding())).map_err(io::Error::other)?;
        cursor.seek(SeekFrom::Current(length))?;
    }
    for (path, target) in symlinks {
        if let Some(member) = members.get(&target).cloned() {
            members.insert(path, member);
        }
    }
    Ok(members)
}

/// Returns `path` as a relative path, with `.` and `..` resolved textually.
fn normalize(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => {
                normalized.pop();
            }
            _ => {}
        }
    }
    normalized
}
