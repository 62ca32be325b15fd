//! Gives refs their earlier values, whether git has them loose or packed by the time of the undo.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::probe::GitProbe;
use super::repository::Repository;
use crate::git_refs::{self, PACKED, Refs};
use crate::journal::record::GitUpdate;
use crate::journal::undo::Conflict;
use crate::journal::undo::shadow_tree::When;

/// The list of tables in a repository that has the reftable format.
const TABLES: &str = "reftable/tables.list";

/// The refs before and after the undo.
pub struct RefValues {
    pub present: Refs,
    pub wanted: Refs,
}

impl RefValues {
    /// Returns whether the undo changes the ref `name`.
    pub fn changes(&self, name: &Path) -> bool {
        self.present.get(name) != self.wanted.get(name)
    }

    fn changed_names(&self) -> BTreeSet<PathBuf> {
        self.present.keys().chain(self.wanted.keys()).filter(|name| self.changes(name)).cloned().collect()
    }

    /// Makes the undo leave the ref `name` as it is.
    fn keep_present(&mut self, name: &Path) {
        set(&mut self.wanted, name, self.present.get(name).cloned());
    }

    /// Returns what the refs point to at present, which git has therefore not pruned.
    pub fn reachable(&self) -> BTreeSet<String> {
        self.present.values().cloned().collect()
    }
}

/// Sets a ref's value, or removes the ref.
fn set(refs: &mut Refs, name: &Path, value: Option<String>) {
    match value {
        Some(value) => refs.insert(name.to_owned(), value),
        None => refs.remove(name),
    };
}

impl Repository<'_, '_> {
    fn read_ref(&mut self, when: When, name: &Path) -> io::Result<Option<String>> {
        Ok(self.read(when, name)?.and_then(|bytes| git_refs::parse_loose(&bytes)))
    }

    fn packed_refs(&mut self, when: When) -> io::Result<Refs> {
        Ok(git_refs::parse_packed(&self.read(when, PACKED)?.unwrap_or_default()))
    }

    /// Returns all refs of one version. A loose ref overrides a packed one.
    fn refs(&mut self, when: When) -> io::Result<Refs> {
        self.load("refs")?;
        let mut refs = self.packed_refs(when)?;
        for name in self.files(when, "refs")?.into_keys().filter(|name| git_refs::is_ref_name(name)) {
            if let Some(value) = self.read_ref(when, &name)? {
                refs.insert(name, value);
            }
        }
        Ok(refs)
    }

    fn ref_values(&mut self) -> io::Result<RefValues> {
        Ok(RefValues { present: self.refs(When::Present)?, wanted: self.refs(When::Wanted)? })
    }

    /// Returns how the wanted version, as adjusted so far, changes the refs.
    pub fn ref_updates(&mut self) -> io::Result<Vec<GitUpdate>> {
        let values = self.ref_values()?;
        let update = |name: &PathBuf| GitUpdate {
            name: name.as_path().into(),
            before: values.present.get(name).cloned(),
            after: values.wanted.get(name).cloned(),
        };
        Ok(values.changed_names().iter().map(update).collect())
    }

    /// Chooses each ref's value and stores it in the wanted version.
    /// Conflicts of files are replaced by conflicts of values.
    pub fn adjust_refs(&mut self, probe: &GitProbe) -> io::Result<RefValues> {
        let mut values = self.ref_values()?;
        let is_packed_by_others =
            !self.history.is_opaque(PACKED.as_ref()) && self.conflicts.remove(Path::new(PACKED)).is_some();
        self.conflicts.retain(|name, _| !name.starts_with("refs") || self.history.is_opaque(name));
        self.choose_values(&mut values);
        self.keep_unrestorable_refs(&mut values, probe)?;
        if is_packed_by_others {
            self.keep_present(PACKED.as_ref())?;
        }
        self.store(&values.wanted)?;
        Ok(values)
    }

    /// Gives each ref the value from before the first call, and records a conflict if someone else has changed it too.
    fn choose_values(&mut self, values: &mut RefValues) {
        let names = values.present.keys().chain(values.wanted.keys()).chain(self.history.values.keys());
        let names: BTreeSet<_> =
            names.filter(|name| git_refs::is_ref_name(name) && !self.history.is_opaque(name)).cloned().collect();
        for name in names {
            let present = values.present.get(&name);
            match self.history.values.get(&name) {
                Some(history) => {
                    if !history.explains(present) && history.before.as_ref() != present {
                        self.conflicts.insert(
                            name.clone(),
                            if present.is_some() { Conflict::Changed } else { Conflict::Removed },
                        );
                    }
                    set(&mut values.wanted, &name, history.before.clone());
                }
                None => {
                    if self.paths.wanted.is_none() && present.is_some() {
                        self.conflicts.insert(name.clone(), Conflict::Created);
                    }
                    values.keep_present(&name);
                }
            }
        }
    }

    /// Leaves a ref as it is if git would reject its earlier value: a pruned object, a colliding name or
    /// a dangling symbolic ref.
    fn keep_unrestorable_refs(&mut self, values: &mut RefValues, probe: &GitProbe) -> io::Result<()> {
        let changed = values.changed_names();
        let targets = changed.iter().filter_map(|name| values.wanted.get(name).cloned());
        let pruned = probe.incomplete(targets.collect(), &values.reachable())?;
        for name in &changed {
            let Some(value) = values.wanted.get(name) else { continue };
            // A ref cannot have the name of another ref's folder.
            let next = values.wanted.range(name.clone()..).nth(1).map(|(next, _)| next);
            let collides = next.is_some_and(|next| next.starts_with(name))
                || name.ancestors().skip(1).any(|folder| values.wanted.contains_key(folder));
            if collides || pruned.contains(value) {
                self.conflicts.insert(name.clone(), if collides { Conflict::Created } else { Conflict::Pruned });
                values.keep_present(name);
            }
        }
        let symbolic = values
            .wanted
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), git_refs::target_of(value)?.to_owned())));
        for (name, target) in symbolic.collect::<Vec<_>>() {
            if !values.wanted.contains_key(&target) {
                values.keep_present(if values.present.contains_key(&target) { &target } else { &name });
            }
        }
        self.note_checked_out_branches(values)
    }

    /// Records a conflict if the undo deletes a branch that someone has checked out since, unless no
    /// branch would be left.
    fn note_checked_out_branches(&mut self, values: &RefValues) -> io::Result<()> {
        let deleted: BTreeMap<_, _> =
            values.present.iter().filter(|(name, _)| !values.wanted.contains_key(*name)).collect();
        if deleted.is_empty() || !values.wanted.keys().any(|name| name.starts_with("refs/heads")) {
            return Ok(());
        }
        let mut heads = vec![PathBuf::from("HEAD")];
        if let Some(id) = self.get(When::Wanted, "worktrees")?.filter(|id| self.tree.state(*id).is_folder()) {
            self.tree.load_entries(id)?;
            heads.extend(self.tree.files[id].entries.keys().map(|name| Path::new("worktrees").join(name).join("HEAD")));
        }
        for head in heads {
            let branch =
                self.read_ref(When::Wanted, &head)?.and_then(|value| git_refs::target_of(&value).map(Path::to_owned));
            if branch.is_some_and(|branch| deleted.contains_key(&branch)) && self.is_unchanged(&head)? {
                self.conflicts.insert(head, Conflict::Changed);
            }
        }
        Ok(())
    }

    /// Stores `refs` in the wanted version, changing as few files as possible.
    fn store(&mut self, refs: &Refs) -> io::Result<()> {
        let stored = self.refs(When::Wanted)?;
        for name in stored.keys().filter(|name| !refs.contains_key(*name)) {
            self.remove(name)?;
        }
        if self.packed_refs(When::Wanted)?.keys().any(|name| !refs.contains_key(name)) {
            let packed = self.read(When::Wanted, PACKED)?.unwrap_or_default();
            self.write(PACKED.as_ref(), git_refs::filter_packed(&packed, |name| refs.contains_key(name)))?;
        }
        for (name, value) in refs.iter().filter(|(name, value)| stored.get(*name) != Some(value)) {
            if self.read_ref(When::Present, name)?.as_ref() == Some(value) {
                self.keep_present(name)?;
            } else {
                self.write(name, format!("{value}\n").into())?;
            }
        }
        Ok(())
    }

    /// Keeps the present `HEAD` of a worktree if the earlier one is detached at a commit that has been pruned.
    ///
    /// `folder` is the git folder itself or a linked worktree's folder in it.
    pub fn adjust_head(&mut self, folder: &Path, probe: &GitProbe) -> io::Result<()> {
        let head = folder.join("HEAD");
        if self.is_unchanged(&head)? {
            return Ok(());
        }
        let wanted = self.read_ref(When::Wanted, &head)?.into_iter().collect();
        let reachable = self.refs(When::Present)?.into_values().collect();
        if !probe.incomplete(wanted, &reachable)?.is_empty() {
            let is_removed_worktree = !folder.as_os_str().is_empty() && self.get(When::Present, &head)?.is_none();
            self.keep_present(if is_removed_worktree { folder } else { &head })?;
            self.conflicts.insert(head, Conflict::Pruned);
        }
        Ok(())
    }

    /// Keeps the present reftable unless all tables that the earlier one listed come back.
    /// Such refs are restored as plain files.
    pub fn adjust_reftable(&mut self) -> io::Result<()> {
        for table in String::from_utf8_lossy(&self.read(When::Wanted, TABLES)?.unwrap_or_default()).lines() {
            if self.get(When::Wanted, Path::new("reftable").join(table))?.is_none() {
                self.conflicts.insert(TABLES.into(), Conflict::NotKept);
                return self.keep_present("reftable".as_ref());
            }
        }
        Ok(())
    }
}
