//! Refs get their earlier values back, in whichever files git keeps them by now.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::probe::Probe;
use super::repository::Repository;
use crate::git_refs::{self, PACKED, Refs};
use crate::journal::record::Update;
use crate::journal::undo::Problem;
use crate::journal::undo::picture::When;

const TABLES: &str = "reftable/tables.list";

/// The refs before and after the undo.
pub struct RefValues {
    pub present: Refs,
    pub wanted: Refs,
}

impl RefValues {
    pub fn changes(&self, name: &Path) -> bool {
        self.present.get(name) != self.wanted.get(name)
    }

    fn changed_names(&self) -> BTreeSet<PathBuf> {
        self.present.keys().chain(self.wanted.keys()).filter(|name| self.changes(name)).cloned().collect()
    }

    fn leave(&mut self, name: &Path) {
        set(&mut self.wanted, name, self.present.get(name).cloned());
    }

    /// What the refs point to now, which git has therefore not pruned.
    pub fn reachable(&self) -> BTreeSet<String> {
        self.present.values().cloned().collect()
    }
}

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

    fn refs(&mut self, when: When) -> io::Result<Refs> {
        self.load("refs")?;
        let mut refs = self.packed_refs(when)?;
        for name in self.files(when, "refs")?.into_keys().filter(|name| git_refs::is_name(name)) {
            refs.extend(self.read_ref(when, &name)?.map(|value| (name, value)));
        }
        Ok(refs)
    }

    fn ref_values(&mut self) -> io::Result<RefValues> {
        Ok(RefValues { present: self.refs(When::Present)?, wanted: self.refs(When::Wanted)? })
    }

    /// What the undo does to the refs, as it stands.
    pub fn ref_updates(&mut self) -> io::Result<Vec<Update>> {
        let values = self.ref_values()?;
        let update = |name: &PathBuf| Update {
            name: name.as_path().into(),
            before: values.present.get(name).cloned(),
            after: values.wanted.get(name).cloned(),
        };
        Ok(values.changed_names().iter().map(update).collect())
    }

    pub fn amend_refs(&mut self, probe: &Probe) -> io::Result<RefValues> {
        let mut values = self.ref_values()?;
        let is_packed_by_others =
            !self.history.is_opaque(PACKED.as_ref()) && self.problems.remove(Path::new(PACKED)).is_some();
        let mut problems = std::mem::take(&mut self.problems);
        problems.retain(|name, _| !name.starts_with("refs") || self.history.is_opaque(name));
        self.problems = problems;
        self.choose_values(&mut values);
        self.leave_what_cannot_be(&mut values, probe)?;
        if is_packed_by_others {
            self.keep_present(PACKED.as_ref())?;
        }
        self.store(&values.wanted)?;
        Ok(values)
    }

    /// Gives each ref what the first call found, and notes a conflict if someone else has changed it too.
    fn choose_values(&mut self, values: &mut RefValues) {
        let names = values.present.keys().chain(values.wanted.keys()).chain(self.history.chains.keys());
        let names: BTreeSet<_> =
            names.filter(|name| git_refs::is_name(name) && !self.history.is_opaque(name)).cloned().collect();
        for name in names {
            let present = values.present.get(&name);
            match self.history.chains.get(&name) {
                Some(chain) => {
                    if !chain.explains(present) && chain.before.as_ref() != present {
                        self.problems
                            .insert(name.clone(), if present.is_some() { Problem::Changed } else { Problem::Removed });
                    }
                    set(&mut values.wanted, &name, chain.before.clone());
                }
                None => {
                    if self.whereabouts.wanted.is_none() && present.is_some() {
                        self.problems.insert(name.clone(), Problem::Created);
                    }
                    values.leave(&name);
                }
            }
        }
    }

    /// Leaves a ref as it is if git would reject the repository otherwise.
    fn leave_what_cannot_be(&mut self, values: &mut RefValues, probe: &Probe) -> io::Result<()> {
        let changed = values.changed_names();
        let targets = changed.iter().filter_map(|name| values.wanted.get(name).cloned());
        let pruned = probe.incomplete(targets.collect(), &values.reachable())?;
        for name in &changed {
            let Some(value) = values.wanted.get(name) else { continue };
            // No ref can have the name of another's folder.
            let next = values.wanted.range(name.clone()..).nth(1).map(|(next, _)| next);
            let collides = next.is_some_and(|next| next.starts_with(name))
                || name.ancestors().skip(1).any(|folder| values.wanted.contains_key(folder));
            if collides || pruned.contains(value) {
                self.problems.insert(name.clone(), if collides { Problem::Created } else { Problem::Pruned });
                values.leave(name);
            }
        }
        let symbolic = values
            .wanted
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), git_refs::target_of(value)?.to_owned())));
        for (name, target) in symbolic.collect::<Vec<_>>() {
            if !values.wanted.contains_key(&target) {
                values.leave(if values.present.contains_key(&target) { &target } else { &name });
            }
        }
        self.note_checked_out_branches(values)
    }

    /// It is a conflict to delete a branch that someone has checked out since, unless it is the repository's first.
    fn note_checked_out_branches(&mut self, values: &RefValues) -> io::Result<()> {
        let deleted: BTreeMap<_, _> =
            values.present.iter().filter(|(name, _)| !values.wanted.contains_key(*name)).collect();
        if deleted.is_empty() || !values.wanted.keys().any(|name| name.starts_with("refs/heads")) {
            return Ok(());
        }
        let mut heads = vec![PathBuf::from("HEAD")];
        if let Some(id) = self.get(When::Wanted, "worktrees")?.filter(|id| self.picture.state(*id).is_folder()) {
            self.picture.load_entries(id)?;
            heads.extend(
                self.picture.objects[id].entries.keys().map(|name| Path::new("worktrees").join(name).join("HEAD")),
            );
        }
        for head in heads {
            let branch =
                self.read_ref(When::Wanted, &head)?.and_then(|value| git_refs::target_of(&value).map(Path::to_owned));
            if branch.is_some_and(|branch| deleted.contains_key(&branch)) && self.is_steady(&head)? {
                self.problems.insert(head, Problem::Changed);
            }
        }
        Ok(())
    }

    /// Changes as few files as it takes for the wanted version to have these refs.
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

    /// `folder` holds a worktree's records. Its `HEAD` may be detached at a commit that has been pruned.
    pub fn amend_head(&mut self, folder: &Path, probe: &Probe) -> io::Result<()> {
        let head = folder.join("HEAD");
        if self.is_steady(&head)? {
            return Ok(());
        }
        let wanted = self.read_ref(When::Wanted, &head)?.into_iter().collect();
        let reachable = self.refs(When::Present)?.into_values().collect();
        if !probe.incomplete(wanted, &reachable)?.is_empty() {
            let is_removed_worktree = !folder.as_os_str().is_empty() && self.get(When::Present, &head)?.is_none();
            self.keep_present(if is_removed_worktree { folder } else { &head })?;
            self.problems.insert(head, Problem::Pruned);
        }
        Ok(())
    }

    /// Refs in the reftable format are restored as files, but only if all the tables that were listed then come back.
    pub fn amend_reftable(&mut self) -> io::Result<()> {
        for table in String::from_utf8_lossy(&self.read(When::Wanted, TABLES)?.unwrap_or_default()).lines() {
            if self.get(When::Wanted, Path::new("reftable").join(table))?.is_none() {
                self.problems.insert(TABLES.into(), Problem::NotKept);
                return self.keep_present("reftable".as_ref());
            }
        }
        Ok(())
    }
}
