//! Finds and lists the files of an overlay's view. No symlink is followed, in any component of a path.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::state::{join, nearest};
use super::trees::Listed;
use super::{FILES, FileInfo, Overlay, SNAPSHOTS, trees};
use crate::files::TemporaryAccess;
use crate::host::{self, ProcFds, Stat};
use crate::{Result, files};

/// An `O_PATH` descriptor of a file in one of the layers, and its attributes there.
#[derive(Clone)]
pub(crate) struct LayerFile {
    pub file: Arc<OwnedFd>,
    pub stat: Stat,
}

/// A lower file.
#[derive(Clone)]
pub(crate) struct LowerFile {
    pub file: Arc<OwnedFd>,
    pub stat: Stat,
    pub origin: PathBuf,
    /// Its path in the lower folder now. For a file of a snapshot, it is the path of the original.
    pub path: PathBuf,
    pub is_snapshot: bool,
}

/// A file in the view. Only a folder can be in both layers.
#[derive(Clone)]
pub(crate) struct Entry {
    pub upper: Option<LayerFile>,
    pub lower: Option<LowerFile>,
    /// The attributes that the view shows.
    pub stat: Stat,
}

impl Entry {
    /// Returns the upper file, or else the lower one.
    pub fn file(&self) -> Result<BorrowedFd<'_>> {
        let upper = self.upper.as_ref().map(|upper| upper.file.as_fd());
        upper.or(self.lower.as_ref().map(|lower| lower.file.as_fd())).ok_or(Errno::NOENT)
    }

    pub fn into_file(self) -> Result<Arc<OwnedFd>> {
        self.upper.map(|upper| upper.file).or(self.lower.map(|lower| lower.file)).ok_or(Errno::NOENT)
    }

    pub fn is_folder(&self) -> bool {
        self.stat.identity.is_folder()
    }

    /// Returns the lower file, unless there is an upper one.
    pub fn only_lower(&self) -> Option<&LowerFile> {
        self.lower.as_ref().filter(|_| self.upper.is_none())
    }
}

/// Returns the attributes of a folder that is in both layers.
///
/// It has the lower one's identity, so that its inode number stays the same when it is copied up. Its times are those of
/// the layer that has changed last. A link count of 1 tells programs that it does not count the subfolders.
fn merged_stat(upper: &Stat, lower: &Stat, has_own_mode: bool) -> Stat {
    let newer = std::cmp::max_by_key(lower, upper, |stat| (stat.stamp.ctime, stat.stamp.mtime));
    let owner = if has_own_mode { upper } else { lower };
    let stamp = host::Stamp { size: lower.stamp.size, permissions: owner.stamp.permissions, ..newer.stamp };
    Stat { identity: lower.identity, stamp, atime: newer.atime, links: 1, ..*owner }
}

impl Overlay {
    fn open_in(&self, root: BorrowedFd<'_>, path: &Path) -> Result<LayerFile> {
        let file = host::open_beneath(root, path)?;
        Ok(LayerFile { stat: host::stat_at(&file, "".as_ref(), self.0.birth_time)?, file: file.into() })
    }

    /// Returns the upper file at `path`. Fails with `ENOENT` if an upper file on the way is not a folder.
    pub(super) fn find_upper(&self, path: &Path) -> Result<Option<LayerFile>> {
        match self.open_in(self.0.upper.as_fd(), path) {
            Err(Errno::NOENT) => Ok(None),
            Err(Errno::NOTDIR | Errno::LOOP) => Err(Errno::NOENT),
            other => other.map(Some),
        }
    }

    /// Returns the file that the lower folder itself has at `path`.
    pub(super) fn find_on_host(&self, path: &Path) -> Result<Option<LayerFile>> {
        match self.open_in(self.0.lower.as_fd(), path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Returns the path in the lower folder of the file that `path` in the view would show. It looks for no file.
    pub(crate) fn lower_path(&self, path: &Path) -> Option<PathBuf> {
        let origin = self.memory().state.origin(path)?;
        Some(self.path_on_host(&origin))
    }

    /// Returns the path at which the view would show the file with this origin.
    pub(crate) fn path_in_view(&self, origin: &Path) -> PathBuf {
        let redirects = &self.memory().state.redirects;
        let moved = redirects.iter().filter_map(|(path, moved)| Some((path, origin.strip_prefix(moved).ok()?)));
        moved
            .min_by_key(|(_, rest)| rest.as_os_str().len())
            .map_or_else(|| origin.to_owned(), |(path, rest)| join(path, rest))
    }

    /// Returns whether the folder at `path` shows a lower folder from elsewhere.
    pub(crate) fn is_redirected(&self, path: &Path) -> bool {
        self.memory().state.redirects.contains_key(path)
    }

    /// Returns whether the file at `path` has taken the place of the lower file with this inode number.
    pub(crate) fn has_replaced(&self, path: &Path, inode: u64) -> bool {
        let state = &self.memory().state;
        state.origin(path).and_then(|origin| state.bases.get(&origin)).is_some_and(|base| base.info.inode == inode)
    }

    /// Lifts the modes of the upper folders at and above `path` that would keep their owner out.
    pub(crate) fn grant_access<'p>(&self, proc_fds: &'p ProcFds, path: &Path) -> Vec<TemporaryAccess<'p>> {
        let from_the_top = path.ancestors().collect::<Vec<_>>().into_iter().rev();
        let folders =
            from_the_top.map_while(|path| self.find_upper(path).ok()?.filter(|it| it.stat.identity.is_folder()));
        folders.filter_map(|folder| TemporaryAccess::new(proc_fds, folder.file.as_fd(), libc::S_IRWXU)).collect()
    }

    /// Returns the path that the file with this origin has in the lower folder now.
    ///
    /// That differs from the origin after a merge has moved a folder above it, unless the merge has been undone.
    pub(super) fn path_on_host(&self, origin: &Path) -> PathBuf {
        let Some((places, start, rest)) =
            nearest(&self.memory().state.placed, origin).map(|(places, start, rest)| (places.clone(), start, rest))
        else {
            return origin.to_owned();
        };
        let inode_at = |path: &Path| Some(self.find_on_host(path).ok()??.stat.identity.inode);
        let before = match (start.parent(), start.file_name()) {
            (Some(parent), Some(name)) => self.path_on_host(parent).join(name),
            _ => start.to_owned(),
        };
        let same_folder = places.iter().find(|(at, inode)| inode_at(at) == Some(*inode)).map(|(at, _)| at);
        // A checkout on the host may have made the folder anew.
        let any_folder =
            || [&before].into_iter().chain(places.iter().map(|(at, _)| at)).find(|at| inode_at(at).is_some());
        join(same_folder.or_else(any_folder).or(places.first().map(|(at, _)| at)).unwrap_or(&before), rest)
    }

    /// Returns the path, within `snapshots/`, of the file with this origin, if a snapshot stands in for it.
    fn path_in_snapshots(&self, origin: &Path) -> Option<PathBuf> {
        nearest(&self.memory().state.snapshots, origin)
            .map(|((number, _), _, rest)| join(number.to_string().as_ref(), rest))
    }

    /// Returns the lower file with this origin, whether or not it is hidden.
    pub(crate) fn find_lower(&self, origin: &Path) -> Result<Option<LowerFile>> {
        let path = self.path_on_host(origin);
        let in_snapshots = self.path_in_snapshots(origin);
        let found = match &in_snapshots {
            Some(in_snapshots) => match self.open_in(self.0.snapshots.as_fd(), in_snapshots) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => None,
                other => Some(other?),
            },
            None => self.find_on_host(&path)?,
        };
        let is_snapshot = in_snapshots.is_some();
        Ok(found.map(|LayerFile { file, stat }| LowerFile { file, stat, origin: origin.to_owned(), path, is_snapshot }))
    }

    /// Finds the file at `path` in the view. Fails with `ENOENT` if there is none.
    pub(crate) fn find(&self, path: &Path) -> Result<Entry> {
        self.combine(path, self.find_upper(path)?)
    }

    /// Like [`Self::find`], but returns `None` if there is no such file.
    pub(crate) fn find_optional(&self, path: &Path) -> Result<Option<Entry>> {
        match self.find(path) {
            Err(Errno::NOENT) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Like [`Self::find`], for a file in a folder that is known to have no upper counterpart.
    pub(crate) fn find_below_lower(&self, path: &Path) -> Result<Entry> {
        self.combine(path, None)
    }

    fn combine(&self, path: &Path, upper: Option<LayerFile>) -> Result<Entry> {
        let origin = match &upper {
            Some(upper) if !upper.stat.identity.is_folder() => None,
            _ => self.memory().state.origin(path),
        };
        let lower = origin.map(|origin| self.find_lower(&origin)).transpose()?.flatten();
        let lower = lower.filter(|lower| upper.is_none() || lower.stat.identity.is_folder());
        let stat = match (&upper, &lower) {
            (Some(upper), Some(lower)) => {
                merged_stat(&upper.stat, &lower.stat, self.memory().state.bases.contains_key(&lower.origin))
            }
            (Some(LayerFile { stat, .. }), None) | (None, Some(LowerFile { stat, .. })) => *stat,
            (None, None) => return Err(Errno::NOENT),
        };
        Ok(Entry { upper, lower, stat })
    }

    /// Lists a folder, in no particular order, and without `.` and `..`.
    pub(crate) fn list(&self, folder: &Entry) -> Result<Vec<Listed>> {
        let mut by_name = HashMap::new();
        if let Some(lower) = &folder.lower {
            let mut listed = trees::list(&self.0.proc_fds, lower.file.as_fd())?;
            let state = &self.memory().state;
            if state.hidden_below(&lower.origin).next().is_some() {
                listed.retain(|entry| !state.hidden.contains(&lower.origin.join(&entry.name)));
            }
            if folder.upper.is_none() {
                return Ok(listed);
            }
            by_name.extend(listed.into_iter().map(|entry| (entry.name.clone(), entry)));
        }
        if let Some(upper) = &folder.upper {
            let listed = trees::list(&self.0.proc_fds, upper.file.as_fd())?;
            by_name.extend(listed.into_iter().map(|entry| (entry.name.clone(), entry)));
        }
        Ok(by_name.into_values().collect())
    }

    /// Returns the attributes of the file at `path` in the view, or `None` if there is none.
    pub fn info(&self, path: &Path) -> io::Result<Option<FileInfo>> {
        Ok(self.find_optional(path)?.map(|entry| (&entry.stat).into()))
    }

    /// Opens a regular file of the view for reading.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        self.open_entry(&self.find(path)?)
    }

    pub(super) fn open_entry(&self, entry: &Entry) -> io::Result<File> {
        match &entry.upper {
            _ if entry.stat.identity.kind() != FileType::RegularFile => Err(Errno::INVAL.into()),
            Some(upper) => files::reopen(&self.0.proc_fds, &upper.file, OFlags::RDONLY),
            None => Ok(self.0.proc_fds.reopen(entry.file()?, OFlags::RDONLY)?.into()),
        }
    }

    /// Returns the target of a symlink in the view.
    pub fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(files::read_link(self.find(path)?.file()?)?.0)
    }

    /// Returns the names in a folder of the view, sorted.
    pub fn names_in(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let mut names: Vec<_> = self.list(&self.find(path)?)?.into_iter().map(|entry| entry.name).collect();
        names.sort();
        Ok(names)
    }

    /// Returns where the file at `path` in the view is stored: in the upper tree, a snapshot or the lower folder.
    pub fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(match self.find(path)?.only_lower() {
            None => join(&self.0.spec.folder.join(FILES), path),
            Some(lower) => self.real_path_of(lower),
        })
    }

    pub(crate) fn real_path_of(&self, lower: &LowerFile) -> PathBuf {
        match self.path_in_snapshots(&lower.origin) {
            Some(in_snapshots) => self.0.spec.folder.join(SNAPSHOTS).join(in_snapshots),
            None => join(&self.0.lower_path, &lower.path),
        }
    }
}
