//! Helpers that mount a file system.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::mount::{self, MountFlags};

use super::error::{BootContext, BootError};

/// The read-ahead on virtio-fs. It equals the largest FUSE request, so that a sequential read needs few requests.
const READ_AHEAD_KIB: &str = "1024";

/// Mounts `source` at `target`, which is created if it is missing.
pub fn mount_file_system(fs_type: &str, source: &str, target: &str, options: &str) -> Result<(), BootError> {
    let mount = || -> io::Result<()> {
        fs::create_dir_all(target)?;
        let flags = if fs_type == "erofs" { MountFlags::RDONLY } else { MountFlags::NOATIME };
        let options = CString::new(options)?;
        Ok(mount::mount(source, target, fs_type, flags, options.as_c_str())?)
    };
    mount().context(format_args!("mount {source} at {target}"))
}

/// Mounts the virtio-fs device that has `tag`, and raises its read-ahead.
pub fn mount_virtio_fs(tag: &str, target: &str) -> Result<(), BootError> {
    mount_file_system("virtiofs", tag, target, "")?;
    let device = fs::metadata(target).context(format_args!("reach {target}"))?.dev();
    let minor = rustix::fs::minor(device);
    fs::write(format!("/sys/class/bdi/0:{minor}/read_ahead_kb"), READ_AHEAD_KIB).context("set the read-ahead")
}
