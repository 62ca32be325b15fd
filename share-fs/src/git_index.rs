//! Reads git's index, versions 2 to 4 with SHA-1. Its bytes change with every `git status`, and what it means does not.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

const MAX_SIZE: u64 = 64 << 20;
/// Of an entry: times, device and inode, the mode, owner and size, the object's id, and flags.
const FIXED_PART: usize = 62;
const EXTENDED: u16 = 0x4000;
const NAME_LENGTH: u16 = 0xfff;

/// Whether git would keep an index there.
pub fn is_at(path: &Path) -> bool {
    let is_of_worktree = || path.ancestors().nth(2).is_some_and(|folder| folder.ends_with("worktrees"));
    path.ends_with("index") && (path.iter().any(|part| part == ".git") || is_of_worktree())
}

/// What is staged.
#[derive(Default)]
pub struct Index {
    /// The tracked files.
    pub paths: Vec<PathBuf>,
    /// Each entry's mode, object, flags and name.
    meaning: Vec<u8>,
}

impl Index {
    /// `None` for any other file, and for an index whose entries lie partly in another.
    pub fn read(file: &File) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        file.take(MAX_SIZE).read_to_end(&mut bytes)?;
        Ok(Self::parse(&bytes))
    }

    /// Journals and transfers store it, so it never changes.
    pub fn digest(&self) -> String {
        Sha256::digest(&self.meaning).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[version @ 2..=4], rest) = bytes.strip_prefix(b"DIRC\0\0\0")?.split_first_chunk()? else { return None };
        let (count, mut rest) = rest.split_first_chunk()?;
        let (mut index, mut name) = (Self::default(), Vec::new());
        for _ in 0..u32::from_be_bytes(*count) {
            let flags = u16::from_be_bytes(*rest.get(FIXED_PART - 2..)?.first_chunk()?);
            let (fixed, mut tail) = rest.split_at_checked(FIXED_PART + if flags & EXTENDED == 0 { 0 } else { 2 })?;
            // Version 4 says how much of the last name to drop.
            let dropped = if version == 4 { take_number(&mut tail)? } else { name.len() };
            name.truncate(name.len().checked_sub(dropped)?);
            let length = tail.iter().position(|byte| *byte == 0)?;
            name.extend(&tail[..length]);
            // Names that grow from each other could take far more than the file does.
            if name.len() != usize::from(flags & NAME_LENGTH) || index.meaning.len() as u64 > MAX_SIZE {
                return None;
            }
            rest = if version == 4 {
                &tail[length + 1..]
            } else {
                rest.get((fixed.len() + length + 1).next_multiple_of(8)..)?
            };
            index.meaning.extend([&fixed[24..28], &fixed[40..], &name].concat());
            index.paths.push(OsStr::from_bytes(&name).into());
        }
        (!rest.starts_with(b"link")).then_some(index)
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<usize> {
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

    use super::*;

    #[test]
    fn only_what_is_staged_counts_in_each_version() {
        let folder = tempfile::tempdir().unwrap();
        let after = |script: &str| {
            assert!(Command::new("sh").args(["-ec", script]).current_dir(&folder).status().unwrap().success());
            std::fs::read(folder.path().join(".git/index")).unwrap()
        };
        let parse = Index::parse;
        let long = "l".repeat(200);
        let first = parse(&after(&format!("git init -q; touch {long} m n; git add {long} m; git add -N n"))).unwrap();
        assert_eq!(first.paths, [&long, "m", "n"].map(PathBuf::from));
        let compact = after("touch -d @1000 m; git status >/dev/null; git update-index --index-version 4");
        assert_eq!(parse(&compact).unwrap().meaning, first.meaning);
        assert!((0..200).all(|length| parse(&compact[..length]).is_none()));
        assert_ne!(parse(&after("echo new > m; git add m")).unwrap().meaning, first.meaning);
        assert!(parse(&after("git update-index --split-index")).is_none());
    }
}
