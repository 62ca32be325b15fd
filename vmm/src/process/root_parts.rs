//! The host folders and files that make up the guest's root, as Landlock sees them.
//!
//! A Landlock rule is tied to an inode. So if the host replaces such a part, this process cannot read the new one, and
//! only a new VM can show it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::Errno;
use vmtool_share_fs::{Layer, Operation};

use crate::control::ShareSpec;

/// The parts that this process may read. As a layer of the root share, it hides those that have been replaced.
#[derive(Clone)]
pub struct RootParts {
    /// What each part was when the VM started.
    identities: Arc<BTreeMap<PathBuf, Identity>>,
    /// The package caches and databases. The guest does without one that is replaced.
    optional: Arc<BTreeSet<PathBuf>>,
    replaced: Arc<Mutex<BTreeSet<PathBuf>>>,
}

#[derive(PartialEq, Eq)]
enum Identity {
    /// Any symlink will do, because reading one needs no rule.
    Symlink,
    File {
        device: u64,
        inode: u64,
    },
}

impl RootParts {
    /// Finds the parts of `shares`, which are views of `/`.
    pub fn new(shares: &[ShareSpec]) -> Self {
        // Every system update replaces files in /etc, such as ld.so.cache, so it counts as one part. That is not done for
        // root, who can read the system's keys there.
        let is_root = rustix::process::geteuid().is_root();
        let shown = shares.iter().flat_map(|share| share.shown.iter().chain(&share.shown_if_world_readable));
        let parts: BTreeSet<_> =
            shown.map(|path| if path.starts_with("/etc") && !is_root { Path::new("/etc") } else { path }).collect();
        // A part inside another is covered by the outer one's rule, whatever becomes of it.
        let outermost = parts.iter().filter(|part| !part.ancestors().skip(1).any(|above| parts.contains(above)));
        let identities = outermost.filter_map(|part| Some((part.to_path_buf(), identity_of(part)?))).collect();
        let rules = shares.iter().flat_map(|share| &share.content_rules).flat_map(|rules| &rules.folders);
        let optional = Arc::new(rules.map(|rule| rule.folder.clone()).collect());
        Self { identities: Arc::new(identities), optional, replaced: Arc::default() }
    }

    /// Returns the parts that need a Landlock rule.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.identities.iter().filter(|(_, identity)| **identity != Identity::Symlink).map(|(path, _)| path.as_path())
    }

    /// Returns the parts that the guest needs and that have been replaced. With `poll`, it first looks at those that may be in a
    /// folder which the guest has not seen, and so raise no event.
    pub fn replaced(&self, poll: bool) -> BTreeSet<PathBuf> {
        for part in self.paths().filter(|part| poll && !part.starts_with("/etc")) {
            self.is_replaced(part);
        }
        self.replaced.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Returns whether `path` is a part that has been replaced, and remembers it if so.
    fn is_replaced(&self, path: &Path) -> bool {
        let Some(original) = self.identities.get(path) else { return false };
        let is_replaced = identity_of(path).is_some_and(|now| now != *original);
        if is_replaced && !self.optional.contains(path) {
            self.replaced.lock().unwrap_or_else(PoisonError::into_inner).insert(path.to_owned());
        }
        is_replaced
    }
}

fn identity_of(path: &Path) -> Option<Identity> {
    let stat = path.symlink_metadata().ok()?;
    Some(if stat.is_symlink() { Identity::Symlink } else { Identity::File { device: stat.dev(), inode: stat.ino() } })
}

impl Layer for RootParts {
    fn hides_files(&self) -> bool {
        true
    }

    fn shows(&self, path: &Path, _mode: u32) -> bool {
        !self.is_replaced(&Path::new("/").join(path))
    }

    fn permits(&self, _operation: Operation<'_>) -> Result<(), Errno> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_update_replaces_a_part_only_if_no_other_part_contains_it() {
        let folder = tempfile::tempdir().unwrap();
        let [system, inner, alone] = ["usr", "usr/VERSION", "VERSION"].map(|name| folder.path().join(name));
        fs::create_dir(&system).unwrap();
        let install = || {
            for file in [&inner, &alone] {
                fs::write(file.with_extension("new"), "").unwrap();
                fs::rename(file.with_extension("new"), file).unwrap();
            }
        };
        install();
        // While they are open, no new file can get their inode numbers. Landlock's rules have that effect too.
        let _open = [&inner, &alone].map(|file| fs::File::open(file).unwrap());
        let parts =
            RootParts::new(&[ShareSpec { shown: vec![system, inner.clone(), alone.clone()], ..ShareSpec::default() }]);
        install();
        assert_eq!(parts.replaced(true), [alone].into());
    }
}
