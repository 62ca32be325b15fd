//! The disk as it is, or as it would be after an edit, so that an edit can be judged by its outcome.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::disk::{Disk, Found, MAX_FILE};
use super::edit::{Edit, Modification};
use super::key::Key;
use crate::Result;
use crate::host::Identity;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// Bounds the memory of a walk, in bytes of path.
const MAX_WALK: usize = 128 << 20;

#[derive(Clone, Copy)]
pub(super) struct Outlook<'a> {
    pub disk: &'a Disk,
    edit: Option<Edit<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub identity: Identity,
    pub links: u32,
}

/// How a path resolves.
#[derive(Default)]
pub(super) struct Trace {
    /// Every name that was looked at, in order.
    pub steps: Vec<PathBuf>,
    /// Those that are symlinks.
    pub links: Vec<PathBuf>,
    /// Where it leads, or would lead if the missing folders were made.
    pub end: PathBuf,
    pub entry: Option<Entry>,
    /// Something on the way could not be looked at, so the end is a guess.
    pub is_blocked: bool,
}

enum Source<'a> {
    Absent,
    At(Cow<'a, Path>),
    New(FileType, &'a OsStr),
}

impl<'a> Outlook<'a> {
    pub fn now(disk: &'a Disk) -> Self {
        Self { disk, edit: None }
    }

    pub fn after(disk: &'a Disk, edit: Edit<'a>) -> Self {
        Self { disk, edit: Some(edit) }
    }

    /// The rest of `path` below `place`, also if the file system takes another spelling for the same.
    fn below<'p>(&self, path: &'p Path, place: &Path) -> Option<&'p Path> {
        path.strip_prefix(place).ok().or_else(|| {
            let depth = Key::of(place).rest_of(&Key::of(path))?.iter().count();
            let spelling = path.ancestors().nth(depth)?;
            let identity = |path| self.disk.stat(path).ok().flatten().map(|stat| stat.identity);
            (identity(spelling) == identity(place)).then(|| path.strip_prefix(spelling).ok())?
        })
    }

    fn source<'p>(&self, path: &'p Path) -> Source<'p>
    where
        'a: 'p,
    {
        let moved = |origin: &Path, rest: &Path| {
            Source::At(origin.components().chain(rest.components()).collect::<PathBuf>().into())
        };
        let changed = match self.edit {
            Some(Edit::Create { path: new, kind, target }) => self
                .below(path, new)
                .map(|rest| if rest.as_os_str().is_empty() { Source::New(kind, target) } else { Source::Absent }),
            Some(Edit::Link { from, to }) => self.below(path, to).map(|rest| moved(from, rest)),
            Some(Edit::Rename { from, to, is_exchange }) => match self.below(path, to) {
                Some(rest) => Some(moved(from, rest)),
                None if is_exchange => self.below(path, from).map(|rest| moved(to, rest)),
                None => path.starts_with(from).then_some(Source::Absent),
            },
            _ => None,
        };
        changed.unwrap_or(Source::At(path.into()))
    }

    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        Ok(match self.source(path) {
            Source::Absent => None,
            Source::New(kind, _) => Some(Entry {
                identity: Identity { device: 0, inode: 0, born: (0, 0), kind: kind.as_raw_mode() },
                links: 1,
            }),
            Source::At(real) => self.disk.stat(&real)?.map(|stat| {
                let is_linked = matches!(self.edit, Some(Edit::Link { from, .. }) if from == real);
                Entry { identity: stat.identity, links: stat.links.saturating_add(is_linked.into()) }
            }),
        })
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        match self.source(path) {
            Source::Absent => Err(Errno::NOENT),
            Source::New(_, target) => Ok(target.into()),
            Source::At(real) => self.disk.read_link(&real),
        }
    }

    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut content = match self.source(path) {
            Source::New(FileType::RegularFile, _) => Vec::new(),
            Source::At(real) => self.disk.read(&real)?,
            _ => return Err(Errno::INVAL),
        };
        let Some(Edit::Modify { stat, how, .. }) = self.edit else { return Ok(content) };
        if self.entry(path)?.is_none_or(|entry| entry.identity != stat.identity) {
            return Ok(content);
        }
        let bounded = |size: u64| usize::try_from(size).ok().filter(|size| *size <= MAX_FILE).ok_or(Errno::FBIG);
        match how {
            Modification::Attributes(_) => {}
            Modification::Resize(size) => content.resize(bounded(size)?, 0),
            Modification::Write { offset, bytes } => {
                let start = offset.map_or(Ok(content.len()), bounded)?;
                let end = bounded((start + bytes.len()) as u64)?;
                content.resize(content.len().max(end), 0);
                content[start..end].copy_from_slice(bytes);
            }
            Modification::Unseen => return Err(Errno::INVAL),
        }
        Ok(content)
    }

    fn list(&self, folder: &Path, limit: usize) -> Result<Vec<Found>> {
        let Source::At(real) = self.source(folder) else { return Ok(Vec::new()) };
        let mut found = self.disk.list(&real, limit)?;
        if *real != *folder {
            found.iter_mut().for_each(|one| one.path = folder.join(one.path.file_name().unwrap_or_default()));
        }
        let is_here = |path: &&Path| path.parent().is_some_and(|parent| Key::of(parent) == Key::of(folder));
        for changed in self.edit.iter().flat_map(Edit::paths).filter(is_here) {
            let path = folder.join(changed.file_name().unwrap_or_default());
            found.retain(|one| one.path != path);
            let entry = self.entry(&path)?;
            found.extend(entry.map(|Entry { identity, .. }| Found {
                path,
                kind: identity.kind(),
                inode: identity.inode,
            }));
        }
        Ok(found)
    }

    /// Everything below `folder`, in the folders that `enters` accepts. Fails unless it has seen all that the guest
    /// could have put there.
    pub fn walk(&self, folder: &Path, enters: impl Fn(&Path) -> bool) -> Result<Vec<Found>> {
        let (mut all, mut waiting, mut room) = (Vec::new(), vec![folder.to_owned()], MAX_WALK);
        while let Some(folder) = waiting.pop() {
            // Each entry takes at most so much.
            let cost = folder.as_os_str().len() + 256;
            let listed = match self.list(&folder, room / cost) {
                Err(Errno::ACCESS) if self.is_foreign(&folder) => continue,
                listed => listed?,
            };
            for found in listed {
                room = room.saturating_sub(size_of::<Found>() + found.path.as_os_str().len());
                if found.kind == FileType::Directory && enters(&found.path) {
                    waiting.push(found.path.clone());
                }
                all.push(found);
            }
        }
        Ok(all)
    }

    /// Another user's folder that we cannot write, as containers leave behind.
    fn is_foreign(&self, folder: &Path) -> bool {
        let Source::At(real) = self.source(folder) else { return false };
        let stat = self.disk.stat(&real).ok().flatten();
        stat.is_some_and(|stat| stat.uid != rustix::process::geteuid().as_raw() && stat.mode & 0o022 == 0)
    }

    /// Resolves `path` as the host's kernel would from the folder `base`, which has no symlink in it.
    pub fn trace(&self, base: &Path, path: &Path) -> Trace {
        let mut trace = Trace { end: base.to_owned(), ..Trace::default() };
        self.follow(path, &mut trace);
        match self.entry(&trace.end) {
            Ok(entry) => trace.entry = entry,
            Err(_) => trace.is_blocked = true,
        }
        trace
    }

    fn follow(&self, path: &Path, trace: &mut Trace) {
        for component in path.components() {
            match component {
                Component::RootDir => trace.end = "/".into(),
                Component::ParentDir => _ = trace.end.pop(),
                Component::Normal(name) if !trace.is_blocked => self.step(name, trace),
                _ => {}
            }
        }
    }

    fn step(&self, name: &OsStr, trace: &mut Trace) {
        trace.end.push(name);
        trace.steps.push(trace.end.clone());
        // /proc/self/cwd and the like lead elsewhere for each process that asks.
        trace.is_blocked = trace.end == Path::new("/proc") || trace.steps.len() > libc::PATH_MAX as usize / 16;
        let is_link =
            self.entry(&trace.end).map(|entry| entry.is_some_and(|one| one.identity.kind() == FileType::Symlink));
        match is_link.and_then(|is_link| is_link.then(|| self.read_link(&trace.end)).transpose()) {
            Ok(None) => {}
            Ok(Some(target)) if trace.links.len() < MAX_LINKS => {
                trace.links.push(trace.end.clone());
                trace.end.pop();
                self.follow(&target, trace);
            }
            _ => trace.is_blocked = true,
        }
    }
}
