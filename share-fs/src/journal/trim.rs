//! Drops a journal's oldest steps.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use super::record::step_name;
use super::step::Step;
use super::{Journal, JournalError, lock, now_millis, system_time_to_millis, writer};
use crate::host::ProcFds;

/// How long a step without a heading is left alone, since a writer may be just creating it.
const NEW_STEP_GRACE_MS: u64 = 60_000;
/// A step is renamed to this before it is removed, so that a kill cannot leave half a step.
const DROPPED: &str = "dropped";

/// How much a journal may keep.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most bytes in all. The latest call is kept even if it takes more, unless this is 0.
    pub max_bytes: u64,
    /// The longest time since a step's last change.
    pub max_age: Duration,
}

impl Journal {
    /// Drops the oldest steps until the journal at `path` is within `limits`.
    /// Returns the bytes freed and the bytes kept.
    ///
    /// Before anything is dropped, `note_loss` is called with the time, in milliseconds, up to which changes will be
    /// gone. A damaged step is dropped like any other. A step that is still open never is.
    pub fn trim(path: &Path, limits: Limits, note_loss: impl FnOnce(u64)) -> Result<(u64, u64), JournalError> {
        let folder = lock(path)?;
        let proc_fds = ProcFds::open().map_err(io::Error::from)?;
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
        let oldest_allowed = now_millis().saturating_sub(limits.max_age.as_millis().try_into().unwrap_or(u64::MAX));
        let mut kept = total;
        let mut lost_until = 0;
        let mut to_drop = Vec::new();
        for (number, bytes, step) in &steps {
            let step_path = path.join(step_name(*number));
            let is_due = match step {
                _ if limits.max_bytes == 0 => step.as_ref().is_none_or(|step| !step.is_open),
                Some(step) => {
                    let is_too_old = step.last_write < oldest_allowed;
                    let is_over_size = kept > limits.max_bytes && Some(step.owner()) != latest;
                    !step.is_open && (is_too_old || is_over_size)
                }
                None => {
                    system_time_to_millis(step_path.symlink_metadata()?.modified()?) + NEW_STEP_GRACE_MS < now_millis()
                }
            };
            if !is_due {
                break;
            }
            kept = kept.saturating_sub(*bytes);
            lost_until = step.as_ref().map_or(lost_until, Step::time);
            to_drop.push(step_path);
        }
        if !to_drop.is_empty() {
            tracing::debug!("dropping {} steps ({} bytes) from the journal", to_drop.len(), total - kept);
            note_loss(lost_until);
        }
        let dropped = path.join(DROPPED);
        let remove = |path: &Path| fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
        // This exists only if an earlier trim was killed.
        remove(&dropped).ok();
        for step_path in to_drop {
            fs::rename(&step_path, &dropped).and_then(|()| remove(&dropped)).or_else(|_| remove(&step_path))?;
        }
        Ok((total - kept, kept))
    }
}
