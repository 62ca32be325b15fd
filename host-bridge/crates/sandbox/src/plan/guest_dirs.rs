//! Subfolders of the workspace that the guest has its own of. The host's stay as they are, beneath the guest's mounts.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use vmtool_base::stored;
use vmtool_protocol::setup::{Mount, OwnFolder};
use vmtool_settings::Settings;

#[derive(Debug, thiserror::Error)]
pub enum GuestDirError {
    #[error("the VM cannot have its own {}, as that or a name on the way is a symlink or a file; make it a folder", .0.display())]
    NoFolder(PathBuf),
    #[error("the VM cannot have its own {}; make that folder in the workspace first", .0.display())]
    Missing(PathBuf, #[source] io::Error),
}

/// Comes before each call, as the user may have removed one. It follows no symlink, which the guest could have made.
pub fn make_mount_points(settings: &Settings) -> Result<(), GuestDirError> {
    const FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
    let make = |folder: &Path| {
        folder.iter().try_fold(fs::open(settings.workspace(), FLAGS, Mode::empty())?, |parent, name| {
            match fs::openat(&parent, name, FLAGS, Mode::empty()) {
                Err(Errno::NOENT) if !settings.read_only() => fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777))?,
                found => return found,
            }
            fs::openat(&parent, name, FLAGS, Mode::empty())
        })
    };
    settings.guest_dirs().iter().try_for_each(|folder| match make(folder) {
        Ok(_) => Ok(()),
        Err(Errno::LOOP | Errno::NOTDIR) => Err(GuestDirError::NoFolder(folder.clone())),
        Err(error) => Err(GuestDirError::Missing(folder.clone(), error.into())),
    })
}

pub(super) fn for_guest(settings: &Settings, mounts: &[Mount]) -> Vec<OwnFolder> {
    let describe = |folder: &PathBuf| OwnFolder {
        name: format!("own-{}", stored::name_for(&settings.workspace().join(folder))),
        places: mounts
            .iter()
            .filter(|mount| mount.share == 0)
            .map(|mount| super::text(&Path::new(&mount.at).join(folder)))
            .collect(),
    };
    settings.guest_dirs().iter().map(describe).collect()
}
