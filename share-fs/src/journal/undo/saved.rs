//! Reads the content of a file's versions, and verifies what a step has saved of it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::disk::Disk;
use super::picture::{SavedFile, Source, Version};
use crate::journal::record::step_name;
use crate::journal::{Damage, Journal, JournalError, files, step};

impl Journal {
    pub(super) fn open_saved(&self, saved: &SavedFile) -> io::Result<File> {
        step::open_in(self.folder.as_fd(), &self.proc_fds, saved.step, &saved.number.to_string())
    }

    pub(super) fn path_of_saved(&self, saved: &SavedFile) -> PathBuf {
        self.path.join(step_name(saved.step)).join(saved.number.to_string())
    }

    /// A file's bytes, or a symlink's target. `None` if they were not kept.
    pub(super) fn open_content<'v>(
        &self,
        disk: &Disk<'_>,
        version: &'v Version,
    ) -> io::Result<Option<Box<dyn Read + 'v>>> {
        let file = match &version.source {
            Source::Lost => return Ok(None),
            Source::None => return Ok(Some(Box::new(io::empty()))),
            Source::Target(target) => return Ok(Some(Box::new(target.0.as_os_str().as_bytes()))),
            Source::Bytes(bytes) => return Ok(Some(Box::new(&bytes[..]))),
            Source::Disk(path) => files::reopen(&self.proc_fds, disk.find(path)?.file, OFlags::RDONLY)?,
            Source::Saved(saved) => self.open_saved(saved)?,
        };
        Ok(Some(Box::new(file.take(version.state.size))))
    }

    pub(super) fn content(&self, disk: &Disk<'_>, version: &Version) -> io::Result<Option<Vec<u8>>> {
        let (Some(mut content), mut bytes) = (self.open_content(disk, version)?, Vec::new()) else { return Ok(None) };
        content.read_to_end(&mut bytes).map(|_| Some(bytes))
    }

    /// Marks the content for `path` as lost if its saved file is gone. One that is there but damaged is an error.
    pub(super) fn check_source(&self, source: &mut Source, path: &Path) -> Result<(), JournalError> {
        if matches!(source, Source::Saved(saved) if !self.verify(saved, path)?) {
            *source = Source::Lost;
        }
        Ok(())
    }

    fn verify(&self, saved: &SavedFile, path: &Path) -> Result<bool, JournalError> {
        let Ok(file) = self.open_saved(saved) else { return Ok(false) };
        // It may be longer: a host program can go on adding to a file that was deleted.
        let is_intact = file.metadata()?.len() >= saved.size
            && saved.crc.is_none_or(|crc| files::checksum(&file, saved.size).is_ok_and(|found| found == crc));
        match self.steps.iter().find(|step| !is_intact && step.number == saved.step) {
            Some(step) if !step.predates_boot() => {
                Err(step.damaged(Damage::Content { file: path.to_owned(), saved: self.path_of_saved(saved) }))
            }
            _ => Ok(is_intact),
        }
    }
}
