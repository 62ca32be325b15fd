//! Carries out a plan: first the removals, then the moves, and then the new folders and files.
//!
//! A change that fails is left out with its reason, and the rest goes on. Only a failure to keep the record stops it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::{Move, Overlay};

use super::item::{Action, Item, explain};
use super::lines;
use super::plan::{Plan, Verdict};
use super::records::RecordWriter;
use super::relocation::{self, Relocation};
use super::report::Outcome;
use super::version::Files;
use super::writer::FileWriter;
use crate::host_call::HostCall;

/// Carries out one plan.
pub struct Applier<'a> {
    writer: FileWriter<'a>,
    record: Option<&'a mut RecordWriter>,
    session_id: &'a str,
}

impl<'a> Applier<'a> {
    /// Prepares to merge a fork. There must be a `record` unless the plan is empty.
    pub fn for_merge(
        share: &'a mut LocalShare,
        overlay: &'a Overlay,
        call: &'a HostCall<'_>,
        record: Option<&'a mut RecordWriter>,
    ) -> Self {
        let workspace = call.settings.workspace();
        let writer = FileWriter { share, overlay, workspace, is_approved: false, twins: HashMap::new() };
        Self { writer, record, session_id: &call.session_id }
    }

    /// Prepares to accept held changes, for which the guard is lifted.
    pub fn for_accept(share: &'a mut LocalShare, overlay: &'a Overlay, call: &'a HostCall<'_>) -> Self {
        let mut applier = Self::for_merge(share, overlay, call, None);
        applier.writer.is_approved = true;
        applier
    }

    pub fn apply(mut self, plan: &mut Plan) -> io::Result<()> {
        let twins = plan.unchanged.drain(..).map(|(inode, path, version)| (inode, (path, version)));
        self.writer.twins.extend(twins);
        let mut full_folders = self.remove(&mut plan.items)?;
        self.move_folders(plan, &mut full_folders)?;
        for index in full_folders.into_values() {
            plan.items[index].leave(Outcome::Refused, "the folder is not empty");
        }

        let (mut folders, mut files): (Vec<_>, Vec<_>) = plan
            .items
            .iter_mut()
            .filter(|item| item.info.is_some() && item.is_settled())
            .partition(|item| item.is_folder());
        for item in &mut folders {
            if let Action::Write { permissions, .. } = item.action {
                let made = self.writer.make_folder(item, permissions);
                self.note(item, made);
            }
        }
        // Build tools compare the times of files, so their order is kept.
        files.sort_by_key(|item| item.info.map(|info| info.mtime));
        for item in files {
            let action = std::mem::replace(&mut item.action, Action::Leave);
            let written = match &action {
                Action::Write { permissions, combined } => self.writer.write(item, *permissions, combined.as_deref()),
                Action::SetPermissions(permissions) => self.writer.set_file_permissions(item, *permissions),
                Action::Leave | Action::Remove => Ok(()),
            };
            item.action = action;
            self.note(item, written);
            self.record(item)?;
        }
        for item in folders.into_iter().rev() {
            if let Action::Write { permissions, .. } | Action::SetPermissions(permissions) = item.action {
                let set = self.writer.set_folder_permissions(item, permissions);
                self.note(item, set);
            }
            self.record(item)?;
        }
        Ok(())
    }

    /// Leaves the item out if a step for it has failed.
    fn note(&mut self, item: &mut Item, result: io::Result<()>) {
        match result {
            Err(error) => item.refuse(self.writer.share, &error),
            // This withdraws the approval.
            Ok(()) if self.writer.is_approved => drop(self.writer.share.take_denials()),
            Ok(()) => {}
        }
    }

    /// Records the item if it counts as merged. A deletion is recorded before the moves, and all else after them.
    fn record(&mut self, item: &Item) -> io::Result<()> {
        let Some(record) = self.record.as_mut().filter(|_| item.is_settled()) else { return Ok(()) };
        // Generated files are many, and are seldom worth combining.
        let kept = item.theirs.as_ref().filter(|_| !item.is_in_ignored_folder);
        let content = kept.and_then(|theirs| self.writer.overlay.content(&item.path, theirs).ok()?);
        let text = content.as_deref().filter(|content| lines::is_text(content));
        let path = if item.info.is_some() { &item.path } else { item.place() };
        record.merged(path, item.theirs.clone(), text, item.overlay_base.as_ref(), item.has_user_edit)
    }

    /// Makes the removals, from the deepest on. Returns the indexes of the folders that are not empty yet, by path.
    fn remove(&mut self, items: &mut [Item]) -> io::Result<HashMap<PathBuf, usize>> {
        let mut order: Vec<_> =
            (0..items.len()).filter(|index| items[*index].removes() || items[*index].info.is_none()).collect();
        order.sort_by(|one, other| items[*other].place().cmp(items[*one].place()));
        let mut full_folders = HashMap::new();
        for index in order {
            if !self.remove_one(&mut items[index])? {
                full_folders.insert(items[index].place().to_owned(), index);
            }
        }
        Ok(full_folders)
    }

    /// Returns false if it is a folder that is not empty.
    fn remove_one(&mut self, item: &mut Item) -> io::Result<bool> {
        if item.removes() {
            match self.writer.remove(item) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => return Ok(false),
                removed => self.note(item, removed),
            }
        }
        if item.info.is_none() {
            self.record(item)?;
        }
        Ok(true)
    }

    fn move_folders(&mut self, plan: &mut Plan, full_folders: &mut HashMap<PathBuf, usize>) -> io::Result<()> {
        let mut groups = BTreeMap::<_, Vec<Move>>::new();
        for (group, moved) in plan.selected_moves().filter(|(group, _)| plan.groups[group].outcome.arrives()) {
            groups.entry(group).or_default().push(moved.clone());
        }
        // This comes before any rename, since the overlay looks for each folder where it was when the plan was made.
        groups.values().flatten().try_for_each(|moved| self.writer.overlay.note_placed(moved))?;
        for (group, moves) in groups {
            let made = match Relocation::new(self.writer.share, &moves, self.session_id) {
                Ok(relocation) => self.relocate(relocation, &mut plan.items, full_folders)?,
                Err(error) => Err(explain(self.writer.share, &error).0),
            };
            if let Err(reason) = made {
                plan.groups.insert(group, Verdict { outcome: Outcome::Refused, reason: Some(reason) });
            }
        }
        plan.follow_groups();
        Ok(())
    }

    /// Makes all of a group's renames or none. The inner error says why they were not made.
    fn relocate(
        &mut self,
        relocation: Relocation,
        items: &mut [Item],
        full_folders: &mut HashMap<PathBuf, usize>,
    ) -> io::Result<Result<(), String>> {
        self.record.as_mut().map(|record| record.moving(relocation.renames())).transpose()?;
        let mut rename_all = || {
            for step in &relocation.taking_out {
                relocation::rename(self.writer.share, &step.from.0, &step.to.0)?;
                self.remove_emptied_parents(&step.from.0, items, full_folders)?;
            }
            relocation
                .putting_in
                .iter()
                .try_for_each(|step| relocation::rename(self.writer.share, &step.from.0, &step.to.0))
        };
        let made = rename_all().map_err(|error| explain(self.writer.share, &error).0);
        if made.is_err() {
            relocation::take_back(self.writer.share, &relocation.renames())?;
        }
        let moves = if made.is_ok() { relocation.moves } else { Vec::new() };
        self.record.as_mut().map(|record| record.moved(moves)).transpose()?;
        Ok(made)
    }

    /// Removes the deleted folders above `path` that only it has kept from being empty.
    fn remove_emptied_parents(
        &mut self,
        path: &Path,
        items: &mut [Item],
        full_folders: &mut HashMap<PathBuf, usize>,
    ) -> io::Result<()> {
        for folder in path.ancestors().skip(1) {
            match full_folders.get(folder) {
                Some(index) if self.remove_one(&mut items[*index])? => full_folders.remove(folder),
                _ => break,
            };
        }
        Ok(())
    }
}
