//! One version of a file, and how it is read from an overlay or from the workspace.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use vmtool_base::{stored, text};
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::{Base, FileInfo, Overlay};

/// A larger file is never held in memory. It counts as binary, and is hashed only if its size and time leave a doubt.
pub const MAX_SMALL_FILE: u64 = 8 << 20;

/// What is at a path. Merge records store it, so its form must stay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// The type and the permission bits.
    pub mode: u32,
    /// This and `mtime` are zero for anything but a regular file.
    pub size: u64,
    pub mtime: (i64, u32),
    /// The hash of a file's content, or of a symlink's target.
    pub sha256: Option<String>,
}

impl Version {
    fn new(info: &FileInfo, sha256: Option<String>) -> Self {
        let is_file = FileType::from_raw_mode(info.mode) == FileType::RegularFile;
        let (size, mtime) = if is_file { (info.size, info.mtime) } else { Default::default() };
        // Set-id and sticky bits never arrive.
        Self { mode: info.mode & !0o7000, size, mtime, sha256 }
    }

    pub fn of_base(base: &Base) -> Self {
        Self::new(&base.info, base.sha256.clone())
    }

    /// Returns a version of the same mode that holds `content`.
    pub fn with_content(&self, content: &[u8]) -> Self {
        let size = if self.is_file() { content.len() as u64 } else { 0 };
        Self { size, sha256: Some(stored::sha256_hex(content)), ..*self }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileType::RegularFile
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn is_large(&self) -> bool {
        self.size > MAX_SMALL_FILE
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o777
    }

    /// Whether both have the same type and content. Without a hash of each, their sizes and times decide.
    pub fn has_content_of(&self, other: &Self) -> bool {
        self.kind() == other.kind()
            && match (&self.sha256, &other.sha256) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ => self.kind() != FileType::Symlink && (self.size, self.mtime) == (other.size, other.mtime),
            }
    }

    /// Whether `content` is this version's.
    pub fn holds(&self, content: &[u8]) -> bool {
        self.sha256.as_ref().is_some_and(|hash| *hash == stored::sha256_hex(content))
    }
}

/// Whether both are absent, or have the same mode and content.
pub fn is_same(one: Option<&Version>, other: Option<&Version>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => one.mode == other.mode && one.has_content_of(other),
        (one, other) => one.is_none() && other.is_none(),
    }
}

/// A tree of files, by relative paths.
pub trait Files {
    fn open(&mut self, path: &Path) -> io::Result<File>;
    fn target(&mut self, path: &Path) -> io::Result<PathBuf>;

    /// Returns the version at `path`, whose attributes are `info`. It is going to be compared with `peers`.
    fn version(&mut self, path: &Path, info: &FileInfo, peers: &[Option<&Version>]) -> io::Result<Version> {
        let sha256 = match FileType::from_raw_mode(info.mode) {
            FileType::RegularFile => {
                // A large file is opened too, because that is when the guard refuses a secret.
                let file = self.open(path)?;
                let is_in_doubt = peers
                    .iter()
                    .flatten()
                    .any(|peer| peer.size == info.size && peer.mtime != info.mtime && peer.sha256.is_some());
                (info.size <= MAX_SMALL_FILE || is_in_doubt).then(|| hash(file, info.size)).transpose()?
            }
            FileType::Symlink => Some(stored::sha256_hex(self.target(path)?.as_os_str().as_encoded_bytes())),
            _ => None,
        };
        Ok(Version::new(info, sha256))
    }

    /// Returns the content or the target of `version`, which is at `path`. Returns `None` if it is large, if it is of
    /// another type, or if it has changed.
    fn content(&mut self, path: &Path, version: &Version) -> io::Result<Option<Vec<u8>>> {
        let mut content = Vec::new();
        match version.kind() {
            FileType::RegularFile if !version.is_large() => {
                content.reserve(usize::try_from(version.size + 1).unwrap_or_default());
                self.open(path)?.take(version.size + 1).read_to_end(&mut content)?;
            }
            FileType::Symlink => content = self.target(path)?.into_os_string().into_vec(),
            _ => return Ok(None),
        }
        Ok(Some(content).filter(|content| version.holds(content)))
    }
}

impl Files for &Overlay {
    fn open(&mut self, path: &Path) -> io::Result<File> {
        self.open_file(path)
    }

    fn target(&mut self, path: &Path) -> io::Result<PathBuf> {
        self.read_link(path)
    }
}

impl Files for LocalShare {
    fn open(&mut self, path: &Path) -> io::Result<File> {
        self.open_file(path)
    }

    fn target(&mut self, path: &Path) -> io::Result<PathBuf> {
        self.read_link(path)
    }
}

/// Returns the hash of the first `size` bytes of `file`.
pub fn hash(file: File, size: u64) -> io::Result<String> {
    let mut reader = HashingReader::new(file.take(size));
    io::copy(&mut reader, &mut io::sink())?;
    Ok(reader.finish())
}

/// A reader that hashes what passes through it.
pub struct HashingReader<R> {
    reader: R,
    context: Context,
}

impl<R> HashingReader<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, context: Context::new(&SHA256) }
    }

    pub fn finish(self) -> String {
        text::hex(self.context.finish())
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.context.update(&buffer[..count]);
        Ok(count)
    }
}
