//! Why there is no kernel to boot.

use std::io;
use std::path::PathBuf;

/// Why no kernel can be prepared.
#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("cannot keep a kernel in {}; make that folder writable, or set XDG_CACHE_HOME", .0.display())]
    Cache(PathBuf, #[source] io::Error),
    #[error("cannot use the tuned kernel {}; build it again with kernel-config/build, or remove it", .0.display())]
    Tuned(PathBuf, #[source] io::Error),
    #[error("cannot use the kernel {} that came with vmtool; install vmtool again, or remove that file", .0.display())]
    Shipped(PathBuf, #[source] io::Error),
    #[error("cannot use {} as the guest's kernel", .0.display())]
    Unsuitable(PathBuf, #[source] io::Error),
    #[error(
        "the kernel that you chose {0}; choose one again with 'vmtool setup --kernel FILE', or run 'vmtool setup --default-kernel'"
    )]
    Custom(&'static str),
    #[error(
        "found no kernel for the guest. The host's kernel cannot be used: {host}. The distribution's kernel could not be fetched or used: {distribution}. \
        Fix one of these problems and run 'vmtool setup', name a kernel with 'vmtool setup --kernel FILE', or install the release tarball, which has one"
    )]
    NoStock { host: io::Error, distribution: io::Error },
}

/// Why there is no cached kernel to boot.
pub enum CacheMiss {
    /// No kernel is cached, or the cached one is out of date or lacks a module that the settings need.
    Absent,
    Damaged(CacheDamage),
}

/// The files of a cached kernel that fail their checksums.
#[derive(Debug, thiserror::Error)]
#[error("the cached kernel in {} is damaged ({})", folder.display(), vmtool_base::text::one_line(&files.join(", ")))]
pub struct CacheDamage {
    pub(super) folder: PathBuf,
    pub(super) files: Vec<String>,
}
