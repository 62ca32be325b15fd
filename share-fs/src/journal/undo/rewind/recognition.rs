//! Works out which file a record refers to, and whether that file is still as the call left it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Rewind, StepContext};
use crate::journal::record::{FileState, Record, SavedState};
use crate::journal::step::{Step, StepRecords, timestamp_to_millis};
use crate::journal::undo::Conflict;
use crate::journal::undo::shadow_tree::{FileId, ShadowTree, When};
use crate::journal::{self, QUIET_PERIOD};

/// Where [`Rewind::identify`] looks for a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Search {
    LoadedFiles,
    /// An undo also walks the journal's roots. A rewind that only describes changes does not.
    AlsoDisk,
}

impl Rewind<'_> {
    /// Skips a step that is cancelled out, either an undo or a step that it took back.
    ///
    /// The files look as they did before, but their inode numbers and change times differ, so those are noted.
    pub fn skip_cancelled(&mut self, records: &StepRecords) {
        self.own_stamps.extend(&records.stamps);
        let pairs = records.changes.iter().filter_map(|record| {
            let Record::Created { run, original_inode: Some(old), .. } = record else { return None };
            let new = records.after_states.get(run)?.inode;
            Some((*old, self.recreated_inodes.get(&new).copied().unwrap_or(new)))
        });
        self.recreated_inodes.extend(pairs.collect::<Vec<_>>());
    }

    /// Returns whether `record` is of a removal or a rename that was never made, because its file is still in place.
    pub(super) fn is_unapplied(&mut self, record: &Record) -> io::Result<bool> {
        let (Record::Removed { path, saved: SavedState { state, .. }, .. }
        | Record::Renamed { from: path, moved: state, .. }) = record
        else {
            return Ok(false);
        };
        let is_same_file =
            |now: FileState| now.inode == state.inode || (now.has_content_of(state) && now.mode == state.mode);
        Ok(self.tree.disk.is_some()
            && self.find(&path.0, None)?.is_some_and(|(_, id)| is_same_file(self.tree.state(id))))
    }

    /// Returns the path by which the user knows a file. The `path` in its record may have been a temporary one.
    pub(super) fn display_path(&self, id: FileId, path: &Path) -> PathBuf {
        self.tree.files[id].on_disk.as_ref().or(self.removed_from.get(&id)).map_or(path, |last| last).to_owned()
    }

    /// Records a conflict unless a file is as its run left it, and the run is over.
    pub(super) fn check_as_left(&mut self, id: FileId, path: &Path, run: u64, context: &StepContext<'_>) {
        let now = self.tree.state(id);
        let is_recent =
            Duration::from_millis(journal::now_millis().saturating_sub(timestamp_to_millis(now.ctime))) < QUIET_PERIOD;
        if !now.is_folder() && is_recent && self.live_calls.contains(context.step.owner().call.as_str()) {
            self.add_conflict(&self.display_path(id, path), Conflict::Busy);
        } else if !self.is_as_left(now, run, context) {
            self.add_conflict(&self.display_path(id, path), Conflict::Changed);
        }
    }

    /// Returns whether the state `now` is the result of `run`, or could be that of a writer that was killed.
    fn is_as_left(&self, now: FileState, run: u64, context: &StepContext<'_>) -> bool {
        let was_killed_then = |step: &Step| !step.is_open && step.may_have_changed_at(now.ctime);
        // The change time reveals an edit that keeps the size and the modification time. But it also moves when a hard
        // link is added or removed, and when we lift the mode of an unreadable file, so such files are exempt.
        let is_tampered_with = |left: &FileState| {
            !now.is_folder()
                && now.links == 1
                && left.links == 1
                && now.mode & libc::S_IRUSR != 0
                && !self.own_stamps.contains(&(now.inode, now.ctime))
                && !self.journal.steps.iter().any(was_killed_then)
        };
        context.after_states.get(&run).is_some_and(|left| now.looks_like(left) && !is_tampered_with(left))
            || was_killed_then(context.step)
    }

    /// Finds the file that had `state`, under any name. Inode numbers are reused, so the file must also look the same.
    pub(super) fn identify(&mut self, state: &FileState, search: Search) -> io::Result<Option<FileId>> {
        let searches_disk = search == Search::AlsoDisk && self.searches_hard_links;
        for inode in self.recreated_inodes.get(&state.inode).copied().into_iter().chain([state.inode]) {
            let known = self.tree.by_inode.get(&inode).copied();
            let fitting = |id: Option<FileId>, tree: &ShadowTree<'_>| id.filter(|id| tree.state(*id).looks_like(state));
            let found = match fitting(known, &self.tree) {
                None if searches_disk => fitting(self.search_disk(inode)?, &self.tree),
                other => other,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Loads the file with this inode number from below the roots, if there is one.
    fn search_disk(&mut self, inode: u64) -> io::Result<Option<FileId>> {
        let Some(disk) = &self.tree.disk else { return Ok(None) };
        let names = self.names_by_inode.get_or_insert_with(|| disk.names_by_inode(&self.journal.roots));
        let Some(path) = names.get(&inode).and_then(|paths| paths.first()) else { return Ok(None) };
        let Some(location) = self.tree.location_of(path, When::Present)? else { return Ok(None) };
        Ok(self.tree.slot(&location, None)?.present)
    }
}
