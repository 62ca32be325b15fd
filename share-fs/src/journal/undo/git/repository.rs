//! Reads both versions of one git folder in a [`ShadowTree`], and changes the wanted one.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::FileType;

use super::GitDirPaths;
use crate::journal::Journal;
use crate::journal::record::FileState;
use crate::journal::undo::Conflict;
use crate::journal::undo::disk::UndoDisk;
use crate::journal::undo::git_history::{GitDirHistory, GitHistory};
use crate::journal::undo::shadow_tree::{ContentSource, FileId, FileVersion, ROOT, ShadowTree, When};

/// The file that lists other object stores.
pub const ALTERNATES: &str = "objects/info/alternates";
/// The file that lists the commits whose parents were not fetched.
pub const SHALLOW: &str = "shallow";
/// The largest `packed-refs`, reflog or index that is read.
const MAX_READ: u64 = 256 << 20;

/// A git folder that an undo involves. Its methods take paths relative to that folder.
pub struct Repository<'r, 'j> {
    pub journal: &'j Journal,
    pub disk: &'r UndoDisk<'j>,
    pub tree: &'r mut ShadowTree<'j>,
    /// All files that had a name in the wanted version before any adjusting.
    wanted: &'r HashSet<FileId>,
    /// The git folder's own folder.
    pub id: FileId,
    pub paths: GitDirPaths,
    pub history: GitDirHistory,
    /// The histories of all other folders, which include those of the linked worktrees.
    pub other_histories: &'r mut GitHistory,
    /// The conflicts inside the git folder, by relative path.
    pub conflicts: BTreeMap<PathBuf, Conflict>,
}

impl<'r, 'j> Repository<'r, 'j> {
    pub fn new(
        journal: &'j Journal,
        disk: &'r UndoDisk<'j>,
        tree: &'r mut ShadowTree<'j>,
        wanted: &'r HashSet<FileId>,
        (id, paths): (FileId, GitDirPaths),
        other_histories: &'r mut GitHistory,
    ) -> Self {
        let history = other_histories.git_dirs.remove(&id).unwrap_or_default();
        Self { journal, disk, tree, wanted, id, paths, history, other_histories, conflicts: BTreeMap::new() }
    }

    /// Returns the host path by which the user knows a file.
    pub fn path_of(&self, name: &Path) -> PathBuf {
        let GitDirPaths { present, wanted } = &self.paths;
        present.as_ref().or(wanted.as_ref()).into_iter().flatten().chain(name).collect()
    }

    /// Moves the conflicts inside this folder out of `all`.
    /// A file that is still being written stays a conflict in any case.
    pub fn take_conflicts(&mut self, all: &mut BTreeMap<PathBuf, Conflict>) {
        let GitDirPaths { present, wanted } = &self.paths;
        all.retain(|path, conflict| {
            let name = present.iter().chain(wanted).find_map(|folder| path.strip_prefix(folder).ok());
            match name {
                Some(name) if *conflict != Conflict::Busy => {
                    self.conflicts.insert(name.to_owned(), *conflict);
                    false
                }
                _ => true,
            }
        });
    }

    /// Adds the remaining conflicts to `all` again.
    pub fn return_conflicts(&self, all: &mut BTreeMap<PathBuf, Conflict>) {
        all.extend(self.conflicts.iter().map(|(name, conflict)| (self.path_of(name), *conflict)));
    }

    /// Drops the conflicts at the paths that `is_harmless` accepts. Returns whether there were any.
    pub fn dismiss_conflicts(&mut self, is_harmless: impl Fn(&Path) -> bool) -> bool {
        let count = self.conflicts.len();
        self.conflicts.retain(|name, _| !is_harmless(name));
        self.conflicts.len() < count
    }

    /// Returns the file at `name` in one version.
    pub fn get(&mut self, when: When, name: impl AsRef<Path>) -> io::Result<Option<FileId>> {
        self.tree.find_below(self.id, name.as_ref(), when)
    }

    pub fn version(&self, when: When, id: FileId) -> &FileVersion {
        let file = &self.tree.files[id];
        if when == When::Present { &file.present } else { &file.wanted }
    }

    /// Returns whether the undo leaves a file as it is.
    pub fn is_unchanged(&mut self, name: impl AsRef<Path>) -> io::Result<bool> {
        let present = self.get(When::Present, &name)?;
        let wanted = self.get(When::Wanted, &name)?;
        Ok(present == wanted
            && present.is_none_or(|id| self.version(When::Present, id) == self.version(When::Wanted, id)))
    }

    /// Reads a file. Returns `None` if it is not a regular file, is too large, or was not kept.
    pub fn read(&mut self, when: When, name: impl AsRef<Path>) -> io::Result<Option<Vec<u8>>> {
        let Some(id) = self.get(when, name)? else { return Ok(None) };
        let version = self.version(when, id);
        let is_readable = version.state.kind() == FileType::RegularFile && version.state.size <= MAX_READ;
        if is_readable { self.journal.content(self.disk, version) } else { Ok(None) }
    }

    /// Loads all that the disk has below a folder into the tree.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> io::Result<()> {
        for when in [When::Present, When::Wanted] {
            if let Some(id) = self.get(when, &folder)?.filter(|id| self.tree.state(*id).is_folder()) {
                self.tree.load_all_below(id, when)?;
            }
        }
        Ok(())
    }

    /// Returns the files other than folders that the tree has loaded below `folder`.
    pub fn files(&mut self, when: When, folder: impl AsRef<Path>) -> io::Result<BTreeMap<PathBuf, FileId>> {
        let entries = self.get(when, &folder)?.map(|id| self.tree.list_below(id, folder.as_ref(), when));
        let files = entries.into_iter().flatten().filter(|entry| !self.tree.state(entry.id).is_folder());
        Ok(files.map(|entry| (entry.path, entry.id)).collect())
    }

    /// Gives a file this name in the wanted version. It replaces whatever has that name, and creates missing folders.
    pub fn put(&mut self, name: &Path, id: FileId) -> io::Result<()> {
        self.put_below(self.id, name, id)
    }

    fn put_below(&mut self, mut folder: FileId, name: &Path, id: FileId) -> io::Result<()> {
        let mut parts = name.iter().peekable();
        while let Some(part) = parts.next() {
            let location = (folder, part.to_owned());
            let slot = self.tree.slot(&location, None)?;
            let is_folder = |id: &FileId| self.tree.state(*id).is_folder();
            let wanted = slot.wanted.filter(is_folder);
            let present = slot.present.filter(is_folder);
            folder = match (parts.peek(), wanted.or(present.filter(|id| !self.wanted.contains(id)))) {
                (None, _) => {
                    // The undo can remove only what the tree has loaded.
                    if let Some(replaced) = wanted {
                        self.tree.load_all_below(replaced, When::Wanted)?;
                    }
                    id
                }
                (_, Some(existing)) => existing,
                (_, None) => {
                    let state = FileState { mode: self.tree.state(folder).mode, ..FileState::default() };
                    self.tree.add(FileVersion { state, source: ContentSource::None }, None)
                }
            };
            self.tree.set(&location, Some(folder));
        }
        Ok(())
    }

    /// Removes a file or folder from the wanted version.
    pub fn remove(&mut self, name: &Path) -> io::Result<()> {
        let folder = self.get(When::Wanted, name.parent().unwrap_or(name))?;
        if let Some(location) = folder.zip(name.file_name().map(ToOwned::to_owned)) {
            self.load(name)?;
            self.tree.set(&location, None);
        }
        Ok(())
    }

    /// Puts a new file with the content `bytes` into the wanted version.
    pub fn write(&mut self, name: &Path, bytes: Vec<u8>) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let state = FileState {
            // The permissions follow the git folder's, so that a repository shared by a group stays writable for it.
            mode: libc::S_IFREG | (self.tree.state(self.id).mode & 0o666),
            size: bytes.len() as u64,
            links: 1,
            mtime: (now.as_secs().cast_signed(), now.subsec_nanos()),
            ..FileState::default()
        };
        let id = self.tree.add(FileVersion { state, source: ContentSource::Bytes(bytes.into()) }, None);
        self.put(name, id)
    }

    /// Makes the undo leave a file or a folder as it is on the disk.
    pub fn keep_present(&mut self, name: &Path) -> io::Result<()> {
        let Some(id) = self.get(When::Present, name)? else { return self.remove(name) };
        if self.wanted.contains(&id) && self.get(When::Wanted, name)? != Some(id) {
            // The file also goes back to the name that a call moved it from.
            // This name gets a copy, to avoid a hard link.
            return match self.read(When::Present, name)? {
                Some(bytes) => self.write(name, bytes),
                None => Ok(()),
            };
        }
        self.reset(id);
        self.put(name, id)
    }

    /// Resets the wanted version of a file, and of all that it contains, to the present one.
    fn reset(&mut self, id: FileId) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let file = &mut self.tree.files[id];
            file.wanted = file.present.clone();
            file.restores_mtime = false;
            for slot in file.entries.values_mut() {
                let is_moved_back =
                    slot.present != slot.wanted && slot.present.is_some_and(|id| self.wanted.contains(&id));
                slot.wanted = slot.present.filter(|_| !is_moved_back);
                pending.extend(slot.wanted);
            }
        }
    }

    /// Keeps a git folder that the undo would remove.
    /// If an earlier one comes back in its place, that one gets its objects instead.
    pub fn keep_whole(&mut self) -> io::Result<()> {
        let path = self.path_of("".as_ref());
        let from_root = path.strip_prefix("/").unwrap_or(&path);
        if let Some(earlier) = self.tree.find(&path)?.filter(|id| self.tree.state(*id).is_folder()) {
            for (name, id) in self.object_files(When::Present)? {
                if self.tree.find_below(earlier, &name, When::Wanted)?.is_none() {
                    self.reset(id);
                    self.put_below(earlier, &name, id)?;
                }
            }
            return Ok(());
        }
        for ancestor in path.ancestors() {
            // A file that comes back at or above the folder's path takes priority.
            if self.tree.find(ancestor)?.is_some_and(|id| !self.tree.state(id).is_folder()) {
                return Ok(());
            }
        }
        self.reset(self.id);
        self.put_below(ROOT, from_root, self.id)
    }
}
