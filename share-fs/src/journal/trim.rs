//! Drops a journal's oldest steps.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use super::record::step_name;
use super::step::Step;
use super::{Journal, JournalError, lock, milliseconds, now, writer};
use crate::host::ProcFds;

/// A step without a heading may be one that is just being made.
const SETTLING_MS: u64 = 60_000;
/// The name of a step while it is being removed, so that what a kill leaves is no step at all.
const DROPPED: &str = "dropped";

/// What a journal may keep.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The latest call stays even if it takes more, unless this is 0.
    pub max_bytes: u64,
    /// Since a step's last change.
    pub max_age: Duration,
}

impl Journal {
    /// Returns the bytes freed and those kept. `note_loss` first gets the time, in milliseconds, up to which changes will
    /// be gone. A damaged step is dropped like any other, and one that is still open never is.
    pub fn trim(path: &Path, limits: Limits, note_loss: impl FnOnce(u64)) -> Result<(u64, u64), JournalError> {
        let (folder, proc_fds) = (lock(path)?, ProcFds::open().map_err(io::Error::from)?);
        let mut steps = Vec::new();
        for number in writer::step_numbers(folder.as_fd())? {
            let step = match Step::open(folder.as_fd(), &proc_fds, number) {
                Err(JournalError::Newer(version)) => return Err(JournalError::Newer(version)),
                other => other.ok().flatten(),
            };
            steps.push((number, step.as_ref().map_or(0, |step| step.bytes(path)), step));
        }
        let total: u64 = steps.iter().fold(0, |total, (_, bytes, _)| total.saturating_add(*bytes));
        let latest = steps.iter().rev().find_map(|(_, _, step)| Some(step.as_ref()?.owner()));
        let oldest_allowed = now().saturating_sub(limits.max_age.as_millis().try_into().unwrap_or(u64::MAX));
        let (mut kept, mut lost_until, mut doomed) = (total, 0, Vec::new());
        for (number, bytes, step) in &steps {
            let place = path.join(step_name(*number));
            let is_due = match step {
                _ if limits.max_bytes == 0 => step.as_ref().is_none_or(|step| !step.is_open),
                Some(step) => {
                    !step.is_open
                        && (step.last_write < oldest_allowed
                            || (kept > limits.max_bytes && Some(step.owner()) != latest))
                }
                None => milliseconds(place.symlink_metadata()?.modified()?) + SETTLING_MS < now(),
            };
            if !is_due {
                break;
            }
            (kept, lost_until) = (kept.saturating_sub(*bytes), step.as_ref().map_or(lost_until, Step::time));
            doomed.push(place);
        }
        if !doomed.is_empty() {
            note_loss(lost_until);
        }
        let dropped = path.join(DROPPED);
        let remove = |place: &Path| fs::remove_dir_all(place).or_else(|_| fs::remove_file(place));
        remove(&dropped).ok();
        for place in doomed {
            fs::rename(&place, &dropped).and_then(|()| remove(&dropped)).or_else(|_| remove(&place))?;
        }
        Ok((total - kept, kept))
    }
}
