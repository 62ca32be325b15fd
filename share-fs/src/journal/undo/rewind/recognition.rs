//! Tells which file a record means, and whether that is still as we left it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Context, Rewind};
use crate::hard_links::names_by_inode;
use crate::journal::record::{Record, Saved, State};
use crate::journal::step::{Records, Step, in_milliseconds};
use crate::journal::undo::Problem;
use crate::journal::undo::picture::{Id, Picture, When};
use crate::journal::{self, QUIET_PERIOD};

impl Rewind<'_> {
    /// For a step that another has cancelled out. The files look as before, but their inodes and change times do not.
    pub fn pass_over(&mut self, records: &Records) {
        self.own_stamps.extend(&records.stamps);
        let reborn = records.changes.iter().filter_map(|record| {
            let Record::Created { run, was: Some(old), .. } = record else { return None };
            let new = records.afters.get(run)?.inode;
            Some((*old, self.reborn.get(&new).copied().unwrap_or(new)))
        });
        self.reborn.extend(reborn.collect::<Vec<_>>());
    }

    pub(super) fn is_still_to_come(&mut self, record: &Record) -> io::Result<bool> {
        let (Record::Removed { path, saved: Saved { state, .. }, .. }
        | Record::Renamed { from: path, moved: state, .. }) = record
        else {
            return Ok(false);
        };
        let is_it = |now: State| now.inode == state.inode || (now.has_content_of(state) && now.mode == state.mode);
        Ok(self.picture.disk.is_some()
            && self.find(&path.0, None)?.is_some_and(|(_, id)| is_it(self.picture.state(id))))
    }

    /// The name by which the user knows a file that a record has at `path`, which may be a temporary one.
    pub(super) fn last_name(&self, id: Id, path: &Path) -> PathBuf {
        self.picture.objects[id].on_disk.as_ref().or(self.removed_from.get(&id)).map_or(path, |last| last).to_owned()
    }

    /// Notes a conflict unless a file is as its run left it, and the run is over.
    pub(super) fn check_as_left(&mut self, id: Id, path: &Path, run: u64, context: &Context<'_>) {
        let now = self.picture.state(id);
        let is_recent =
            Duration::from_millis(journal::now().saturating_sub(in_milliseconds(now.changed))) < QUIET_PERIOD;
        if !now.is_folder() && is_recent && self.live_calls.contains(context.step.owner().call.as_str()) {
            self.note(&self.last_name(id, path), Problem::Busy);
        } else if !self.is_as_left(now, run, context) {
            self.note(&self.last_name(id, path), Problem::Changed);
        }
    }

    fn is_as_left(&self, now: State, run: u64, context: &Context<'_>) -> bool {
        let was_cut_off = |step: &Step| !step.is_open && step.may_explain(now.changed);
        // The change time gives away an edit that hides its traces. But it also moves when a link comes or goes,
        // and when we read a file that is closed to us.
        let is_tampered_with = |left: &State| {
            !now.is_folder()
                && now.links == 1
                && left.links == 1
                && now.mode & libc::S_IRUSR != 0
                && !self.own_stamps.contains(&(now.inode, now.changed))
                && !self.journal.steps.iter().any(was_cut_off)
        };
        context.afters.get(&run).is_some_and(|left| now.looks_like(left) && !is_tampered_with(left))
            || was_cut_off(context.step)
    }

    /// The file that had this state, under whatever name. Inode numbers are used again, so it must also look the same.
    pub(super) fn identify(&mut self, state: &State, may_search: bool) -> io::Result<Option<Id>> {
        for inode in self.reborn.get(&state.inode).copied().into_iter().chain([state.inode]) {
            let known = self.picture.by_inode.get(&inode).copied();
            let fitting = |id: Option<Id>, picture: &Picture<'_>| id.filter(|id| picture.state(*id).looks_like(state));
            let found = match fitting(known, &self.picture) {
                None if may_search && self.joins_links => fitting(self.search_disk(inode)?, &self.picture),
                other => other,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn search_disk(&mut self, inode: u64) -> io::Result<Option<Id>> {
        let names = self.names_by_inode.get_or_insert_with(|| names_by_inode(&self.journal.roots));
        let Some(path) = names.get(&inode).and_then(|paths| paths.first()) else { return Ok(None) };
        let Some(place) = self.picture.place_of(path, When::Present)? else { return Ok(None) };
        Ok(self.picture.slot(&place, None)?.base)
    }
}
