//! A copy of the file tree in memory, on which changes can be reversed without touching the disk.
//!
//! It loads only the files that are asked for. It keeps two versions of them: the present one, and the one that is
//! wanted once the records have been reversed.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;

use super::disk::UndoDisk;
use crate::files::read_link;
use crate::journal::record::{FileState, OsText, Xattrs};

/// An index into [`ShadowTree::files`].
pub type FileId = usize;
/// The folder `/`.
pub const ROOT: FileId = 0;
/// A folder, and a name in it.
pub type Location = (FileId, OsString);

/// A numbered file of saved content in a step, and what its record says about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SavedFile {
    pub step: u64,
    pub number: u64,
    pub size: u64,
    /// Its checksum. Version 1 of the format has none.
    pub crc: Option<u32>,
}

/// Where a file's content can be read. Only as many bytes count as the file's state says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ContentSource {
    /// The file has no content, or none that matters.
    None,
    /// The content is in this file on the disk.
    Disk(PathBuf),
    /// The content is in the journal.
    Saved(SavedFile),
    /// The content is that of an overlay's lower file, which has this origin and which the view no longer shows.
    Lower(PathBuf),
    /// The file is a symlink with this target.
    Target(OsText),
    /// The undo has composed the content itself.
    Bytes(Arc<[u8]>),
    /// The content was not kept.
    Lost,
}

/// A file's attributes and content in one of the tree's versions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileVersion {
    pub state: FileState,
    pub source: ContentSource,
}

/// The file that a name refers to in each version, if any.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub present: Option<FileId>,
    pub wanted: Option<FileId>,
}

/// Selects one of the tree's two versions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// The version from which the records are reversed. It is what the disk has, unless the tree was rebased.
    Present,
    /// The version that reversing the records has led to.
    Wanted,
}

impl Slot {
    fn at(self, when: When) -> Option<FileId> {
        if when == When::Present { self.present } else { self.wanted }
    }
}

/// A file or folder, independent of its names.
pub struct ShadowFile {
    pub present: FileVersion,
    pub wanted: FileVersion,
    /// Its path on the disk, if it exists there.
    pub on_disk: Option<PathBuf>,
    /// The entries of a folder that have been loaded so far.
    pub entries: BTreeMap<OsString, Slot>,
    /// Whether a folder gets its modification time back. It does only if nobody else has changed its entries.
    pub restores_mtime: bool,
    /// The extended attributes that it gets if it has to be recreated.
    pub xattrs: Option<Xattrs>,
}

/// A name in one version of the tree, with its file and its path.
pub struct ShadowEntry {
    pub location: Location,
    pub id: FileId,
    pub path: PathBuf,
}

/// The files that an undo or a diff involves, in their present and their wanted version.
pub struct ShadowTree<'j> {
    pub files: Vec<ShadowFile>,
    /// Where files are loaded from. Without it, each file is assumed to be as its records suggest.
    pub disk: Option<UndoDisk<'j>>,
    /// The files that may have another name, by inode number.
    pub by_inode: HashMap<u64, FileId>,
}

/// Returns the state of a folder about which nothing is recorded.
pub fn folder_state() -> FileState {
    FileState { mode: libc::S_IFDIR | 0o755, ..FileState::default() }
}

impl<'j> ShadowTree<'j> {
    pub fn new(disk: Option<UndoDisk<'j>>) -> Self {
        let mut tree = Self { files: Vec::new(), disk, by_inode: HashMap::new() };
        tree.add(FileVersion { state: folder_state(), source: ContentSource::None }, Some("/".into()));
        tree
    }

    /// Adds a file that has no name yet, and is the same in both versions.
    pub fn add(&mut self, version: FileVersion, on_disk: Option<PathBuf>) -> FileId {
        let id = self.files.len();
        let state = version.state;
        // A removed file is always indexed, since an earlier record may reveal further names of it.
        if !state.is_folder() && (state.links > 1 || on_disk.is_none()) {
            self.by_inode.insert(state.inode, id);
        }
        self.files.push(ShadowFile {
            present: version.clone(),
            wanted: version,
            on_disk,
            entries: BTreeMap::new(),
            restores_mtime: false,
            xattrs: None,
        });
        id
    }

    /// Returns a file's state in the wanted version.
    pub fn state(&self, id: FileId) -> FileState {
        self.files[id].wanted.state
    }

    /// Returns what a name refers to, loading it if necessary.
    ///
    /// `suggested` is what the records say is there. It is used only if the tree has no disk.
    pub fn slot(&mut self, (folder, name): &Location, suggested: Option<FileState>) -> io::Result<Slot> {
        if let Some(slot) = self.files[*folder].entries.get(name) {
            return Ok(*slot);
        }
        let id = match self.files[*folder].on_disk.as_ref().map(|path| path.join(name)) {
            None => None,
            Some(path) if self.disk.is_some() => self.load(path)?,
            Some(_) => suggested
                .map(|state| self.add(FileVersion { state, source: ContentSource::None }, Some(PathBuf::new()))),
        };
        Ok(*self.files[*folder].entries.entry(name.clone()).or_insert(Slot { present: id, wanted: id }))
    }

    /// Adds the file at `path` on the disk, unless it is a hard link of one that has been loaded already.
    fn load(&mut self, path: PathBuf) -> io::Result<Option<FileId>> {
        let Some(disk) = &self.disk else { return Ok(None) };
        let Some(found) = disk.find_optional(&path)? else { return Ok(None) };
        let state = FileState::from(&found.stat);
        let is_same_file = |id: &&FileId| self.files[**id].on_disk.is_some() && self.files[**id].present.state == state;
        // An overlay treats the names of a lower file as separate files.
        if let Some(linked) = self.by_inode.get(&state.inode).filter(is_same_file).filter(|_| found.origin.is_none()) {
            return Ok(Some(*linked));
        }
        let source = match state.kind() {
            FileType::RegularFile => ContentSource::Disk(path.clone()),
            FileType::Symlink => ContentSource::Target(read_link(&found.file)?),
            _ => ContentSource::None,
        };
        Ok(Some(self.add(FileVersion { state, source }, Some(path))))
    }

    /// Returns the folder and name of an absolute path, or `None` if a folder on the way is missing or is not a folder.
    pub fn location_of(&mut self, path: &Path, when: When) -> io::Result<Option<Location>> {
        let mut names = path.iter().skip(1).map(OsStr::to_owned);
        let mut location = (ROOT, names.next().unwrap_or_default());
        for name in names {
            match self.slot(&location, Some(folder_state()))?.at(when).filter(|id| self.state(*id).is_folder()) {
                Some(folder) => location = (folder, name),
                None => return Ok(None),
            }
        }
        Ok(Some(location))
    }

    /// Returns the file at an absolute path in the wanted version.
    pub fn find(&mut self, path: &Path) -> io::Result<Option<FileId>> {
        self.find_below(ROOT, path.strip_prefix("/").unwrap_or(path), When::Wanted)
    }

    /// Returns the file at `path`, which is relative to the folder `id`.
    pub fn find_below(&mut self, mut id: FileId, path: &Path, when: When) -> io::Result<Option<FileId>> {
        for part in path.components() {
            let (Component::Normal(name), true) = (part, self.state(id).is_folder()) else { return Ok(None) };
            let Some(next) = self.slot(&(id, name.to_owned()), None)?.at(when) else { return Ok(None) };
            id = next;
        }
        Ok(Some(id))
    }

    /// Points a name at a file in the wanted version, or removes it.
    pub fn set(&mut self, (folder, name): &Location, id: Option<FileId>) {
        self.files[*folder].entries.entry(name.clone()).or_default().wanted = id;
    }

    /// Loads all the entries that a folder has on the disk.
    pub fn load_entries(&mut self, folder: FileId) -> io::Result<()> {
        let on_disk = self.files[folder].on_disk.as_ref().filter(|_| self.state(folder).is_folder());
        let (Some(disk), Some(path)) = (&self.disk, on_disk) else { return Ok(()) };
        for name in disk.names_in(path)? {
            self.slot(&(folder, name), None)?;
        }
        Ok(())
    }

    /// Loads everything below a folder, and returns the paths relative to it.
    pub fn load_all_below(&mut self, folder: FileId, when: When) -> io::Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        let mut folders = vec![(folder, PathBuf::new())];
        while let Some((folder, path)) = folders.pop() {
            self.load_entries(folder)?;
            for (name, id) in self.entries(folder, when) {
                found.push(path.join(name));
                if self.state(id).is_folder() {
                    folders.push((id, path.join(name)));
                }
            }
        }
        Ok(found)
    }

    fn entries(&self, folder: FileId, when: When) -> impl Iterator<Item = (&OsString, FileId)> {
        self.files[folder].entries.iter().filter_map(move |(name, slot)| Some((name, slot.at(when)?)))
    }

    /// Makes the wanted version the present one, so that further reversals are measured from there.
    pub fn rebase(&mut self) {
        for file in &mut self.files {
            file.present = file.wanted.clone();
            for slot in file.entries.values_mut() {
                slot.present = slot.wanted;
            }
        }
    }

    /// Returns every loaded name of one version, each folder before its entries.
    pub fn list(&self, when: When) -> Vec<ShadowEntry> {
        self.list_below(ROOT, "/".as_ref(), when)
    }

    /// Like [`Self::list`], for what is below one folder, whose own path is `path`.
    pub fn list_below(&self, folder: FileId, path: &Path, when: When) -> Vec<ShadowEntry> {
        let mut all = Vec::new();
        let mut folders = vec![(folder, path.to_owned())];
        while let Some((folder, path)) = folders.pop() {
            for (name, id) in self.entries(folder, when) {
                all.push(ShadowEntry { location: (folder, name.clone()), id, path: path.join(name) });
                if self.state(id).is_folder() {
                    folders.push((id, path.join(name)));
                }
            }
        }
        all
    }

    /// Returns whether a name refers to the same file in both versions.
    pub fn is_unchanged(&self, (folder, name): &Location) -> bool {
        self.files[*folder].entries.get(name).is_some_and(|slot| slot.present == slot.wanted)
    }
}
