//! Puts the workspace and the other shares in their places.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::{self, MountFlags};
use vmtool_protocol::setup::{MOUNTS_TAG, Mount, SHARES, Setup};

use super::mounts::mount_share;
use super::user_files::make_folder;
use super::{BootError, Step};

fn folders(setup: &Setup) -> impl Iterator<Item = &Mount> {
    setup.mounts.iter().filter(|mount| mount.file.is_none())
}

fn make_mount_point(at: &str, setup: &Setup) -> Result<(), BootError> {
    make_folder(Path::new(at), &setup.user).step(format_args!("make the mount point {at}"))
}

/// Makes the mount points and the symlinks. No share is mounted yet, so none is touched.
pub fn make_places(setup: &Setup) -> Result<(), BootError> {
    folders(setup).try_for_each(|mount| make_mount_point(&mount.at, setup))?;
    // A mount of a single file would come loose when an editor replaces it on the host.
    let to_file =
        |mount: &Mount| Some((mount.at.clone(), format!("{SHARES}/{}/{}", mount.share, mount.file.as_ref()?)));
    for (link, target) in setup.mounts.iter().filter_map(to_file).chain(setup.links.iter().cloned()) {
        fs::remove_file(&link).or_else(|_| fs::remove_dir_all(&link)).ok();
        make_folder(Path::new(&link).parent().unwrap_or(Path::new("/")), &setup.user)
            .and_then(|()| symlink(&target, &link))
            .step(format_args!("link {link} to {target}"))?;
    }
    Ok(())
}

pub fn mount(setup: &Setup) -> Result<(), BootError> {
    mount_share(MOUNTS_TAG, SHARES)?;
    for Mount { share, at, writable, .. } in folders(setup) {
        // A kept disk may hide the one that was made.
        make_mount_point(at, setup)?;
        mount::mount_bind(format!("{SHARES}/{share}"), at).step(format_args!("mount {at}"))?;
        if !writable {
            mount::mount_remount(at, MountFlags::BIND | MountFlags::RDONLY, c"")
                .step(format_args!("make {at} read-only"))?;
        }
    }
    Ok(())
}
