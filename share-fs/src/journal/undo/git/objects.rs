//! Adjusts the object store. Deleted objects come back, and new ones stay, since anyone may have built on them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::probe::GitProbe;
use super::repository::{ALTERNATES, Repository, SHALLOW};
use crate::git_objects::ObjectFile;
use crate::journal::JournalError;
use crate::journal::undo::Conflict;
use crate::journal::undo::shadow_tree::{ContentSource, FileId, FileVersion, When};

/// The folders of a git folder that store objects.
const STORES: [&str; 2] = ["objects", "lfs"];
/// The prefixes of the paths of git's caches. The files of each cache refer to each other, and to objects or packs.
const CACHES: [&str; 2] = ["objects/info/commit-graph", "objects/pack/multi-pack-index"];

impl Repository<'_, '_> {
    /// Returns the object files that the tree has loaded so far.
    pub fn object_files(&mut self, when: When) -> io::Result<BTreeMap<PathBuf, FileId>> {
        let mut files = BTreeMap::new();
        for store in STORES {
            files.extend(self.files(when, store)?.into_iter().filter(|(name, _)| ObjectFile::at(name).is_some()));
        }
        Ok(files)
    }

    /// Keeps every valid object that exists or that a call added, and dismisses the conflicts in the object store.
    pub fn keep_objects(&mut self) -> Result<(), JournalError> {
        let new_objects = std::mem::take(&mut self.history.new_objects);
        for (name, id) in self.object_files(When::Present)? {
            let wanted = self.get(When::Wanted, &name)?;
            let is_as_good = |wanted: FileId| {
                let present = self.version(When::Present, id);
                let wanted = self.version(When::Wanted, wanted);
                // Git only updates the time of an object that it would otherwise write again.
                let is_only_touched = present.source == wanted.source
                    && (present.state.size, present.state.mode) == (wanted.state.size, wanted.state.mode);
                is_only_touched || wanted.source == ContentSource::Lost
            };
            // An object that the calls did not add is someone else's, in a folder that the calls created.
            if wanted.map_or(!new_objects.contains_key(&name), is_as_good) {
                self.keep_present(&name)?;
                self.conflicts.remove(&name);
            }
        }
        let mut new_packs = BTreeSet::new();
        for (name, versions) in new_objects {
            let is_kept = self.get(When::Wanted, &name)?.is_none() && self.keep_new_object(&name, versions)?;
            if is_kept && ObjectFile::at(&name) == Some(ObjectFile::Pack) {
                new_packs.insert(name.with_extension(""));
            }
        }
        self.drop_unusable_packs(&new_packs)?;
        if self.get(When::Present, "objects")?.is_some() {
            for cache in CACHES {
                self.drop_cache_if_touched(cache)?;
            }
        }
        self.conflicts.retain(|name, conflict| {
            let is_lost_object = *conflict == Conflict::NotKept && ObjectFile::at(name).is_some();
            !STORES.iter().any(|store| name.starts_with(store)) || name == ALTERNATES || is_lost_object
        });
        Ok(())
    }

    /// Keeps the oldest version of a new object whose content matches its name.
    /// Returns false if all are junk or forged.
    fn keep_new_object(&mut self, name: &Path, versions: Vec<(FileId, FileVersion)>) -> Result<bool, JournalError> {
        for (id, mut version) in versions.into_iter().rev() {
            self.journal.check_source(&mut version.source, &self.path_of(name))?;
            let content = self.journal.open_content(self.disk, &version).ok().flatten();
            if version.state.kind() == FileType::RegularFile
                && version.source != ContentSource::None
                && ObjectFile::at(name).zip(content).is_some_and(|(kind, content)| kind.matches(content))
            {
                self.tree.files[id].wanted = version;
                self.put(name, id)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Removes the packs that lack a part, and those of the `new` ones that git rejects.
    fn drop_unusable_packs(&mut self, new: &BTreeSet<PathBuf>) -> io::Result<()> {
        let mut packs = BTreeMap::<_, Vec<_>>::new();
        for name in self.files(When::Wanted, "objects/pack")?.into_keys() {
            if ObjectFile::at(&name).is_some()
                && (new.contains(&name.with_extension("")) || !self.is_unchanged(&name)?)
            {
                packs.entry(name.with_extension("")).or_default().push(name);
            }
        }
        let probe = if new.is_empty() { GitProbe::unavailable() } else { self.probe()? };
        for (pack, files) in packs {
            let mut has = |extension| {
                let id = self.get(When::Wanted, pack.with_extension(extension))?;
                io::Result::Ok(id.is_some_and(|id| self.version(When::Wanted, id).source != ContentSource::Lost))
            };
            let is_usable = has("pack")? && has("idx")? && (!new.contains(&pack) || probe.is_valid_pack(&pack)?);
            if !is_usable {
                for name in &files {
                    self.remove(name)?;
                }
            }
        }
        Ok(())
    }

    /// Removes a cache if the undo involves it. The next `git gc` makes a new one.
    ///
    /// The earlier cache may list objects that are gone, and one that the calls wrote cannot be trusted.
    fn drop_cache_if_touched(&mut self, cache: &str) -> io::Result<()> {
        let folder = Path::new(cache).parent().unwrap_or(Path::new(""));
        let is_part = |name: &PathBuf| name.to_string_lossy().starts_with(cache);
        let mut is_touched = self.conflicts.keys().any(is_part);
        for when in [When::Present, When::Wanted] {
            for name in self.files(when, folder)?.into_keys().filter(is_part) {
                is_touched |= !self.is_unchanged(name)?;
            }
        }
        if is_touched {
            self.load(folder)?;
            for name in self.files(When::Wanted, folder)?.into_keys().filter(is_part) {
                self.remove(&name)?;
            }
        }
        Ok(())
    }

    /// Keeps the entries of `shallow` that are still needed. A commit that a call fetched without its parents stays,
    /// and so must the note that it has none.
    pub fn keep_needed_shallow_commits(&mut self, probe: &GitProbe) -> io::Result<()> {
        if self.is_unchanged(SHALLOW)? {
            return Ok(());
        }
        let mut commits = |when| {
            let bytes = self.read(when, SHALLOW)?.unwrap_or_default();
            io::Result::Ok(String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect::<BTreeSet<_>>())
        };
        let present = commits(When::Present)?;
        let wanted = commits(When::Wanted)?;
        let needed = probe.incomplete(present.difference(&wanted).cloned().collect(), &BTreeSet::new())?;
        self.dismiss_conflicts(|name| name == SHALLOW);
        if needed.is_empty() {
            return Ok(());
        }
        let lines: String = wanted.union(&needed).map(|id| format!("{id}\n")).collect();
        probe.write(SHALLOW.as_ref(), &mut lines.as_bytes())?;
        self.write(SHALLOW.as_ref(), lines.into())
    }
}
