//! Keeps the overlays up to date between requests: with other processes, with the host's git, and with what is held.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::inotify::ReadFlags;
use rustix::io::Errno;
use vmtool_trace::OrTrace;

use super::{NodeId, Tree};
use crate::Result;
use crate::host::{Stamp, Stat};
use crate::overlay::{Change, Overlay};

/// The most held paths of one call, and the most indexes, that are remembered.
const MAX_REMEMBERED: usize = 4096;
/// A held file that another process has changed this recently may still be in the middle of being written.
const QUIET_PERIOD: Duration = Duration::from_secs(2);
/// Without new held changes, the old ones are reviewed only after this many times as long as that took.
const REVIEW_INTERVAL_FACTOR: u32 = 20;
/// A review that takes less than this is always affordable.
const CHEAP_REVIEW: Duration = Duration::from_millis(20);

/// What the tree remembers about the use of its overlays. Paths come with the number of their share.
#[derive(Default)]
pub(super) struct OverlayNotes {
    /// The paths that the current call has changed in an overlay of held changes.
    held: BTreeSet<(usize, PathBuf)>,
    /// When the last review of the held changes ended, and how long it took.
    last_review: Option<(Instant, Duration)>,
    /// The version of each git index that the guest has read or written last.
    index_versions: HashMap<(usize, PathBuf), Stamp>,
    is_full: bool,
}

impl OverlayNotes {
    pub fn note_held(&mut self, share: usize, path: &Path) {
        if self.held.len() < MAX_REMEMBERED {
            self.held.insert((share, path.to_owned()));
        }
    }

    /// Remembers that the guest knows this version of the file at `path`, if that is a git index of a fork.
    pub fn note_index_version(&mut self, overlay: &Overlay, share: usize, path: &Path, stat: &Stat) {
        if !overlay.is_index(path) {
            return;
        }
        let key = (share, path.to_owned());
        if self.index_versions.len() < MAX_REMEMBERED || self.index_versions.contains_key(&key) {
            self.index_versions.insert(key, stat.stamp);
        }
    }
}

impl Tree {
    pub(super) fn overlays(&self) -> Vec<(usize, Overlay)> {
        self.shares.iter().enumerate().filter_map(|(share, open)| Some((share, open.overlay.clone()?))).collect()
    }

    /// Tells the other processes that use the overlays about this one's changes.
    pub fn publish_changes(&self) {
        for overlay in self.shares.iter().filter_map(|open| open.overlay.as_ref()) {
            overlay.publish().ok_or_trace("publish the changes to an overlay");
        }
    }

    /// Queues a refresh of whatever other processes have changed in the overlays, or the host has outdated there.
    pub(super) fn catch_up_with_overlays(&mut self) {
        for (share, overlay) in self.overlays() {
            if overlay.take_foreign_changes().ok_or_trace("read an overlay's changes") != Some(false) {
                self.watcher.lost_events = true;
            }
            for index in overlay.drop_outdated_indexes().ok_or_trace("check a fork's indexes").unwrap_or_default() {
                self.refresh_name(share, &index);
            }
        }
    }

    /// Drops the held changes that leave their files as the host has them.
    pub(super) fn review_held(&mut self) {
        let OverlayNotes { held, last_review, .. } = &self.overlay_notes;
        let is_too_soon =
            |(end, cost): (Instant, Duration)| cost > CHEAP_REVIEW && end.elapsed() < cost * REVIEW_INTERVAL_FACTOR;
        if held.is_empty() && last_review.is_some_and(is_too_soon) {
            return;
        }
        let start = Instant::now();
        let quiet_since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(QUIET_PERIOD).as_secs();
        for (share, overlay) in self.overlays().into_iter().filter(|(_, it)| !it.spec().is_fork() && !it.is_empty()) {
            self.close_writers();
            let may_drop = |change: &Change| {
                change.new.is_none_or(|new| new.ctime.0.unsigned_abs() < quiet_since)
                    || self.overlay_notes.held.contains(&(share, change.path.clone()))
            };
            for path in
                overlay.drop_needless_changes(may_drop).ok_or_trace("review the held changes").unwrap_or_default()
            {
                if let (Some(id), Ok(found)) = (self.node_at(share, &path), self.shares[share].find(&path))
                    && self.nodes.get(id).is_ok_and(|node| node.identity.kind == found.stat.identity.kind)
                    && self.nodes.get(id).is_ok_and(|node| node.names.len() == 1)
                {
                    // A program that has the file open can then still write to it.
                    self.adopt(id, &path, &found);
                    self.add_event(id, None, ReadFlags::MODIFY);
                } else {
                    self.refresh_name(share, &path);
                }
            }
        }
        self.overlay_notes.last_review = Some((Instant::now(), start.elapsed()));
    }

    /// Ends a call by reporting its changes that are still held.
    pub fn report_held(&mut self) {
        self.review_held();
        for (share, path) in std::mem::take(&mut self.overlay_notes.held) {
            let open = &self.shares[share];
            let on_host = open.share.path.join(&path);
            if open.used_overlay().is_some_and(|overlay| overlay.differs_at(&path))
                && let Some(guard) = self.guard_of(share)
            {
                guard.report_held(&on_host);
            }
        }
    }

    /// Notes that the guest reads a node, which matters if it is a git index of a fork.
    pub(super) fn note_index_read(&mut self, id: NodeId) {
        let Ok(node) = self.nodes.get(id) else { return };
        let share = node.share;
        if node.names.last().is_some_and(|(_, name)| name.as_os_str() == "index")
            && let Some(overlay) = self.shares[share].fork().cloned()
            && let Some(path) = self.nodes.paths(id).take(1).last()
            && let Ok(stat) = self.stat(id)
        {
            self.overlay_notes.note_index_version(&overlay, share, &path, &stat);
        }
    }

    /// Fails with `EBUSY` if `path` is a git index that the host has changed since the guest read it.
    ///
    /// The lock file of a fork does not keep out the host's git. Without this check, the fork would pair the old index
    /// with the new `HEAD`, and its next commit would revert the user's. Git fails as it does when another holds the lock.
    pub(super) fn check_index_is_current(&mut self, overlay: &Overlay, share: usize, path: &Path) -> Result<()> {
        let key = (share, path.to_owned());
        let Some(known) = self.overlay_notes.index_versions.get(&key).copied() else { return Ok(()) };
        overlay.drop_outdated_indexes()?;
        match overlay.find_optional(path)? {
            Some(index) if index.upper.is_none() && index.stat.stamp.content_differs(&known) => {
                self.overlay_notes.index_versions.remove(&key);
                self.refresh_name(share, path);
                Err(Errno::BUSY)
            }
            _ => Ok(()),
        }
    }

    /// Notes that a request has failed with `errno`.
    pub fn note_failure(&mut self, errno: Errno) {
        if matches!(errno, Errno::NOSPC | Errno::DQUOT) {
            self.overlay_notes.is_full |= self.overlays().iter().any(|(_, overlay)| overlay.has_own_changes());
        }
    }

    /// Returns whether an overlay's disk has been full since the last time.
    pub fn take_overlay_full(&mut self) -> bool {
        std::mem::take(&mut self.overlay_notes.is_full)
    }
}
