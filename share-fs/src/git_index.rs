//! Reads git's index (versions 2 to 4, with SHA-1) to find out what it stages.
//!
//! Indexes are compared by what they stage, because every `git status` can rewrite their bytes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

const MAX_SIZE: u64 = 64 << 20;
/// The size of an entry's fixed fields: times, device, inode, mode, owner, size, object id and flags.
const ENTRY_HEADER_SIZE: usize = 62;
/// Marks an entry that has two more bytes of flags.
const FLAG_EXTENDED: u16 = 0x4000;
const NAME_LENGTH_MASK: u16 = 0xfff;

/// Returns whether `path` is a place where git keeps an index.
pub fn is_at(path: &Path) -> bool {
    let is_of_worktree = || path.ancestors().nth(2).is_some_and(|folder| folder.ends_with("worktrees"));
    path.ends_with("index") && (path.iter().any(|part| part == ".git") || is_of_worktree())
}

/// What an index stages.
#[derive(Default)]
pub struct Index {
    /// The tracked files.
    pub paths: Vec<PathBuf>,
    /// Each entry's mode, object id, flags and name. The cached file attributes are left out.
    staged: Vec<u8>,
}

impl Index {
    /// Reads an index. Returns `None` for any other file, and for a split index, which has entries in a second file.
    pub fn read(file: &File) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        file.take(MAX_SIZE).read_to_end(&mut bytes)?;
        Ok(Self::parse(&bytes))
    }

    /// Returns a hash of what is staged. Journals and transfers store it, so its definition must not change.
    pub fn digest(&self) -> String {
        Sha256::digest(&self.staged).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[version @ 2..=4], rest) = bytes.strip_prefix(b"DIRC\0\0\0")?.split_first_chunk()? else { return None };
        let (count, mut rest) = rest.split_first_chunk()?;
        let mut index = Self::default();
        let mut name = Vec::new();
        for _ in 0..u32::from_be_bytes(*count) {
            let flags = u16::from_be_bytes(*rest.get(ENTRY_HEADER_SIZE - 2..)?.first_chunk()?);
            let header_size = ENTRY_HEADER_SIZE + if flags & FLAG_EXTENDED == 0 { 0 } else { 2 };
            let (fixed, mut tail) = rest.split_at_checked(header_size)?;
            // Version 4 compresses names: an entry says how many bytes to drop from the end of the previous name.
            let dropped = if version == 4 { read_varint(&mut tail)? } else { name.len() };
            name.truncate(name.len().checked_sub(dropped)?);
            let length = tail.iter().position(|byte| *byte == 0)?;
            name.extend(&tail[..length]);
            // Compressed names could expand to far more memory than the file's size.
            if name.len() != usize::from(flags & NAME_LENGTH_MASK) || index.staged.len() as u64 > MAX_SIZE {
                return None;
            }
            rest = if version == 4 {
                &tail[length + 1..]
            } else {
                rest.get((fixed.len() + length + 1).next_multiple_of(8)..)?
            };
            // The mode, then the object id and the flags, then the name.
            index.staged.extend([&fixed[24..28], &fixed[40..], &name].concat());
            index.paths.push(OsStr::from_bytes(&name).into());
        }
        // The `link` extension marks a split index.
        if rest.starts_with(b"link") { None } else { Some(index) }
    }
}

/// Reads a number in git's variable-length "offset" encoding.
fn read_varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0_usize;
    loop {
        let byte = *bytes.split_off_first()?;
        number = number.checked_add((byte & 0x7f).into())?;
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(128)?;
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tempfile::TempDir;

    use super::*;

    /// Runs `script` in `folder`, and returns the bytes of the index afterwards.
    fn index_after(folder: &TempDir, script: &str) -> Vec<u8> {
        assert!(Command::new("sh").args(["-ec", script]).current_dir(folder).status().unwrap().success());
        std::fs::read(folder.path().join(".git/index")).unwrap()
    }

    fn long_name() -> String {
        "l".repeat(200)
    }

    /// Creates a repository with two added files and one that is only intended to be added.
    fn repository() -> (TempDir, Index) {
        let folder = tempfile::tempdir().unwrap();
        let long = long_name();
        let bytes = index_after(&folder, &format!("git init -q; touch {long} m n; git add {long} m; git add -N n"));
        (folder, Index::parse(&bytes).unwrap())
    }

    #[test]
    fn lists_the_tracked_files() {
        let (_folder, index) = repository();
        assert_eq!(index.paths, [&long_name(), "m", "n"].map(PathBuf::from));
    }

    #[test]
    fn a_refresh_and_another_version_stage_the_same() {
        let (folder, first) = repository();
        let bytes = index_after(&folder, "touch -d @1000 m; git status >/dev/null; git update-index --index-version 4");
        assert_eq!(Index::parse(&bytes).unwrap().staged, first.staged);
    }

    #[test]
    fn a_truncated_index_is_rejected() {
        let (folder, _) = repository();
        let bytes = index_after(&folder, "git update-index --index-version 4");
        assert!((0..200).all(|length| Index::parse(&bytes[..length]).is_none()));
    }

    #[test]
    fn adding_new_content_changes_what_is_staged() {
        let (folder, first) = repository();
        let bytes = index_after(&folder, "git update-index --index-version 4; echo new > m; git add m");
        assert_ne!(Index::parse(&bytes).unwrap().staged, first.staged);
    }

    #[test]
    fn a_split_index_is_rejected() {
        let (folder, _) = repository();
        let bytes = index_after(&folder, "git update-index --index-version 4; git update-index --split-index");
        assert!(Index::parse(&bytes).is_none());
    }
}
