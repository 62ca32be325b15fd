//! Shows the disk as it would be after an edit, so that the edit can be checked by its outcome before it is made.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::disk::{DiskEntry, GuardDisk, MAX_FILE_SIZE};
use super::edit::{Edit, Modification};
use super::folded_path::FoldedPath;
use crate::Result;
use crate::host::Identity;

/// The most symlinks that one path may go through, as in Linux.
const MAX_SYMLINKS: usize = 40;
/// Limits the memory that the paths of one walk take.
const MAX_WALK_BYTES: usize = 128 << 20;

/// A read-only view of the disk, with at most one edit applied to it.
#[derive(Clone, Copy)]
pub(super) struct Preview<'a> {
    pub disk: &'a GuardDisk,
    edit: Option<Edit<'a>>,
}

/// The attributes of a file in a [`Preview`].
#[derive(Clone, Copy)]
pub(super) struct PreviewStat {
    pub identity: Identity,
    pub links: u32,
}

/// The result of resolving a path, with everything that the result depends on.
#[derive(Default)]
pub(super) struct Resolution {
    /// Every path that was looked at, in order.
    pub visited: Vec<PathBuf>,
    /// Those of them that are symlinks.
    pub links: Vec<PathBuf>,
    /// Where the path leads, or would lead if the missing folders were created.
    pub end: PathBuf,
    /// The file at `end`, if there is one.
    pub stat: Option<PreviewStat>,
    /// Whether something on the way could not be inspected, so that `end` is only a guess.
    pub is_blocked: bool,
}

/// Where the file at a path in the preview comes from.
enum Origin<'a> {
    /// The edit leaves nothing there.
    Absent,
    /// It is whatever has this path on the disk.
    At(Cow<'a, Path>),
    /// The edit creates it, with this type and, for a symlink, this target.
    New(FileType, &'a OsStr),
}

impl<'a> Preview<'a> {
    /// Shows the disk as it is.
    pub fn current(disk: &'a GuardDisk) -> Self {
        Self { disk, edit: None }
    }

    /// Shows the disk as it would be after `edit`.
    pub fn after(disk: &'a GuardDisk, edit: Edit<'a>) -> Self {
        Self { disk, edit: Some(edit) }
    }

    /// Returns `path` relative to `base`, if it lies there.
    /// A spelling in another case counts if it names the same file.
    fn relative_to<'p>(&self, path: &'p Path, base: &Path) -> Option<&'p Path> {
        if let Ok(rest) = path.strip_prefix(base) {
            return Some(rest);
        }
        let depth = FoldedPath::new(base).strip_from(&FoldedPath::new(path))?.iter().count();
        let spelling = path.ancestors().nth(depth)?;
        let identity = |path| self.disk.stat(path).ok().flatten().map(|stat| stat.identity);
        if identity(spelling) == identity(base) { path.strip_prefix(spelling).ok() } else { None }
    }

    fn origin<'p>(&self, path: &'p Path) -> Origin<'p>
    where
        'a: 'p,
    {
        let moved = |from: &Path, rest: &Path| {
            Origin::At(from.components().chain(rest.components()).collect::<PathBuf>().into())
        };
        let changed = match self.edit {
            Some(Edit::Create { path: new, kind, target }) => self
                .relative_to(path, new)
                .map(|rest| if rest.as_os_str().is_empty() { Origin::New(kind, target) } else { Origin::Absent }),
            Some(Edit::Link { from, to }) => self.relative_to(path, to).map(|rest| moved(from, rest)),
            Some(Edit::Rename { from, to, is_exchange }) => match self.relative_to(path, to) {
                Some(rest) => Some(moved(from, rest)),
                None if is_exchange => self.relative_to(path, from).map(|rest| moved(to, rest)),
                None => path.starts_with(from).then_some(Origin::Absent),
            },
            _ => None,
        };
        changed.unwrap_or(Origin::At(path.into()))
    }

    /// Returns a file's attributes without following a symlink, or `None` if there is no such file.
    pub fn stat(&self, path: &Path) -> Result<Option<PreviewStat>> {
        Ok(match self.origin(path) {
            Origin::Absent => None,
            Origin::New(kind, _) => Some(PreviewStat {
                identity: Identity { device: 0, inode: 0, btime: (0, 0), kind: kind.as_raw_mode() },
                links: 1,
            }),
            Origin::At(real) => self.disk.stat(&real)?.map(|stat| {
                let is_linked = matches!(self.edit, Some(Edit::Link { from, .. }) if from == real);
                PreviewStat { identity: stat.identity, links: stat.links.saturating_add(is_linked.into()) }
            }),
        })
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        match self.origin(path) {
            Origin::Absent => Err(Errno::NOENT),
            Origin::New(_, target) => Ok(target.into()),
            Origin::At(real) => self.disk.read_link(&real),
        }
    }

    /// Returns a regular file's content, with the edit applied.
    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut content = match self.origin(path) {
            Origin::New(FileType::RegularFile, _) => Vec::new(),
            Origin::At(real) => self.disk.read(&real)?,
            _ => return Err(Errno::INVAL),
        };
        let Some(Edit::Modify { stat, how, .. }) = self.edit else { return Ok(content) };
        if self.stat(path)?.is_none_or(|file| file.identity != stat.identity) {
            return Ok(content);
        }
        let bounded = |size: u64| usize::try_from(size).ok().filter(|size| *size <= MAX_FILE_SIZE).ok_or(Errno::FBIG);
        match how {
            Modification::Attributes(_) => {}
            Modification::Resize(size) => content.resize(bounded(size)?, 0),
            Modification::Write { offset, bytes } => {
                let start = offset.map_or(Ok(content.len()), bounded)?;
                let end = bounded((start + bytes.len()) as u64)?;
                content.resize(content.len().max(end), 0);
                content[start..end].copy_from_slice(bytes);
            }
            Modification::UnknownContent => return Err(Errno::INVAL),
        }
        Ok(content)
    }

    fn list(&self, folder: &Path, limit: usize) -> Result<Vec<DiskEntry>> {
        let Origin::At(real) = self.origin(folder) else { return Ok(Vec::new()) };
        let mut found = self.disk.list(&real, limit)?;
        if *real != *folder {
            for entry in &mut found {
                entry.path = folder.join(entry.path.file_name().unwrap_or_default());
            }
        }
        let is_here =
            |path: &&Path| path.parent().is_some_and(|parent| FoldedPath::new(parent) == FoldedPath::new(folder));
        for changed in self.edit.iter().flat_map(Edit::paths).filter(is_here) {
            let path = folder.join(changed.file_name().unwrap_or_default());
            found.retain(|entry| entry.path != path);
            if let Some(PreviewStat { identity, .. }) = self.stat(&path)? {
                found.push(DiskEntry { path, kind: identity.kind(), inode: identity.inode });
            }
        }
        Ok(found)
    }

    /// Returns everything below `folder`, in the folders that `should_enter` accepts.
    ///
    /// It fails unless it has seen all that the guest could have put there.
    pub fn walk(&self, folder: &Path, should_enter: impl Fn(&Path) -> bool) -> Result<Vec<DiskEntry>> {
        let mut all = Vec::new();
        let mut pending = vec![folder.to_owned()];
        let mut room = MAX_WALK_BYTES;
        while let Some(folder) = pending.pop() {
            // This is the most that one entry's path can take.
            let cost = folder.as_os_str().len() + 256;
            let listed = match self.list(&folder, room / cost) {
                Err(Errno::ACCESS) if self.is_foreign(&folder) => continue,
                listed => listed?,
            };
            for found in listed {
                room = room.saturating_sub(size_of::<DiskEntry>() + found.path.as_os_str().len());
                if found.kind == FileType::Directory && should_enter(&found.path) {
                    pending.push(found.path.clone());
                }
                all.push(found);
            }
        }
        Ok(all)
    }

    /// Returns whether `folder` belongs to another user and is not writable by us, like those that
    /// containers leave behind.
    fn is_foreign(&self, folder: &Path) -> bool {
        let Origin::At(real) = self.origin(folder) else { return false };
        let stat = self.disk.stat(&real).ok().flatten();
        stat.is_some_and(|stat| stat.uid != rustix::process::geteuid().as_raw() && stat.mode & 0o022 == 0)
    }

    /// Resolves `path` from the folder `base` as the host's kernel would. `base` must contain no symlink.
    pub fn resolve(&self, base: &Path, path: &Path) -> Resolution {
        let mut resolution = Resolution { end: base.to_owned(), ..Resolution::default() };
        self.follow(path, &mut resolution);
        match self.stat(&resolution.end) {
            Ok(stat) => resolution.stat = stat,
            Err(_) => resolution.is_blocked = true,
        }
        resolution
    }

    /// Continues `resolution` along `path`.
    fn follow(&self, path: &Path, resolution: &mut Resolution) {
        for component in path.components() {
            match component {
                Component::RootDir => resolution.end = "/".into(),
                Component::ParentDir => {
                    resolution.end.pop();
                }
                Component::Normal(name) if !resolution.is_blocked => self.visit(name, resolution),
                _ => {}
            }
        }
    }

    /// Continues `resolution` by one name, and follows it if it is a symlink.
    fn visit(&self, name: &OsStr, resolution: &mut Resolution) {
        resolution.end.push(name);
        resolution.visited.push(resolution.end.clone());
        // Paths such as /proc/self/cwd lead to a different place for each process.
        resolution.is_blocked =
            resolution.end == Path::new("/proc") || resolution.visited.len() > libc::PATH_MAX as usize / 16;
        let link_target = match self.stat(&resolution.end) {
            Ok(Some(stat)) if stat.identity.kind() == FileType::Symlink => self.read_link(&resolution.end).map(Some),
            Ok(_) => Ok(None),
            Err(errno) => Err(errno),
        };
        match link_target {
            Ok(None) => {}
            Ok(Some(target)) if resolution.links.len() < MAX_SYMLINKS => {
                resolution.links.push(resolution.end.clone());
                resolution.end.pop();
                self.follow(&target, resolution);
            }
            _ => resolution.is_blocked = true,
        }
    }
}
