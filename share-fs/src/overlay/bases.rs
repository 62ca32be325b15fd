//! Records what a lower file was when the overlay took it over, which a three-way merge needs.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, FileType, OFlags};
use sha2::{Digest, Sha256};
use vmtool_trace::OrTrace;

use super::record::Record;
use super::view::LowerFile;
use super::{Base, Overlay, open_own_file};
use crate::Result;
use crate::files::errno_of;
use crate::git_objects::hex;
use crate::host::{self, BirthTime, Stat};

/// The largest file that gets a hash, and whose content is kept.
const MAX_SIZE: u64 = 8 << 20;
/// A file counts as text if it has no NUL among this many bytes at its start, as in git.
const TEXT_PROBE_SIZE: usize = 8000;

/// Whether a base's content is stored, or only its hash.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    Content,
    /// The file is deleted, so there will be nothing to merge with it.
    Hash,
}

pub(super) fn sha256(content: &[u8]) -> String {
    hex(&Sha256::digest(content))
}

impl Overlay {
    /// Returns a symlink's target, or the content of a regular file that is readable and not too large.
    pub(super) fn small_content(&self, file: BorrowedFd<'_>, stat: &Stat) -> Option<Vec<u8>> {
        match stat.identity.kind() {
            FileType::Symlink => Some(fs::readlinkat(file, "", Vec::new()).ok()?.into_bytes()),
            FileType::RegularFile if stat.stamp.size <= MAX_SIZE => {
                let mut content = Vec::with_capacity(usize::try_from(stat.stamp.size).ok()?);
                let opened = File::from(self.0.proc_fds.reopen(file, OFlags::RDONLY).ok()?);
                opened.take(MAX_SIZE).read_to_end(&mut content).ok().map(|_| content)
            }
            _ => None,
        }
    }

    /// Records `lower` as the base of its origin. `content` is that file or a copy of it.
    pub(super) fn record_base(&self, lower: &LowerFile, content: BorrowedFd<'_>, keep: Keep) -> Result<()> {
        // Git's own files are never merged.
        let content = if lower.is_snapshot { None } else { self.small_content(content, &lower.stat) };
        let hash = content.as_deref().map(sha256);
        if let Some((content, hash)) = content.as_ref().zip(hash.as_ref())
            && (keep == Keep::Content || lower.stat.identity.kind() == FileType::Symlink)
        {
            self.store_content(content, hash)?;
        }
        let base = Base { info: (&lower.stat).into(), sha256: hash };
        self.append(Record::Base { origin: (&*lower.origin).into(), base })
    }

    /// Stores the content of the deleted file with this origin, since a new file is about to take its place.
    ///
    /// That is how git and many editors change a file. If the user has changed it meanwhile, nothing is stored.
    pub(super) fn keep_content_of_deleted(&self, origin: &Path) -> Result<()> {
        let hash = self.memory().state.bases.get(origin).and_then(|base| base.sha256.clone());
        let Some(hash) = hash.filter(|hash| !self.has_content(hash)) else { return Ok(()) };
        let lower = self.find_lower(origin)?;
        match lower.and_then(|lower| self.small_content(lower.file.as_fd(), &lower.stat)) {
            Some(content) if sha256(&content) == hash => self.store_content(&content, &hash),
            _ => Ok(()),
        }
    }

    fn has_content(&self, hash: &str) -> bool {
        host::stat_at(&self.0.bases, hash.as_ref(), BirthTime::Ignore).is_ok()
    }

    fn store_content(&self, content: &[u8], hash: &str) -> Result<()> {
        const NAME: &str = "base";
        if content.iter().take(TEXT_PROBE_SIZE).any(|byte| *byte == 0) || self.has_content(hash) {
            return Ok(());
        }
        let mut file = open_own_file(&self.0.temporary, NAME)?;
        if let Err(error) = file.set_len(0).and_then(|()| file.write_all(content)) {
            file.set_len(0).ok_or_trace("free a partly stored base");
            return Err(errno_of(error));
        }
        fs::renameat(&self.0.temporary, NAME, &self.0.bases, hash)
    }

    /// Returns the content of a base, or a symlink's target. It is kept for text files that were changed or replaced.
    pub fn base_content(&self, base: &Base) -> io::Result<Option<Vec<u8>>> {
        let Some(hash) = &base.sha256 else { return Ok(None) };
        let Ok(file) = host::open_beneath(self.0.bases.as_fd(), hash.as_ref()) else { return Ok(None) };
        // A base is not synced, so a power cut can damage it.
        Ok(self.small_content(file.as_fd(), &host::stat(&file)?).filter(|content| sha256(content) == *hash))
    }
}
