//! Guest folders (`--guest-dir`): subfolders of the workspace over which the guest mounts a separate folder of its own.
//! The host's content stays as it is, beneath the mount.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use vmtool_base::stored;
use vmtool_protocol::setup::{GuestFolder, Mount};
use vmtool_settings::Settings;
use vmtool_share_fs::{LocalShare, Share};
use vmtool_store::fork::{Fork, ForkError};

use super::overlays::open_fork;

/// Why a guest folder has no mount point.
#[derive(Debug, thiserror::Error)]
pub enum GuestDirError {
    #[error("the VM cannot have its own {}, because that or one of its parents is a symlink or a file; make it a folder", .0.display())]
    NotAFolder(PathBuf),
    #[error("the VM cannot have its own {}; make that folder in the workspace first", .0.display())]
    Missing(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Fork(#[from] ForkError),
}

/// Creates the mount points that are missing in the workspace or its fork, unless that is read-only.
pub fn make_mount_points(settings: &Settings) -> Result<(), GuestDirError> {
    let fork = open_fork(settings)?;
    for folder in settings.guest_dirs() {
        let made = match &fork {
            Some(fork) => make_mount_point_in_fork(settings, fork, folder),
            None => make_mount_point(settings, folder).map_err(io::Error::from),
        };
        made.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP | Errno::NOTDIR) => GuestDirError::NotAFolder(folder.clone()),
            _ => GuestDirError::Missing(folder.clone(), error),
        })?;
    }
    Ok(())
}

fn make_mount_point_in_fork(settings: &Settings, fork: &Fork, folder: &Path) -> io::Result<()> {
    let share =
        Share { path: fork.workspace.clone(), layers: Vec::new(), is_guarded: false, overlay: Some(fork.overlay()) };
    let mut share = LocalShare::open(share, None).map_err(io::Error::other)?;
    if !settings.read_only() {
        share.make_folders(folder)?;
    }
    match share.mode(folder)?.map(FileType::from_raw_mode) {
        Some(FileType::Directory) => Ok(()),
        Some(_) => Err(Errno::NOTDIR.into()),
        None => Err(Errno::NOENT.into()),
    }
}

/// Creates `folder` and its parents below the workspace. It follows no symlink, since the guest could have made one.
fn make_mount_point(settings: &Settings, folder: &Path) -> Result<(), Errno> {
    const FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
    let mut parent = fs::open(settings.workspace(), FLAGS, Mode::empty())?;
    for name in folder {
        parent = match fs::openat(&parent, name, FLAGS, Mode::empty()) {
            Err(Errno::NOENT) if !settings.read_only() => {
                fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777))?;
                fs::openat(&parent, name, FLAGS, Mode::empty())?
            }
            opened => opened?,
        };
    }
    Ok(())
}

/// Describes each guest folder to the agent.
pub(super) fn for_guest(settings: &Settings, mounts: &[Mount]) -> Vec<GuestFolder> {
    let describe = |folder: &PathBuf| GuestFolder {
        // Kept disks store the folder under this name, so it must not change.
        name: format!("own-{}", stored::file_name_for(&settings.workspace().join(folder))),
        mount_points: mounts
            .iter()
            .filter(|mount| mount.share == super::WORKSPACE_SHARE)
            .map(|mount| super::path_text(&Path::new(&mount.at).join(folder)))
            .collect(),
    };
    settings.guest_dirs().iter().map(describe).collect()
}
