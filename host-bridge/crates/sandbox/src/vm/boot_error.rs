//! The error of a VM that has not started.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use vmtool_store::disk;
use vmtool_store::fork::ForkError;
use vmtool_store::image::ImageError;
use vmtool_store::kept::KeptDiskError;
use vmtool_store::kernel::KernelError;

use super::machine;

/// Why no VM could be started.
#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error(transparent)]
    Machine(#[from] machine::MachineError),
    #[error(transparent)]
    Kernel(#[from] KernelError),
    #[error(transparent)]
    Disk(#[from] disk::DiskError),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Kept(#[from] KeptDiskError),
    #[error(transparent)]
    Fork(#[from] ForkError),
    #[error(
        "{} is shared with the VM, but is gone or now leads through a symlink; put it back, or start a new session", .0.display()
    )]
    ShareGone(PathBuf),
    #[error("cannot start the VM")]
    Start(#[from] io::Error),
    #[error("the VM stopped while booting {0}")]
    Stopped(String),
    #[error("the VM did not boot within {} seconds and was stopped {}", .0.as_secs(), .1)]
    Hung(Duration, String),
}
