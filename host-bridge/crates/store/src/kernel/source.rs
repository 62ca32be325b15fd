//! Decides where the guest's kernel comes from.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::arch::TUNED_KERNEL_FILE;

/// A file's size, and the seconds and nanoseconds of its modification time. It changes when the file is rebuilt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileStamp(u64, i64, i64);

impl FileStamp {
    pub fn of(file: &Path) -> Option<Self> {
        fs::metadata(file).ok().map(|stat| Self(stat.len(), stat.mtime(), stat.mtime_nsec()))
    }
}

/// Where a kernel comes from, in the order of preference.
#[derive(Debug)]
pub enum Source {
    /// The user has chosen it with `setup --kernel`. Only that command can create its folder.
    Custom,
    /// The tuned kernel that the user has built.
    Built(PathBuf, FileStamp),
    /// The tuned kernel that was installed with this program.
    Shipped(PathBuf, FileStamp),
    /// The host's kernel, or its distribution's.
    Stock,
}

impl Source {
    /// Returns the first source that is available.
    pub fn choose(cache: &Path) -> Self {
        if Self::Custom.folder(cache).exists() { Self::Custom } else { Self::default_for(cache) }
    }

    /// Returns the source that applies unless the user has chosen a kernel.
    pub fn default_for(cache: &Path) -> Self {
        let stamped = |file: PathBuf| FileStamp::of(&file).map(|stamp| (file, stamp));
        if let Some((file, stamp)) = stamped(cache.join(TUNED_KERNEL_FILE)) {
            Self::Built(file, stamp)
        } else if let Some((file, stamp)) =
            shipped_kernel_path().filter(|file| has_owner_of_program(file)).and_then(stamped)
        {
            Self::Shipped(file, stamp)
        } else {
            Self::Stock
        }
    }

    /// Returns the folder in `cache` that holds the unpacked kernel.
    pub fn folder(&self, cache: &Path) -> PathBuf {
        cache.join(match self {
            Self::Custom => "custom",
            Self::Built(..) | Self::Shipped(..) => "tuned",
            Self::Stock => "stock",
        })
    }

    /// Returns the stamp of the file that the unpacked kernel must be kept up to date with.
    pub fn stamp(&self) -> Option<FileStamp> {
        match self {
            Self::Built(_, stamp) | Self::Shipped(_, stamp) => Some(*stamp),
            Self::Custom | Self::Stock => None,
        }
    }
}

/// Returns where the release tarball puts the tuned kernel, for a program at `PREFIX/bin/vmtool`. There may be no such
/// file.
pub fn shipped_kernel_path() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let prefix = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
    Some(prefix.join("lib/vmtool").join(TUNED_KERNEL_FILE))
}

/// Whether `file` belongs to whoever owns this program. Under a prefix such as `/tmp`, anyone could have created it.
fn has_owner_of_program(file: &Path) -> bool {
    let owner = |path: &Path| fs::metadata(path).ok().map(|stat| stat.uid());
    owner(file) == owner(Path::new("/proc/self/exe"))
}
