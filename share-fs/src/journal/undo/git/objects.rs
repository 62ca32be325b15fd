//! The object store: deleted objects come back, and new ones stay, since anyone may have built on them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::probe::Probe;
use super::repository::Repository;
use crate::git_objects::ObjectFile;
use crate::journal::JournalError;
use crate::journal::undo::Problem;
use crate::journal::undo::picture::{Id, Source, Version, When};

const STORES: [&str; 2] = ["objects", "lfs"];
/// The starts of the names of git's caches. The files of each kind refer to each other, and to objects or packs.
const CACHES: [&str; 2] = ["objects/info/commit-graph", "objects/pack/multi-pack-index"];
const ALTERNATES: &str = "objects/info/alternates";
const SHALLOW: &str = "shallow";

impl Repository<'_, '_> {
    /// Those that the picture holds so far.
    pub fn object_files(&mut self, when: When) -> io::Result<BTreeMap<PathBuf, Id>> {
        let mut files = BTreeMap::new();
        for store in STORES {
            files.extend(self.files(when, store)?.into_iter().filter(|(name, _)| ObjectFile::at(name).is_some()));
        }
        Ok(files)
    }

    pub fn keep_objects(&mut self) -> Result<(), JournalError> {
        let new_objects = std::mem::take(&mut self.history.new_objects);
        for (name, id) in self.object_files(When::Present)? {
            let wanted = self.get(When::Wanted, &name)?;
            let is_as_good = |wanted: Id| {
                let (present, wanted) = (self.version(When::Present, id), self.version(When::Wanted, wanted));
                // Git sets the time of an object that it was about to write again.
                let is_only_touched = present.source == wanted.source
                    && (present.state.size, present.state.mode) == (wanted.state.size, wanted.state.mode);
                is_only_touched || wanted.source == Source::Lost
            };
            // One that the calls did not add is someone else's, in a folder that they made.
            if wanted.map_or(!new_objects.contains_key(&name), is_as_good) {
                self.keep_present(&name)?;
                self.problems.remove(&name);
            }
        }
        let mut new_packs = BTreeSet::new();
        for (name, versions) in new_objects {
            if self.get(When::Wanted, &name)?.is_none() && self.keep_new_object(&name, versions)? {
                new_packs.extend((ObjectFile::at(&name) == Some(ObjectFile::Pack)).then(|| name.with_extension("")));
            }
        }
        self.drop_unusable_packs(&new_packs)?;
        if self.get(When::Present, "objects")?.is_some() {
            CACHES.into_iter().try_for_each(|cache| self.drop_cache_if_touched(cache))?;
        }
        self.problems.retain(|name, problem| {
            let is_lost_object = *problem == Problem::NotKept && ObjectFile::at(name).is_some();
            !STORES.iter().any(|store| name.starts_with(store)) || name == ALTERNATES || is_lost_object
        });
        Ok(())
    }

    /// Keeps the first of its versions that is what its name says. Anything else was junk, or a forgery.
    fn keep_new_object(&mut self, name: &Path, versions: Vec<(Id, Version)>) -> Result<bool, JournalError> {
        for (id, mut version) in versions.into_iter().rev() {
            self.journal.check_source(&mut version.source, &self.path_of(name))?;
            let content = self.journal.open_content(self.disk, &version).ok().flatten();
            if version.state.kind() == FileType::RegularFile
                && version.source != Source::None
                && ObjectFile::at(name).zip(content).is_some_and(|(kind, content)| kind.matches(content))
            {
                self.picture.objects[id].now = version;
                self.put(name, id)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes out the remains of packs that lack a part, and the `new` ones that git rejects.
    fn drop_unusable_packs(&mut self, new: &BTreeSet<PathBuf>) -> io::Result<()> {
        let mut packs = BTreeMap::<_, Vec<_>>::new();
        for name in self.files(When::Wanted, "objects/pack")?.into_keys() {
            if ObjectFile::at(&name).is_some() && (new.contains(&name.with_extension("")) || !self.is_steady(&name)?) {
                packs.entry(name.with_extension("")).or_default().push(name);
            }
        }
        let probe = if new.is_empty() { Probe::unavailable() } else { self.probe()? };
        for (pack, files) in packs {
            let mut has = |extension| {
                let id = self.get(When::Wanted, pack.with_extension(extension))?;
                io::Result::Ok(id.is_some_and(|id| self.version(When::Wanted, id).source != Source::Lost))
            };
            if !(has("pack")? && has("idx")? && (!new.contains(&pack) || probe.is_valid_pack(&pack)?)) {
                files.iter().try_for_each(|name| self.remove(name))?;
            }
        }
        Ok(())
    }

    /// An earlier cache may list what is gone, and the calls' own cannot be trusted. The next `git gc` makes a new one.
    fn drop_cache_if_touched(&mut self, cache: &str) -> io::Result<()> {
        let folder = Path::new(cache).parent().unwrap_or(Path::new(""));
        let is_part = |name: &PathBuf| name.to_string_lossy().starts_with(cache);
        let mut is_touched = self.problems.keys().any(is_part);
        for when in [When::Present, When::Wanted] {
            for name in self.files(when, folder)?.into_keys().filter(is_part) {
                is_touched |= !self.is_steady(name)?;
            }
        }
        if is_touched {
            self.load(folder)?;
            self.files(When::Wanted, folder)?.into_keys().filter(is_part).try_for_each(|name| self.remove(&name))?;
        }
        Ok(())
    }

    /// Lays out the wanted object store for git to look at.
    pub fn probe(&mut self) -> io::Result<Probe> {
        let Some((git, objects)) = self.journal.git.as_ref().zip(self.get(When::Wanted, "objects")?) else {
            return Ok(Probe::unavailable());
        };
        let config = String::from_utf8_lossy(&self.read(When::Wanted, "config")?.unwrap_or_default()).to_lowercase();
        let is_sha256 = config.lines().any(|line| line.split_whitespace().collect::<String>() == "objectformat=sha256");
        let mut probe = Probe::new(git, is_sha256)?;
        self.picture.load_entries(objects)?;
        for (name, slot) in self.picture.objects[objects].entries.clone() {
            let Some(id) = slot.now.filter(|id| self.picture.state(*id).is_folder()) else { continue };
            let (folder, object) = (Path::new("objects").join(&name), &self.picture.objects[id]);
            match object.on_disk.as_ref().filter(|_| name.len() == 2 && object.entries.is_empty()) {
                Some(untouched) => probe.link(&folder, untouched)?,
                None => {
                    self.load(&folder)?;
                    for (name, id) in self.files(When::Wanted, &folder)? {
                        if ObjectFile::at(&name).is_some() {
                            probe.is_partial_clone |= name.extension().is_some_and(|extension| extension == "promisor");
                            self.lay_out(&probe, &name, id)?;
                        }
                    }
                }
            }
        }
        let alternates =
            String::from_utf8_lossy(&self.read(When::Wanted, ALTERNATES)?.unwrap_or_default()).into_owned();
        let store = self.path_of("objects".as_ref());
        let absolute: String = alternates.lines().map(|line| format!("{}\n", store.join(line).display())).collect();
        probe.write(ALTERNATES.as_ref(), &mut absolute.as_bytes())?;
        if let Some(id) = self.get(When::Wanted, SHALLOW)? {
            self.lay_out(&probe, SHALLOW.as_ref(), id)?;
        }
        Ok(probe)
    }

    /// Gives the probe a file's wanted content, without a copy if a file holds exactly that.
    pub fn lay_out(&self, probe: &Probe, name: &Path, id: Id) -> io::Result<()> {
        let (present, wanted) = (self.version(When::Present, id), self.version(When::Wanted, id));
        match &wanted.source {
            _ if wanted.state.kind() != FileType::RegularFile => Ok(()),
            Source::Disk(path) if wanted.state.size == present.state.size => probe.link(name, path),
            Source::Saved(saved) => probe.link(name, &self.journal.path_of_saved(saved)),
            _ => self
                .journal
                .open_content(self.disk, wanted)?
                .map_or(Ok(()), |mut content| probe.write(name, &mut content)),
        }
    }

    /// A commit that a call fetched without its parents stays, and so must the note that it has none.
    pub fn keep_needed_shallow_commits(&mut self, probe: &Probe) -> io::Result<()> {
        if self.is_steady(SHALLOW)? {
            return Ok(());
        }
        let mut commits = |when| {
            let bytes = self.read(when, SHALLOW)?.unwrap_or_default();
            io::Result::Ok(String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect::<BTreeSet<_>>())
        };
        let (present, wanted) = (commits(When::Present)?, commits(When::Wanted)?);
        let needed = probe.incomplete(present.difference(&wanted).cloned().collect(), &BTreeSet::new())?;
        self.forget_problems(|name| name == SHALLOW);
        if needed.is_empty() {
            return Ok(());
        }
        let lines: String = wanted.union(&needed).map(|id| format!("{id}\n")).collect();
        probe.write(SHALLOW.as_ref(), &mut lines.as_bytes())?;
        self.write(SHALLOW.as_ref(), lines.into())
    }
}
