//! Lets this process use one share by path, under the same layers, guard and journal as a guest's requests.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::Errno;

use crate::guard::{Guard, PathChange};
use crate::journal::{JournalReport, Owner, Recorder};
use crate::name::Name;
use crate::overlay::FileInfo;
use crate::tree::{Content, ListingEntry, NewFile, NodeEntry, NodeId, Tree};
use crate::{Denial, Options, ReplayGroups, Result, Rules, Share, ShareError, wire};

/// How many bytes of a new file are written at a time.
const CHUNK_SIZE: usize = 256 << 10;

/// A share that is used directly, with no guest and no FUSE.
///
/// Paths are relative to the share. No symlink is followed, in any component of a path.
pub struct LocalShare {
    tree: Tree,
    /// The share's host path.
    root: PathBuf,
    /// During [`Self::in_one_folder`], the last folder that was looked up.
    last_folder: Option<Option<(PathBuf, NodeId)>>,
}

impl LocalShare {
    /// Opens `share`. Without `guard`, only the share's layers apply.
    pub fn open(share: Share, guard: Option<Rules>) -> Result<Self, ShareError> {
        // No guest caches the results, so nothing is watched or replayed.
        let replay_groups = ReplayGroups { create: 0, remove_file: 0, remove_folder: 0, drop_pages: 0 };
        let options = Options {
            descriptor_budget: 128,
            watch_budget: 0,
            strict: false,
            eager_attributes: false,
            is_below_overlayfs: false,
            replay_groups,
            guard,
        };
        let root = share.path.clone();
        let mut tree = Tree::new(vec![share], &options)?;
        tree.refuse_stand_ins();
        Ok(Self { tree, root, last_folder: None })
    }

    /// Starts to journal changes, like [`crate::Server::start_journal`].
    pub fn start_journal(&mut self, journal: &Path, budget: u64, owner: Owner) -> io::Result<()> {
        self.tree.set_journal(Recorder::new(journal, budget, owner, None)?);
        Ok(())
    }

    /// Ends the journal's step, and reports what was recorded.
    pub fn close(mut self) -> JournalReport {
        self.tree.close_writers();
        self.tree.report_held();
        self.tree.publish_changes();
        self.tree.take_journal().map(Recorder::finish).unwrap_or_default()
    }

    /// Returns what the guard has refused or held since the last call of this method.
    pub fn take_denials(&mut self) -> Vec<Denial> {
        self.tree.report_held();
        self.tree.guard().map(Guard::end_call).unwrap_or_default()
    }

    /// Lifts the guard's rules against changing `path` and all below it, as a user's approval does. That lasts until the
    /// denials are taken after a change there.
    pub fn approve(&mut self, path: &Path) {
        if let Some(guard) = self.tree.guard() {
            guard.approve(&self.root.join(path));
        }
    }

    /// Returns the denial that the guard has for a change at `path`, if it refuses or holds that for the path's sake.
    pub fn denial_of_change(&mut self, path: &Path, is_removal: bool, is_folder: bool) -> Option<Denial> {
        let (guard, path) = (self.tree.guard()?, &self.root.join(path));
        let change = PathChange { path, is_removal, is_bare_folder: is_folder };
        if guard.holds(change) {
            guard.report_held(path);
        } else {
            guard.check_overlay_change(change, None).err()?;
        }
        guard.end_call().pop()
    }

    /// Runs `work`, whose steps look up their folder only once if it is the same. They must not move or remove that folder.
    pub fn in_one_folder<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.last_folder = Some(None);
        let result = work(self);
        self.last_folder = None;
        result
    }

    /// Returns the node of the folder that contains `path`, and the last component of `path`.
    fn parent_of(&mut self, path: &Path) -> Result<(NodeId, Name)> {
        let mut names = path.iter().map(|part| Name::new(part.as_bytes()));
        let last = names.next_back().ok_or(Errno::INVAL)??;
        let folder = path.parent().unwrap_or(path);
        if let Some(Some((known, parent))) = &self.last_folder
            && known == folder
        {
            return Ok((*parent, last));
        }
        let mut parent = self.tree.share_roots().next().ok_or(Errno::NOENT)?;
        for name in names {
            parent = self.tree.lookup(parent, &name?)?.id;
        }
        if let Some(last_folder) = &mut self.last_folder {
            *last_folder = Some((folder.to_owned(), parent));
        }
        Ok((parent, last))
    }

    fn find(&mut self, path: &Path) -> Result<NodeEntry> {
        if path.as_os_str().is_empty() {
            let id = self.tree.share_roots().next().ok_or(Errno::NOENT)?;
            return Ok(NodeEntry { id, attr: self.tree.getattr(id)? });
        }
        let (parent, name) = self.parent_of(path)?;
        self.tree.lookup(parent, &name)
    }

    /// Returns the file's mode, including its type bits, or `None` if the file does not exist.
    pub fn mode(&mut self, path: &Path) -> io::Result<Option<u32>> {
        Ok(self.info(path)?.map(|info| info.mode))
    }

    /// Returns the file's attributes, or `None` if it does not exist.
    pub fn info(&mut self, path: &Path) -> io::Result<Option<FileInfo>> {
        let attr = match self.find(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            found => found?.attr,
        };
        let (mtime, ctime) = ((attr.mtime, attr.mtimensec), (attr.ctime, attr.ctimensec));
        Ok(Some(FileInfo { mode: attr.mode, size: attr.size, mtime, ctime, inode: attr.ino }))
    }

    /// Returns how many names a file has.
    pub fn link_count(&mut self, path: &Path) -> io::Result<u32> {
        Ok(self.find(path)?.attr.nlink)
    }

    /// Returns the names in a folder, in no particular order.
    pub fn names_in(&mut self, path: &Path) -> io::Result<Vec<OsString>> {
        let id = self.find(path)?.id;
        let mut names = Vec::new();
        let add = |entry: ListingEntry<'_>| names.extend(Name::new(entry.name).map(|name| name.as_os_str().to_owned()));
        self.tree.list(id, 0, false, usize::MAX, |_| 0, add)?;
        Ok(names)
    }

    /// Opens a regular file for reading.
    pub fn open_file(&mut self, path: &Path) -> io::Result<File> {
        let id = self.find(path)?.id;
        let Content::File(file) = self.tree.read(id)? else { return Err(Errno::ACCESS.into()) };
        let mut file = File::from(file.try_clone()?);
        file.rewind()?;
        Ok(file)
    }

    /// Returns a symlink's target.
    pub fn read_link(&mut self, path: &Path) -> io::Result<PathBuf> {
        let id = self.find(path)?.id;
        Ok(OsString::from_vec(self.tree.readlink(id)?).into())
    }

    fn create(&mut self, path: &Path, new: NewFile<'_>) -> io::Result<NodeId> {
        if let Some(journal) = self.tree.journal() {
            journal.tick();
        }
        let (parent, name) = self.parent_of(path)?;
        Ok(self.tree.create(parent, &name, new)?.id)
    }

    /// Creates a folder and any missing folders above it.
    pub fn make_folders(&mut self, path: &Path) -> io::Result<()> {
        for folder in path.ancestors().collect::<Vec<_>>().into_iter().rev().skip(1) {
            if self.mode(folder)?.is_none() {
                self.create(folder, NewFile::Folder(0o777))?;
            }
        }
        Ok(())
    }

    /// Creates a symlink.
    pub fn make_link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        self.create(path, NewFile::Symlink(target.as_os_str()))?;
        Ok(())
    }

    /// Creates `path` as another name of the file `original`.
    pub fn make_hard_link(&mut self, original: &Path, path: &Path) -> io::Result<()> {
        let id = self.find(original)?.id;
        let (parent, name) = self.parent_of(path)?;
        self.tree.link(id, parent, &name)?;
        Ok(())
    }

    /// Creates a FIFO or a socket, as the type in `mode` says. The umask applies to its permissions.
    pub fn make_special_file(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        self.create(path, NewFile::Node(mode & (libc::S_IFMT | 0o777)))?;
        Ok(())
    }

    /// Creates a regular file with the given content. The umask applies to `permissions`.
    pub fn make_file(&mut self, path: &Path, permissions: u32, content: impl Read) -> io::Result<()> {
        let id = self.create(path, NewFile::Node(libc::S_IFREG | (permissions & 0o777)))?;
        self.append_to(id, content)
    }

    /// Adds `content` to the end of a regular file.
    pub fn append(&mut self, path: &Path, content: impl Read) -> io::Result<()> {
        let id = self.find(path)?.id;
        self.append_to(id, content)
    }

    fn append_to(&mut self, id: NodeId, mut content: impl Read) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(CHUNK_SIZE / 4);
        while content.by_ref().take(CHUNK_SIZE as u64).read_to_end(&mut chunk)? > 0 {
            let written = self.tree.write(id, None, chunk.len(), &mut &chunk[..])?;
            chunk.drain(..written);
        }
        self.tree.close_writers();
        if chunk.is_empty() { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    /// Truncates or extends a regular file.
    pub fn set_length(&mut self, path: &Path, size: u64) -> io::Result<()> {
        let id = self.find(path)?.id;
        self.tree.setattr(id, &wire::SetattrIn { valid: wire::fattr::SIZE, size, ..Default::default() })?;
        self.tree.close_writers();
        Ok(())
    }

    /// Sets a file's permission bits. The umask does not apply. A folder keeps its set-group-id and sticky bits.
    pub fn set_permissions(&mut self, path: &Path, permissions: u32) -> io::Result<()> {
        let NodeEntry { id, attr } = self.find(path)?;
        let kept = if FileType::from_raw_mode(attr.mode) == FileType::Directory { attr.mode & 0o3000 } else { 0 };
        let request =
            wire::SetattrIn { valid: wire::fattr::MODE, mode: permissions & 0o777 | kept, ..Default::default() };
        self.tree.setattr(id, &request)?;
        Ok(())
    }

    /// Renames a file or folder, replacing whatever is at `to`.
    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.rename_with(from, to, RenameFlags::empty())
    }

    /// Like [`Self::rename`], but fails if something is at `to`.
    pub fn rename_new(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        match self.rename_with(from, to, RenameFlags::NOREPLACE) {
            // Some file systems, such as NFS, lack the flag.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && self.mode(to)?.is_none() => {
                self.rename(from, to)
            }
            renamed => renamed,
        }
    }

    fn rename_with(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
        self.find(from)?;
        let (old_parent, old_name) = self.parent_of(from)?;
        let (new_parent, new_name) = self.parent_of(to)?;
        Ok(self.tree.rename((old_parent, &old_name), (new_parent, &new_name), flags)?)
    }

    /// Removes a file, a symlink or an empty folder.
    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        let is_folder = FileType::from_raw_mode(self.find(path)?.attr.mode) == FileType::Directory;
        let (parent, name) = self.parent_of(path)?;
        Ok(self.tree.remove(parent, &name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
    }
}
