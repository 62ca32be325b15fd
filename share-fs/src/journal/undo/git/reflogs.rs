//! Makes reflogs follow their refs.
//!
//! Git rewrites reflogs in its housekeeping, so a change to one is never a conflict by itself.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::probe::GitProbe;
use super::refs::RefValues;
use super::repository::Repository;
use crate::journal::undo::Conflict;
use crate::journal::undo::shadow_tree::When;

/// The ref whose reflog is the list of stashes, so that the two must agree.
const STASH: &str = "refs/stash";

fn entries(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    log.split_inclusive(|byte| *byte == b'\n')
}

/// Returns the old and the new value in a reflog entry, leaving out the zeros that stand for no value.
fn object_ids(entry: &[u8]) -> impl Iterator<Item = String> {
    let ids = entry.split(|byte| *byte == b' ').take(2).filter(|id| id.iter().any(|digit| *digit != b'0'));
    ids.map(|id| String::from_utf8_lossy(id).into_owned())
}

/// Returns an entry without its old value, which git rewrites when it drops the entry before.
fn without_old_value(entry: &[u8]) -> Option<&[u8]> {
    entry.splitn(2, |byte| *byte == b' ').nth(1)
}

impl Repository<'_, '_> {
    /// Adjusts every reflog that the undo involves to the values `refs`, and dismisses their conflicts.
    pub fn adjust_reflogs(&mut self, refs: &RefValues, probe: &GitProbe) -> io::Result<()> {
        for folder in self.worktree_folders()? {
            let logs = folder.join("logs");
            let mut names: BTreeSet<PathBuf> = self.files(When::Present, &logs)?.into_keys().collect();
            names.extend(self.files(When::Wanted, &logs)?.into_keys());
            for name in names {
                let of_ref = name.strip_prefix(&logs).unwrap_or(&name);
                self.choose_reflog(&name, of_ref, refs)?;
                self.drop_pruned_entries(&name, refs, probe)?;
            }
            self.dismiss_conflicts(|name| name.starts_with(&logs));
        }
        Ok(())
    }

    /// Decides whether the reflog of `of_ref` is removed, kept, restored, or merged with someone else's entries.
    fn choose_reflog(&mut self, log: &Path, of_ref: &Path, refs: &RefValues) -> io::Result<()> {
        let is_shared_ref = log.starts_with("logs/refs");
        if is_shared_ref && !refs.wanted.contains_key(of_ref) {
            return self.remove(log);
        }
        match self.conflicts.get(log) {
            None => return Ok(()),
            Some(Conflict::NotKept) => return self.keep_present(log),
            Some(_) => {}
        }
        let wanted = self.read(When::Wanted, log)?.unwrap_or_default();
        let goes_back = if of_ref == STASH {
            let newest = entries(&wanted).last().and_then(|entry| object_ids(entry).last());
            refs.changes(of_ref) || newest.as_ref() == refs.wanted.get(of_ref)
        } else {
            // After a forced undo, someone else's entry may be all that keeps their commit from being pruned.
            is_shared_ref && refs.changes(of_ref) && !self.conflicts.contains_key(of_ref)
        };
        if goes_back { Ok(()) } else { self.merge_reflog(log, &wanted) }
    }

    /// Keeps all present entries of a reflog, and brings back the `earlier` ones that it lacks.
    fn merge_reflog(&mut self, log: &Path, earlier: &[u8]) -> io::Result<()> {
        let present = self.read(When::Present, log)?.unwrap_or_default();
        let [had, has] = [earlier, &present].map(|log| entries(log).map(without_old_value).collect::<HashSet<_>>());
        if had.is_subset(&has) {
            return self.keep_present(log);
        }
        let later = entries(&present).filter(|entry| !had.contains(&without_old_value(entry)));
        self.write(log, entries(earlier).chain(later).flatten().copied().collect())
    }

    /// Leaves out the entries that would come back but point to pruned objects.
    fn drop_pruned_entries(&mut self, log: &Path, refs: &RefValues, probe: &GitProbe) -> io::Result<()> {
        if self.is_unchanged(log)? {
            return Ok(());
        }
        let present = self.read(When::Present, log)?.unwrap_or_default();
        let wanted = self.read(When::Wanted, log)?.unwrap_or_default();
        let known: HashSet<_> = entries(&present).collect();
        let returning = entries(&wanted).filter(|entry| !known.contains(entry)).flat_map(object_ids);
        let pruned = probe.incomplete(returning.collect(), &refs.reachable())?;
        if pruned.is_empty() {
            return Ok(());
        }
        let valid = entries(&wanted).filter(|entry| !object_ids(entry).any(|id| pruned.contains(&id)));
        self.write(log, valid.flatten().copied().collect())
    }
}
