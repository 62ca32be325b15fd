//! Works out what a rename or a removal does to the values of git's refs.
//!
//! Git moves refs between loose files and `packed-refs` whenever it likes, so an undo cannot go by the files alone.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};

use super::{Recorder, Subject};
use crate::git_refs::{self, PACKED, Refs};
use crate::host::{self, Identity, Stamp};
use crate::journal::record::Update;

const MAX_PACKED_SIZE: u64 = 64 << 20;
/// More would not fit in a record's line.
const MAX_UPDATES: usize = 20_000;

/// The last `packed-refs` that was read, since a fetch looks up each of its refs there.
pub(super) struct PackedRefs {
    file: (Identity, Stamp),
    refs: Arc<Refs>,
}

fn find(path: &Path) -> Option<OwnedFd> {
    fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()
}

impl Recorder {
    /// What changes if `path`, which is now `old`, becomes `new`. `None` if it is no ref, or if that cannot be told.
    pub(super) fn ref_updates(
        &mut self,
        path: &Path,
        old: Option<Subject<'_>>,
        new: Option<Subject<'_>>,
    ) -> Option<Vec<Update>> {
        let is_git_dir = |folder: &Path| ["HEAD", "objects"].iter().all(|name| find(&folder.join(name)).is_some());
        let mut splits = git_refs::splits(path).filter(|(_, name)| *name == PACKED || git_refs::is_name(name));
        let (git_dir, name) = splits.find(|(git_dir, _)| self.undoes.is_none() && is_git_dir(git_dir))?;
        let update = |name: &Path, before, after| Update { name: name.into(), before, after };
        if name != PACKED {
            let packed = self.packed_refs(git_dir)?.get(name).cloned();
            let value = |loose: Option<Subject<'_>>| match loose {
                Some(loose) => git_refs::parse_loose(&self.read_small(loose.file, git_refs::MAX_SIZE)?).map(Some),
                None => Some(packed.clone()),
            };
            let (before, after) = (value(old)?, value(new)?);
            return Some((before != after).then(|| update(name, before, after)).into_iter().collect());
        }
        let read = |file: Option<Subject<'_>>| {
            file.map_or(Some(Vec::new()), |file| self.read_small(file.file, MAX_PACKED_SIZE))
        };
        let (before, after) = (git_refs::parse_packed(&read(old)?), git_refs::parse_packed(&read(new)?));
        let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let is_loose = |name: &Path| {
            find(&git_dir.join(name)).and_then(|file| self.read_small(file, git_refs::MAX_SIZE)).is_some()
        };
        let changed = names.into_iter().filter(|name| before.get(*name) != after.get(*name) && !is_loose(name));
        let updates: Vec<_> =
            changed.map(|name| update(name, before.get(name).cloned(), after.get(name).cloned())).collect();
        (updates.len() <= MAX_UPDATES).then_some(updates)
    }

    fn packed_refs(&mut self, git_dir: &Path) -> Option<Arc<Refs>> {
        let Some(file) = find(&git_dir.join(PACKED)) else { return Some(Arc::default()) };
        let stat = host::stat_at(&file, "".as_ref(), false).ok()?;
        if self.packed.as_ref().is_none_or(|packed| packed.file != (stat.identity, stat.stamp)) {
            let refs = git_refs::parse_packed(&self.read_small(&file, MAX_PACKED_SIZE)?).into();
            self.packed = Some(PackedRefs { file: (stat.identity, stat.stamp), refs });
        }
        self.packed.as_ref().map(|packed| packed.refs.clone())
    }

    /// `None` unless it is a regular file of at most `limit` bytes.
    fn read_small(&self, file: impl AsFd, limit: u64) -> Option<Vec<u8>> {
        let stat = host::stat_at(&file, "".as_ref(), false).ok()?;
        let is_small = stat.identity.kind() == FileType::RegularFile && stat.stamp.size <= limit;
        let (file, mut bytes) = (is_small.then(|| self.proc_fds.reopen(file, OFlags::RDONLY))?.ok()?, Vec::new());
        File::from(file).take(limit).read_to_end(&mut bytes).ok().map(|_| bytes)
    }
}
