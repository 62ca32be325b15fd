//! What container engines need of the guest: storage, a Docker daemon that starts on first use, and vmtool's certificates.

mod docker;
mod docker_api;
pub mod runc_wrapper;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::{env, fs, io};

use rustix::fs::Mode;

pub(crate) use docker::enable as enable_docker;

/// Where Podman keeps root's images and containers.
pub(crate) const PODMAN_STORAGE: &str = "/var/lib/containers/storage";

/// Mounts a folder of the disk `disk_root` at `path`, unless that would hide something.
///
/// The engines make overlays there, whose upper layers cannot be on the guest's root, which is an overlay itself.
pub(crate) fn mount_storage(disk_root: BorrowedFd<'_>, path: &str) -> io::Result<()> {
    fs::create_dir_all(path)?;
    if fs::read_dir(path)?.next().is_some() {
        return Ok(());
    }
    let name = format!("storage{}", path.replace('/', "-"));
    // The folder may exist from an earlier session. After any other error, mounting it fails.
    rustix::fs::mkdirat(disk_root, &name, Mode::from_raw_mode(0o711)).ok();
    Ok(rustix::mount::mount_bind(format!("/proc/self/fd/{}/{name}", disk_root.as_raw_fd()), path)?)
}

/// Finds the program `name` in the folders of `path`.
fn find_program(path: &str, name: &str) -> Option<PathBuf> {
    let folders = env::split_paths(path).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}
