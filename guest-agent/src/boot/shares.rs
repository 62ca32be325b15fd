//! Mounts the workspace and the other shares at their guest paths.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::{self, MountFlags};
use vmtool_protocol::setup::{MOUNTS_TAG, Mount, SHARES, Setup, User};

use super::error::{BootContext, BootError};
use super::mounts::mount_virtio_fs;
use super::user_files::{create_user_folder, create_user_parent};

/// Returns the mounts of whole shares, as opposed to those of single files.
fn folder_mounts(setup: &Setup) -> impl Iterator<Item = &Mount> {
    setup.mounts.iter().filter(|mount| mount.file.is_none())
}

fn create_mount_point(path: &str, user: &User) -> Result<(), BootError> {
    create_user_folder(Path::new(path), user).context(format_args!("make the mount point {path}"))
}

/// Creates the mount points and the symlinks. This runs before any share is mounted, so it cannot change host files.
pub fn create_mount_points_and_links(setup: &Setup) -> Result<(), BootError> {
    for mount in folder_mounts(setup) {
        create_mount_point(&mount.at, &setup.user)?;
    }
    // A single file gets a symlink, because a bind mount would be detached when an editor replaces the
    // file on the host.
    for mount in &setup.mounts {
        if let Some(file) = &mount.file {
            replace_with_symlink(&mount.at, &format!("{SHARES}/{}/{file}", mount.share), &setup.user)?;
        }
    }
    for (link, target) in &setup.links {
        replace_with_symlink(link, target, &setup.user)?;
    }
    Ok(())
}

fn replace_with_symlink(link: &str, target: &str, user: &User) -> Result<(), BootError> {
    // Usually there is nothing to remove. After any other error, creating the link fails.
    fs::remove_file(link).or_else(|_| fs::remove_dir_all(link)).ok();
    create_user_parent(link, user).and_then(|()| symlink(target, link)).context(format_args!("link {link} to {target}"))
}

/// Mounts the file system that holds all shares, and binds each share to its mount point.
pub fn mount(setup: &Setup) -> Result<(), BootError> {
    mount_virtio_fs(MOUNTS_TAG, SHARES)?;
    for Mount { share, at, writable, .. } in folder_mounts(setup) {
        // The kept disk's layer may hide the mount point that was created earlier.
        create_mount_point(at, &setup.user)?;
        mount::mount_bind(format!("{SHARES}/{share}"), at).context(format_args!("mount {at}"))?;
        if !writable {
            mount::mount_remount(at, MountFlags::BIND | MountFlags::RDONLY, c"")
                .context(format_args!("make {at} read-only"))?;
        }
    }
    Ok(())
}
