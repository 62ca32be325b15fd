//! A picture of the files in memory, on which changes can be reversed without making them. It holds only what has been
//! asked for, and keeps two versions of that: its base, and what it has become.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;

use super::disk::Disk;
use crate::journal::files::read_link;
use crate::journal::record::{State, Text, Xattrs};

pub type Id = usize;
pub const TOP: Id = 0;
/// A folder, and a name in it.
pub type Place = (Id, OsString);

/// A numbered file in a step, and what its record says of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SavedFile {
    pub step: u64,
    pub number: u64,
    pub size: u64,
    /// Version 1 has none.
    pub crc: Option<u32>,
}

/// Where a file's content is to be had. It is as long as the state says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    None,
    Disk(PathBuf),
    Saved(SavedFile),
    Target(Text),
    /// What the undo has composed itself.
    Bytes(Arc<[u8]>),
    Lost,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Version {
    pub state: State,
    pub source: Source,
}

#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub base: Option<Id>,
    pub now: Option<Id>,
}

/// One of a picture's two versions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// Its base.
    Present,
    /// What it has become.
    Wanted,
}

impl Slot {
    fn at(self, when: When) -> Option<Id> {
        if when == When::Present { self.base } else { self.now }
    }
}

/// A file or folder, whatever its names.
pub struct Object {
    pub base: Version,
    pub now: Version,
    /// Where the disk has it, if it does.
    pub on_disk: Option<PathBuf>,
    pub entries: BTreeMap<OsString, Slot>,
    /// A folder gets its time back only if nobody else has changed its entries.
    pub restores_time: bool,
    /// What it gets if it has to be made again.
    pub xattrs: Option<Xattrs>,
}

/// A name in the picture.
pub struct Listed {
    pub place: Place,
    pub id: Id,
    pub path: PathBuf,
}

pub struct Picture<'j> {
    pub objects: Vec<Object>,
    /// Without one, each file is taken to be as its records suggest.
    pub disk: Option<Disk<'j>>,
    /// The files that may have another name.
    pub by_inode: HashMap<u64, Id>,
}

pub fn folder_state() -> State {
    State { mode: libc::S_IFDIR | 0o755, ..State::default() }
}

impl<'j> Picture<'j> {
    pub fn new(disk: Option<Disk<'j>>) -> Self {
        let mut picture = Self { objects: Vec::new(), disk, by_inode: HashMap::new() };
        picture.add(Version { state: folder_state(), source: Source::None }, Some("/".into()));
        picture
    }

    pub fn add(&mut self, version: Version, on_disk: Option<PathBuf>) -> Id {
        let (id, state) = (self.objects.len(), version.state);
        // Of a file that was removed, an earlier record may tell of further names.
        if !state.is_folder() && (state.links > 1 || on_disk.is_none()) {
            self.by_inode.insert(state.inode, id);
        }
        self.objects.push(Object {
            base: version.clone(),
            now: version,
            on_disk,
            entries: BTreeMap::new(),
            restores_time: false,
            xattrs: None,
        });
        id
    }

    pub fn state(&self, id: Id) -> State {
        self.objects[id].now.state
    }

    /// `suggested` is what the records say is there.
    pub fn slot(&mut self, (folder, name): &Place, suggested: Option<State>) -> io::Result<Slot> {
        if let Some(slot) = self.objects[*folder].entries.get(name) {
            return Ok(*slot);
        }
        let id = match self.objects[*folder].on_disk.as_ref().map(|path| path.join(name)) {
            None => None,
            Some(path) if self.disk.is_some() => self.load(path)?,
            Some(_) => suggested.map(|state| self.add(Version { state, source: Source::None }, Some(PathBuf::new()))),
        };
        Ok(*self.objects[*folder].entries.entry(name.clone()).or_insert(Slot { base: id, now: id }))
    }

    fn load(&mut self, path: PathBuf) -> io::Result<Option<Id>> {
        let Some(found) = self.disk.as_ref().map(|disk| disk.find_if_there(&path)).transpose()?.flatten() else {
            return Ok(None);
        };
        let state = State::from(&found.stat);
        let is_it = |id: &&Id| self.objects[**id].on_disk.is_some() && self.objects[**id].base.state == state;
        if let Some(twin) = self.by_inode.get(&state.inode).filter(is_it) {
            return Ok(Some(*twin));
        }
        let source = match state.kind() {
            FileType::RegularFile => Source::Disk(path.clone()),
            FileType::Symlink => Source::Target(read_link(&found.file)?),
            _ => Source::None,
        };
        Ok(Some(self.add(Version { state, source }, Some(path))))
    }

    /// `None` if a folder on the way is missing, or is no folder.
    pub fn place_of(&mut self, path: &Path, when: When) -> io::Result<Option<Place>> {
        let mut names = path.iter().skip(1).map(OsStr::to_owned);
        let mut place = (TOP, names.next().unwrap_or_default());
        for name in names {
            match self.slot(&place, Some(folder_state()))?.at(when).filter(|id| self.state(*id).is_folder()) {
                Some(folder) => place = (folder, name),
                None => return Ok(None),
            }
        }
        Ok(Some(place))
    }

    /// What has this absolute path in the wanted version.
    pub fn find(&mut self, path: &Path) -> io::Result<Option<Id>> {
        self.find_below(TOP, path.strip_prefix("/").unwrap_or(path), When::Wanted)
    }

    pub fn find_below(&mut self, mut id: Id, path: &Path, when: When) -> io::Result<Option<Id>> {
        for part in path.components() {
            let (Component::Normal(name), true) = (part, self.state(id).is_folder()) else { return Ok(None) };
            let Some(next) = self.slot(&(id, name.to_owned()), None)?.at(when) else { return Ok(None) };
            id = next;
        }
        Ok(Some(id))
    }

    pub fn set(&mut self, (folder, name): &Place, id: Option<Id>) {
        self.objects[*folder].entries.entry(name.clone()).or_default().now = id;
    }

    /// Adds all the names that a folder has on the disk.
    pub fn load_entries(&mut self, folder: Id) -> io::Result<()> {
        let on_disk = self.objects[folder].on_disk.as_ref().filter(|_| self.state(folder).is_folder());
        let names = self.disk.as_ref().zip(on_disk).map(|(disk, path)| disk.names_in(path)).transpose()?;
        names.into_iter().flatten().try_for_each(|name| self.slot(&(folder, name), None).map(drop))
    }

    /// All that a folder holds, at any depth, by its path from there.
    pub fn load_all_below(&mut self, folder: Id, when: When) -> io::Result<Vec<PathBuf>> {
        let (mut found, mut folders) = (Vec::new(), vec![(folder, PathBuf::new())]);
        while let Some((folder, path)) = folders.pop() {
            self.load_entries(folder)?;
            for (name, id) in self.entries(folder, when) {
                found.push(path.join(name));
                folders.extend(self.state(id).is_folder().then(|| (id, path.join(name))));
            }
        }
        Ok(found)
    }

    fn entries(&self, folder: Id, when: When) -> impl Iterator<Item = (&OsString, Id)> {
        self.objects[folder].entries.iter().filter_map(move |(name, slot)| Some((name, slot.at(when)?)))
    }

    /// Makes what it has become its base.
    pub fn rebase(&mut self) {
        for object in &mut self.objects {
            object.base = object.now.clone();
            object.entries.values_mut().for_each(|slot| slot.base = slot.now);
        }
    }

    /// Every name of one version, each folder before its entries.
    pub fn list(&self, when: When) -> Vec<Listed> {
        self.list_below(TOP, "/".as_ref(), when)
    }

    /// The same for one folder, whose own path is `path`.
    pub fn list_below(&self, folder: Id, path: &Path, when: When) -> Vec<Listed> {
        let (mut all, mut folders) = (Vec::new(), vec![(folder, path.to_owned())]);
        while let Some((folder, path)) = folders.pop() {
            for (name, id) in self.entries(folder, when) {
                all.push(Listed { place: (folder, name.clone()), id, path: path.join(name) });
                folders.extend(self.state(id).is_folder().then(|| (id, path.join(name))));
            }
        }
        all
    }

    /// Whether the place holds the same in both versions.
    pub fn is_steady(&self, (folder, name): &Place) -> bool {
        self.objects[*folder].entries.get(name).is_some_and(|slot| slot.base == slot.now)
    }
}
