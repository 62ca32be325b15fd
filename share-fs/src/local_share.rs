//! Lets this process use one share by path, under the same layers, guard and journal as a guest's requests.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::Errno;

use crate::guard::Guard;
use crate::journal::{JournalReport, Owner, Recorder};
use crate::name::Name;
use crate::tree::{Content, NewFile, NodeEntry, NodeId, Tree};
use crate::{Denial, Options, ReplayGroups, Result, Rules, Share, ShareError, wire};

/// How many bytes of a new file are written at a time.
const CHUNK_SIZE: usize = 256 << 10;

/// A share that is used directly, with no guest and no FUSE.
///
/// Paths are relative to the share. No symlink is followed, in any component of a path.
pub struct LocalShare(Tree);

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
            replay_groups,
            guard,
        };
        let mut tree = Tree::new(vec![share], &options)?;
        tree.refuse_stand_ins();
        Ok(Self(tree))
    }

    /// Starts to journal changes, like [`crate::Server::start_journal`].
    pub fn start_journal(&mut self, journal: &Path, budget: u64, owner: Owner) -> io::Result<()> {
        self.0.set_journal(Recorder::new(journal, budget, owner, None)?);
        Ok(())
    }

    /// Ends the journal's step, and reports what was recorded.
    pub fn close(mut self) -> JournalReport {
        self.0.close_writers();
        self.0.take_journal().map(Recorder::finish).unwrap_or_default()
    }

    /// Returns what the guard has refused since the last call of this method.
    pub fn take_denials(&mut self) -> Vec<Denial> {
        self.0.guard().map(Guard::end_call).unwrap_or_default()
    }

    /// Returns the node of the folder that contains `path`, and the last component of `path`.
    fn parent_of(&mut self, path: &Path) -> Result<(NodeId, Name)> {
        let mut names = path.iter().map(|part| Name::new(part.as_bytes()));
        let last = names.next_back().ok_or(Errno::INVAL)??;
        let mut parent = self.0.share_roots().next().ok_or(Errno::NOENT)?;
        for name in names {
            parent = self.0.lookup(parent, &name?)?.id;
        }
        Ok((parent, last))
    }

    fn find(&mut self, path: &Path) -> Result<NodeEntry> {
        let (parent, name) = self.parent_of(path)?;
        self.0.lookup(parent, &name)
    }

    /// Returns the file's mode, including its type bits, or `None` if the file does not exist.
    pub fn mode(&mut self, path: &Path) -> io::Result<Option<u32>> {
        match self.find(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            found => Ok(Some(found?.attr.mode)),
        }
    }

    /// Opens a regular file for reading.
    pub fn open_file(&mut self, path: &Path) -> io::Result<File> {
        let id = self.find(path)?.id;
        let Content::File(file) = self.0.read(id)? else { return Err(Errno::ACCESS.into()) };
        let mut file = File::from(file.try_clone()?);
        file.rewind()?;
        Ok(file)
    }

    /// Returns a symlink's target.
    pub fn read_link(&mut self, path: &Path) -> io::Result<PathBuf> {
        let id = self.find(path)?.id;
        Ok(OsString::from_vec(self.0.readlink(id)?).into())
    }

    fn create(&mut self, path: &Path, new: NewFile<'_>) -> io::Result<NodeId> {
        if let Some(journal) = self.0.journal() {
            journal.tick();
        }
        let (parent, name) = self.parent_of(path)?;
        Ok(self.0.create(parent, &name, new)?.id)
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

    /// Creates a regular file with the given content. The umask applies to `permissions`.
    pub fn make_file(&mut self, path: &Path, permissions: u32, mut content: impl Read) -> io::Result<()> {
        let id = self.create(path, NewFile::Node(libc::S_IFREG | (permissions & 0o777)))?;
        let mut chunk = Vec::new();
        while content.by_ref().take(CHUNK_SIZE as u64).read_to_end(&mut chunk)? > 0 {
            let written = self.0.write(id, None, chunk.len(), &mut &chunk[..])?;
            chunk.drain(..written);
        }
        self.0.close_writers();
        if chunk.is_empty() { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    /// Sets a file's permission bits. The umask does not apply.
    pub fn set_permissions(&mut self, path: &Path, permissions: u32) -> io::Result<()> {
        let request = wire::SetattrIn { valid: wire::fattr::MODE, mode: permissions & 0o777, ..Default::default() };
        let id = self.find(path)?.id;
        self.0.setattr(id, &request)?;
        Ok(())
    }

    /// Renames a file or folder, replacing whatever is at `to`.
    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.find(from)?;
        let (old_parent, old_name) = self.parent_of(from)?;
        let (new_parent, new_name) = self.parent_of(to)?;
        Ok(self.0.rename((old_parent, &old_name), (new_parent, &new_name), RenameFlags::empty())?)
    }

    /// Removes a file, a symlink or an empty folder.
    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        let is_folder = FileType::from_raw_mode(self.find(path)?.attr.mode) == FileType::Directory;
        let (parent, name) = self.parent_of(path)?;
        Ok(self.0.remove(parent, &name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
    }
}
