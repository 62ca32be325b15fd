//! One git directory in a picture, with the means to read both its versions and to change the wanted one.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::FileType;

use super::Whereabouts;
use crate::journal::Journal;
use crate::journal::record::State;
use crate::journal::undo::Problem;
use crate::journal::undo::disk::Disk;
use crate::journal::undo::git_history::{DirectoryHistory, GitHistory};
use crate::journal::undo::picture::{Id, Picture, Source, TOP, Version, When};

/// A larger list of refs, reflog or index is not read.
const MAX_READ: u64 = 256 << 20;

/// Its methods take paths from the git directory.
pub struct Repository<'r, 'j> {
    pub journal: &'j Journal,
    pub disk: &'r Disk<'j>,
    pub picture: &'r mut Picture<'j>,
    /// All that had a name in the wanted version before any amending.
    wanted: &'r HashSet<Id>,
    pub id: Id,
    pub whereabouts: Whereabouts,
    pub history: DirectoryHistory,
    /// Those of the linked worktrees' records are taken from here.
    pub other_histories: &'r mut GitHistory,
    pub problems: BTreeMap<PathBuf, Problem>,
}

impl<'r, 'j> Repository<'r, 'j> {
    pub fn new(
        journal: &'j Journal,
        disk: &'r Disk<'j>,
        picture: &'r mut Picture<'j>,
        wanted: &'r HashSet<Id>,
        (id, whereabouts): (Id, Whereabouts),
        other_histories: &'r mut GitHistory,
    ) -> Self {
        let history = other_histories.directories.remove(&id).unwrap_or_default();
        Self { journal, disk, picture, wanted, id, whereabouts, history, other_histories, problems: BTreeMap::new() }
    }

    /// The host path by which the user knows a file.
    pub fn path_of(&self, name: &Path) -> PathBuf {
        let Whereabouts { present, wanted } = &self.whereabouts;
        present.as_ref().or(wanted.as_ref()).into_iter().flatten().chain(name).collect()
    }

    /// Takes over the problems in this directory. A file that is still being written stays a conflict in any case.
    pub fn take_problems(&mut self, all: &mut BTreeMap<PathBuf, Problem>) {
        let Whereabouts { present, wanted } = &self.whereabouts;
        all.retain(|path, problem| {
            let name = present.iter().chain(wanted).find_map(|folder| path.strip_prefix(folder).ok());
            let name = name.filter(|_| *problem != Problem::Busy);
            name.map(|name| self.problems.insert(name.to_owned(), *problem)).is_none()
        });
    }

    pub fn return_problems(&self, all: &mut BTreeMap<PathBuf, Problem>) {
        all.extend(self.problems.iter().map(|(name, problem)| (self.path_of(name), *problem)));
    }

    /// Says whether there were any.
    pub fn forget_problems(&mut self, is_harmless: impl Fn(&Path) -> bool) -> bool {
        let count = self.problems.len();
        self.problems.retain(|name, _| !is_harmless(name));
        self.problems.len() < count
    }

    pub fn get(&mut self, when: When, name: impl AsRef<Path>) -> io::Result<Option<Id>> {
        self.picture.find_below(self.id, name.as_ref(), when)
    }

    pub fn version(&self, when: When, id: Id) -> &Version {
        let object = &self.picture.objects[id];
        if when == When::Present { &object.base } else { &object.now }
    }

    /// Whether the undo leaves a file as it is.
    pub fn is_steady(&mut self, name: impl AsRef<Path>) -> io::Result<bool> {
        let (present, wanted) = (self.get(When::Present, &name)?, self.get(When::Wanted, &name)?);
        Ok(present == wanted
            && present.is_none_or(|id| self.version(When::Present, id) == self.version(When::Wanted, id)))
    }

    /// `None` if it is no regular file, or is too large, or was not kept.
    pub fn read(&mut self, when: When, name: impl AsRef<Path>) -> io::Result<Option<Vec<u8>>> {
        let Some(id) = self.get(when, name)? else { return Ok(None) };
        let version = self.version(when, id);
        let is_readable = version.state.kind() == FileType::RegularFile && version.state.size <= MAX_READ;
        if is_readable { self.journal.content(self.disk, version) } else { Ok(None) }
    }

    /// Adds to the picture all that the disk has below a folder.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> io::Result<()> {
        for when in [When::Present, When::Wanted] {
            if let Some(id) = self.get(when, &folder)?.filter(|id| self.picture.state(*id).is_folder()) {
                self.picture.load_all_below(id, when)?;
            }
        }
        Ok(())
    }

    /// What the picture holds so far below a folder, other than folders.
    pub fn files(&mut self, when: When, folder: impl AsRef<Path>) -> io::Result<BTreeMap<PathBuf, Id>> {
        let listed = self.get(when, &folder)?.map(|id| self.picture.list_below(id, folder.as_ref(), when));
        let files = listed.into_iter().flatten().filter(|listed| !self.picture.state(listed.id).is_folder());
        Ok(files.map(|listed| (listed.path, listed.id)).collect())
    }

    /// Gives an object this name in the wanted version, over whatever has it, and with the folders that it needs.
    pub fn put(&mut self, name: &Path, id: Id) -> io::Result<()> {
        self.put_below(self.id, name, id)
    }

    fn put_below(&mut self, mut folder: Id, name: &Path, id: Id) -> io::Result<()> {
        let mut parts = name.iter().peekable();
        while let Some(part) = parts.next() {
            let place = (folder, part.to_owned());
            let slot = self.picture.slot(&place, None)?;
            let is_folder = |id: &Id| self.picture.state(*id).is_folder();
            let (wanted, present) = (slot.now.filter(is_folder), slot.base.filter(is_folder));
            folder = match (parts.peek(), wanted.or(present.filter(|id| !self.wanted.contains(id)))) {
                (None, _) => {
                    // The undo can remove only what the picture holds.
                    wanted.map(|replaced| self.picture.load_all_below(replaced, When::Wanted)).transpose()?;
                    id
                }
                (_, Some(existing)) => existing,
                (_, None) => {
                    let state = State { mode: self.picture.state(folder).mode, ..State::default() };
                    self.picture.add(Version { state, source: Source::None }, None)
                }
            };
            self.picture.set(&place, Some(folder));
        }
        Ok(())
    }

    pub fn remove(&mut self, name: &Path) -> io::Result<()> {
        let folder = self.get(When::Wanted, name.parent().unwrap_or(name))?;
        if let Some(place) = folder.zip(name.file_name().map(ToOwned::to_owned)) {
            self.load(name)?;
            self.picture.set(&place, None);
        }
        Ok(())
    }

    pub fn write(&mut self, name: &Path, bytes: Vec<u8>) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let state = State {
            // A repository that a group shares has folders and files that it can write.
            mode: libc::S_IFREG | (self.picture.state(self.id).mode & 0o666),
            size: bytes.len() as u64,
            links: 1,
            modified: (now.as_secs().cast_signed(), now.subsec_nanos()),
            ..State::default()
        };
        let id = self.picture.add(Version { state, source: Source::Bytes(bytes.into()) }, None);
        self.put(name, id)
    }

    /// Makes the undo leave a file or a folder as it is on the disk.
    pub fn keep_present(&mut self, name: &Path) -> io::Result<()> {
        let Some(id) = self.get(When::Present, name)? else { return self.remove(name) };
        if self.wanted.contains(&id) && self.get(When::Wanted, name)? != Some(id) {
            // It also goes back to the name that a call moved it from, and must not become a hard link of that.
            return self.read(When::Present, name)?.map_or(Ok(()), |bytes| self.write(name, bytes));
        }
        self.reset(id);
        self.put(name, id)
    }

    /// Makes the wanted version of an object, and of all that it holds, the present one.
    fn reset(&mut self, id: Id) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let object = &mut self.picture.objects[id];
            (object.now, object.restores_time) = (object.base.clone(), false);
            for slot in object.entries.values_mut() {
                let is_moved_back = slot.base != slot.now && slot.base.is_some_and(|id| self.wanted.contains(&id));
                slot.now = slot.base.filter(|_| !is_moved_back);
                pending.extend(slot.now);
            }
        }
    }

    /// For a directory that the undo would remove. If an earlier one comes back in its place, that gets its objects.
    pub fn keep_whole(&mut self) -> io::Result<()> {
        let path = self.path_of("".as_ref());
        let from_top = path.strip_prefix("/").unwrap_or(&path);
        if let Some(earlier) = self.picture.find(&path)?.filter(|id| self.picture.state(*id).is_folder()) {
            return self.object_files(When::Present)?.into_iter().try_for_each(|(name, id)| {
                if self.picture.find_below(earlier, &name, When::Wanted)?.is_some() {
                    return Ok(());
                }
                self.reset(id);
                self.put_below(earlier, &name, id)
            });
        }
        for ancestor in path.ancestors() {
            // A file that comes back in its way matters more.
            if self.picture.find(ancestor)?.is_some_and(|id| !self.picture.state(id).is_folder()) {
                return Ok(());
            }
        }
        self.reset(self.id);
        self.put_below(TOP, from_top, self.id)
    }
}
