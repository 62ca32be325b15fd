//! Subfolders of the workspace that the guest keeps on its own disk, bind-mounted over the host's folders.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use vmtool_protocol::setup::Setup;

/// All of the guest's own folders.
pub struct GuestFolders(Vec<BindMount>);

/// A folder on the guest's disk, and the guest paths at which it is mounted.
struct BindMount {
    source: OwnedFd,
    mount_points: Vec<String>,
}

impl GuestFolders {
    /// Creates the folders in `disk_root`, gives them to the user, and mounts them.
    pub fn mount(setup: &Setup, disk_root: BorrowedFd<'_>) -> io::Result<Self> {
        let mut mounts = Vec::new();
        for folder in &setup.guest_folders {
            // The folder may exist from an earlier session. After any other error, opening it fails.
            rustix::fs::mkdirat(disk_root, &folder.name, Mode::from_raw_mode(0o777)).ok();
            let source =
                rustix::fs::openat(disk_root, &folder.name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::fs::fchown(&source, Some(Uid::from_raw(setup.user.uid)), Some(Gid::from_raw(setup.user.gid)))?;
            mounts.push(BindMount { source, mount_points: folder.mount_points.clone() });
        }
        let folders = Self(mounts);
        folders.ensure_mounted()?;
        Ok(folders)
    }

    /// Mounts each folder at every mount point that shows the host's folder instead.
    ///
    /// A mount is detached when the host removes or replaces its mount point, so this runs after each refresh.
    pub fn ensure_mounted(&self) -> io::Result<()> {
        for BindMount { source, mount_points } in &self.0 {
            let disk_device = rustix::fs::fstat(source)?.st_dev;
            for mount_point in mount_points {
                let shows_host_folder = fs::symlink_metadata(mount_point)
                    .is_ok_and(|metadata| metadata.is_dir() && metadata.dev() != disk_device);
                if !shows_host_folder {
                    continue;
                }
                match rustix::mount::mount_bind(format!("/proc/self/fd/{}", source.as_raw_fd()), mount_point) {
                    Ok(()) => {}
                    // The host has removed the mount point again, which the next refresh will report.
                    Err(Errno::NOENT) => {}
                    Err(error) => return Err(io::Error::other(format!("cannot mount {mount_point}: {error}"))),
                }
            }
        }
        Ok(())
    }
}
