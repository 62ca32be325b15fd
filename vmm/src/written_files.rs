//! Remembers when the guest writes a file of a kind that holds the project's absolute path, so that the bridge can check
//! whether that path exists on the host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::Errno;
use vmtool_share_fs::{Layer, Operation};

/// The names of such files.
const NAMES: [&str; 10] = [
    "gitdir",
    "pyvenv.cfg",
    "CMakeCache.txt",
    "meson-info.json",
    "config.status",
    "project.assets.json",
    "package_config.json",
    ".modules.yaml",
    ".pnpm-workspace-state.json",
    ".pnpm-workspace-state-v1.json",
];
/// The endings of the files with which Python finds a package that was installed as editable.
const SUFFIXES: [&str; 3] = [".pth", ".egg-link", "_finder.py"];
/// The most scripts and symlinks that are remembered. There can be thousands, which must not displace the other files.
const MAX_SCRIPTS_AND_LINKS: usize = 64;
const MAX_FILES: usize = 256;

/// The host paths of the files that were written since they were last taken.
#[derive(Clone, Default)]
pub(crate) struct WrittenFiles(Arc<Mutex<BTreeSet<PathBuf>>>);

impl WrittenFiles {
    /// Returns a layer that records the writes to the share at `folder`, and restricts nothing.
    pub fn layer_for(&self, folder: &Path) -> Box<dyn Layer> {
        Box::new(Recorder { folder: folder.to_owned(), files: self.clone() })
    }

    pub fn take(&self) -> Vec<PathBuf> {
        std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner)).into_iter().collect()
    }
}

struct Recorder {
    folder: PathBuf,
    files: WrittenFiles,
}

impl Recorder {
    /// Remembers `path`, unless `limit` files are remembered already.
    fn record(&self, path: &Path, limit: usize) {
        let mut files = self.files.0.lock().unwrap_or_else(PoisonError::into_inner);
        if files.len() < limit && path.to_str().is_some() {
            files.insert(self.folder.join(path));
        }
    }
}

impl Layer for Recorder {
    fn hides_files(&self) -> bool {
        false
    }

    fn note_symlink(&self, path: &Path, target: &Path) {
        if target.is_absolute() {
            self.record(path, MAX_SCRIPTS_AND_LINKS);
        }
    }

    fn permits(&self, operation: Operation<'_>) -> Result<(), Errno> {
        if let Operation::Create(path) | Operation::Modify(path) | Operation::Rename(_, path) = operation
            && let Some(name) = path.file_name().and_then(|name| name.to_str())
        {
            if NAMES.contains(&name) || SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
                self.record(path, MAX_FILES);
            } else if path.parent().is_some_and(|folder| folder.ends_with("bin")) {
                self.record(path, MAX_SCRIPTS_AND_LINKS);
            }
        }
        Ok(())
    }
}
