//! One share, used by path from this process. It meets the same layers, guard and journal as a guest's requests do.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::Errno;

use crate::guard::Guard;
use crate::journal::{Owner, Recorder, Trouble};
use crate::name::Name;
use crate::tree::{Entry, NewEntry, NodeId, Tree};
use crate::{Denial, Options, ReplayGroups, Result, Rules, Share, ShareError, wire};

const CHUNK: usize = 256 << 10;

/// Paths are relative to the share. None follows a symlink, even on its way.
pub struct Folder(Tree);

impl Folder {
    /// Without `guard`, only the share's layers apply.
    pub fn open(share: Share, guard: Option<Rules>) -> Result<Self, ShareError> {
        // Nobody caches what this finds, so nothing is watched or replayed.
        let replay_groups = ReplayGroups { create: 0, remove_file: 0, remove_folder: 0, drop_pages: 0 };
        let options = Options {
            descriptor_budget: 128,
            watch_budget: 0,
            strict: false,
            eager_attributes: false,
            replay_groups,
            guard,
        };
        Tree::new(vec![share], &options).map(Self)
    }

    /// As [`crate::Server::keep_journal`].
    pub fn keep_journal(&mut self, journal: &Path, budget: u64, owner: Owner) -> io::Result<()> {
        Recorder::new(journal, budget, owner, None).map(|recorder| *self.0.journal() = Some(recorder))
    }

    /// Completes the journal's step, and says what it has met.
    pub fn close(mut self) -> Trouble {
        self.0.close_writers();
        self.0.journal().take().map(Recorder::finish).unwrap_or_default()
    }

    /// What the guard has refused since the last time.
    pub fn take_denials(&mut self) -> Vec<Denial> {
        self.0.guard().map(Guard::end_call).unwrap_or_default()
    }

    fn parent_of(&mut self, path: &Path) -> Result<(NodeId, Name)> {
        let mut names = path.iter().map(|part| Name::new(part.as_bytes()));
        let (last, root) = (names.next_back().ok_or(Errno::INVAL)??, self.0.share_roots().next().ok_or(Errno::NOENT)?);
        Ok((names.try_fold(root, |folder, name| Ok::<_, Errno>(self.0.lookup(folder, &name?)?.id))?, last))
    }

    fn find(&mut self, path: &Path) -> Result<Entry> {
        let (parent, name) = self.parent_of(path)?;
        self.0.lookup(parent, &name)
    }

    /// With the bits of its type. `None` if nothing is there.
    pub fn mode(&mut self, path: &Path) -> io::Result<Option<u32>> {
        match self.find(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            found => Ok(Some(found?.attr.mode)),
        }
    }

    /// A regular file, for reading.
    pub fn open_file(&mut self, path: &Path) -> io::Result<File> {
        let (id, mut copy) = (self.find(path)?.id, None);
        self.0.read(id, |file| file.try_clone_to_owned().map(|file| copy = Some(file)).map(|()| 0))?;
        let mut file = File::from(copy.ok_or(Errno::BADF)?);
        file.rewind().map(|()| file)
    }

    /// A symlink's target.
    pub fn read_link(&mut self, path: &Path) -> io::Result<PathBuf> {
        let id = self.find(path)?.id;
        Ok(OsString::from_vec(self.0.readlink(id)?).into())
    }

    fn create(&mut self, path: &Path, new: NewEntry<'_>) -> io::Result<NodeId> {
        self.0.journal().iter_mut().for_each(Recorder::tick);
        let (parent, name) = self.parent_of(path)?;
        Ok(self.0.create(parent, &name, new)?.id)
    }

    /// Also those above it, unless they are there.
    pub fn make_folders(&mut self, path: &Path) -> io::Result<()> {
        for folder in path.ancestors().collect::<Vec<_>>().into_iter().rev().skip(1) {
            if self.mode(folder)?.is_none() {
                self.create(folder, NewEntry::Folder(0o777))?;
            }
        }
        Ok(())
    }

    /// A new symlink.
    pub fn make_link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        self.create(path, NewEntry::Symlink(target.as_os_str())).map(drop)
    }

    /// A new file. The umask applies.
    pub fn make_file(&mut self, path: &Path, permissions: u32, mut content: impl Read) -> io::Result<()> {
        let id = self.create(path, NewEntry::Node(libc::S_IFREG | (permissions & 0o777)))?;
        let mut chunk = Vec::new();
        while content.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
            let written = self.0.write(id, None, chunk.len(), &mut &chunk[..])?;
            chunk.drain(..written);
        }
        self.0.close_writers();
        if chunk.is_empty() { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    /// Whatever the umask.
    pub fn set_permissions(&mut self, path: &Path, permissions: u32) -> io::Result<()> {
        let wanted = wire::SetattrIn { valid: wire::set::MODE, mode: permissions & 0o777, ..Default::default() };
        let id = self.find(path)?.id;
        Ok(self.0.setattr(id, &wanted).map(drop)?)
    }

    /// Replaces what is at `to`.
    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.find(from)?;
        let (from, to) = (self.parent_of(from)?, self.parent_of(to)?);
        Ok(self.0.rename((from.0, &from.1), (to.0, &to.1), RenameFlags::empty())?)
    }

    /// Anything but a folder that is not empty.
    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        let is_folder = FileType::from_raw_mode(self.find(path)?.attr.mode) == FileType::Directory;
        let (parent, name) = self.parent_of(path)?;
        Ok(self.0.remove(parent, &name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
    }
}
