//! Subfolders of the workspace that lie on the guest's disk, mounted over the host's.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use vmtool_protocol::setup::Setup;

/// Each source, with the guest paths that it covers.
pub struct OwnFolders(Vec<(OwnedFd, Vec<String>)>);

impl OwnFolders {
    pub fn mount(setup: &Setup, disk: BorrowedFd<'_>) -> io::Result<Self> {
        let mut folders = Vec::new();
        for wanted in &setup.own_folders {
            // It may be there from an earlier session. If it could not be made, opening it fails.
            rustix::fs::mkdirat(disk, &wanted.name, Mode::from_raw_mode(0o777)).ok();
            let source = rustix::fs::openat(disk, &wanted.name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::fs::fchown(&source, Some(Uid::from_raw(setup.user.uid)), Some(Gid::from_raw(setup.user.gid)))?;
            folders.push((source, wanted.places.clone()));
        }
        let folders = Self(folders);
        folders.cover().map(|()| folders)
    }

    /// A mount comes loose when the host removes or replaces the folder beneath it, so this follows each refresh.
    pub fn cover(&self) -> io::Result<()> {
        for (source, places) in &self.0 {
            let disk = rustix::fs::fstat(source)?.st_dev;
            let is_bare =
                |place: &&String| fs::symlink_metadata(place).is_ok_and(|its| its.is_dir() && its.dev() != disk);
            for place in places.iter().filter(is_bare) {
                match rustix::mount::mount_bind(format!("/proc/self/fd/{}", source.as_raw_fd()), place) {
                    // The host has removed it again, of which we will hear next.
                    Ok(()) | Err(rustix::io::Errno::NOENT) => {}
                    Err(error) => return Err(io::Error::other(format!("cannot mount {place}: {error}"))),
                }
            }
        }
        Ok(())
    }
}
