//! Reads the content of a file's versions, and verifies what a step has saved of it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::disk::UndoDisk;
use super::shadow_tree::{ContentSource, FileVersion, SavedFile};
use crate::files;
use crate::journal::record::step_name;
use crate::journal::{Damage, Journal, JournalError, step};

impl Journal {
    pub(super) fn open_saved(&self, saved: &SavedFile) -> io::Result<File> {
        step::open_in(self.folder.as_fd(), &self.proc_fds, saved.step, &saved.number.to_string())
    }

    pub(super) fn path_of_saved(&self, saved: &SavedFile) -> PathBuf {
        self.path.join(step_name(saved.step)).join(saved.number.to_string())
    }

    /// Opens a file's bytes or a symlink's target. Returns `None` if they were not kept.
    pub(super) fn open_content<'v>(
        &self,
        disk: &UndoDisk<'_>,
        version: &'v FileVersion,
    ) -> io::Result<Option<Box<dyn Read + 'v>>> {
        let file = match &version.source {
            ContentSource::Lost => return Ok(None),
            ContentSource::None => return Ok(Some(Box::new(io::empty()))),
            ContentSource::Target(target) => return Ok(Some(Box::new(target.0.as_os_str().as_bytes()))),
            ContentSource::Bytes(bytes) => return Ok(Some(Box::new(&bytes[..]))),
            ContentSource::Disk(path) => disk.open(&disk.find(path)?)?,
            ContentSource::Lower(origin) => disk.open(&disk.find_lower(origin)?)?,
            ContentSource::Saved(saved) => self.open_saved(saved)?,
        };
        Ok(Some(Box::new(file.take(version.state.size))))
    }

    /// Reads all that [`Self::open_content`] opens.
    pub(super) fn content(&self, disk: &UndoDisk<'_>, version: &FileVersion) -> io::Result<Option<Vec<u8>>> {
        let Some(mut content) = self.open_content(disk, version)? else { return Ok(None) };
        let mut bytes = Vec::new();
        content.read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Marks the content for `path` as lost if its saved file, or the lower file that holds it, is gone.
    /// A saved file that exists but is damaged is an error.
    pub(super) fn check_source(&self, source: &mut ContentSource, path: &Path) -> Result<(), JournalError> {
        if let ContentSource::Saved(saved) = source
            && !self.verify(saved, path)?
        {
            *source = ContentSource::Lost;
        }
        if let ContentSource::Lower(origin) = source
            && UndoDisk::new(self)?.find_lower(origin).is_err()
        {
            *source = ContentSource::Lost;
        }
        Ok(())
    }

    /// Returns whether a saved file is usable. Damage is an error, unless a power cut can explain it.
    fn verify(&self, saved: &SavedFile, path: &Path) -> Result<bool, JournalError> {
        let Ok(file) = self.open_saved(saved) else { return Ok(false) };
        // It may be longer, since a host program can keep appending to a file that was deleted.
        let is_intact = file.metadata()?.len() >= saved.size
            && saved.crc.is_none_or(|crc| files::checksum(&file, saved.size).is_ok_and(|found| found == crc));
        if is_intact {
            return Ok(true);
        }
        match self.steps.iter().find(|step| step.number == saved.step) {
            Some(step) if !step.predates_boot() => {
                Err(step.damaged(Damage::Content { file: path.to_owned(), saved: self.path_of_saved(saved) }))
            }
            _ => Ok(false),
        }
    }
}
