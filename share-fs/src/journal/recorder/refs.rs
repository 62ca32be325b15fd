//! Works out what a rename or a removal does to the values of git's refs.
//!
//! Git moves refs between loose files and `packed-refs` at any time, so an undo cannot rely on the files alone.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};

use super::{FileRef, Recorder};
use crate::git_refs::{self, PACKED, Refs};
use crate::host::{self, Identity, Stamp};
use crate::journal::record::GitUpdate;
use crate::overlay::Entry;

const MAX_PACKED_SIZE: u64 = 64 << 20;
/// The most updates in one record. More would not fit on its line.
const MAX_UPDATES: usize = 20_000;

/// A cache of the last `packed-refs` that was read, since a fetch looks up each of its refs there.
pub(super) struct PackedRefs {
    file: (Identity, Stamp),
    refs: Arc<Refs>,
}

impl Recorder {
    /// Opens an absolute path with `O_PATH`, following no symlink.
    fn open_path(&self, path: &Path) -> Option<Arc<OwnedFd>> {
        if let Some((overlay, path)) = self.views.containing(path) {
            return overlay.find(path).and_then(Entry::into_file).ok();
        }
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok().map(Arc::new)
    }

    /// Returns how refs change when the file `old` at `path` is replaced by `new`. Either may be absent.
    ///
    /// Returns `None` if `path` holds no refs, or if the effect cannot be determined. An undo always gets `None`, since
    /// it ends with its own [`Restored`](crate::journal::record::Record::Restored) records.
    pub(super) fn ref_updates(
        &mut self,
        path: &Path,
        old: Option<FileRef<'_>>,
        new: Option<FileRef<'_>>,
    ) -> Option<Vec<GitUpdate>> {
        if self.undoes.is_some() {
            return None;
        }
        let is_git_dir =
            |folder: &Path| ["HEAD", "objects"].iter().all(|name| self.open_path(&folder.join(name)).is_some());
        let mut splits = git_refs::splits(path).filter(|(_, name)| *name == PACKED || git_refs::is_ref_name(name));
        let (git_dir, name) = splits.find(|(git_dir, _)| is_git_dir(git_dir))?;
        let update = |name: &Path, before, after| GitUpdate { name: name.into(), before, after };
        if name != PACKED {
            // Without a loose file, a ref has its packed value.
            let packed = self.packed_refs(git_dir)?.get(name).cloned();
            let value = |loose: Option<FileRef<'_>>| match loose {
                Some(loose) => git_refs::parse_loose(&self.read_small(loose.file, git_refs::MAX_SIZE)?).map(Some),
                None => Some(packed.clone()),
            };
            let before = value(old)?;
            let after = value(new)?;
            return Some(if before == after { Vec::new() } else { vec![update(name, before, after)] });
        }
        let read = |file: Option<FileRef<'_>>| {
            file.map_or(Some(Vec::new()), |file| self.read_small(file.file, MAX_PACKED_SIZE))
        };
        let before = git_refs::parse_packed(&read(old)?);
        let after = git_refs::parse_packed(&read(new)?);
        let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        // A loose ref overrides its packed value, so a change of that value has no effect.
        let is_loose = |name: &Path| {
            self.open_path(&git_dir.join(name)).and_then(|file| self.read_small(file, git_refs::MAX_SIZE)).is_some()
        };
        let changed = names.into_iter().filter(|name| before.get(*name) != after.get(*name) && !is_loose(name));
        let updates: Vec<_> =
            changed.map(|name| update(name, before.get(name).cloned(), after.get(name).cloned())).collect();
        (updates.len() <= MAX_UPDATES).then_some(updates)
    }

    /// Returns a repository's packed refs, or `None` if they cannot be read.
    fn packed_refs(&mut self, git_dir: &Path) -> Option<Arc<Refs>> {
        let Some(file) = self.open_path(&git_dir.join(PACKED)) else { return Some(Arc::default()) };
        let stat = host::stat(&file).ok()?;
        if self.packed.as_ref().is_none_or(|packed| packed.file != (stat.identity, stat.stamp)) {
            let refs = git_refs::parse_packed(&self.read_small(&file, MAX_PACKED_SIZE)?).into();
            self.packed = Some(PackedRefs { file: (stat.identity, stat.stamp), refs });
        }
        self.packed.as_ref().map(|packed| packed.refs.clone())
    }

    /// Reads a file, if it is a regular one of at most `limit` bytes.
    fn read_small(&self, file: impl AsFd, limit: u64) -> Option<Vec<u8>> {
        let stat = host::stat(&file).ok()?;
        if stat.identity.kind() != FileType::RegularFile || stat.stamp.size > limit {
            return None;
        }
        let file = self.proc_fds.reopen(file, OFlags::RDONLY).ok()?;
        let mut bytes = Vec::new();
        File::from(file).take(limit).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }
}
