//! Builds the guest's root file system, which is a writable overlay on the host's tools or on an image.
//!
//! The files that each boot writes go to an upper layer on the scratch disk. With a kept disk, that layer is then
//! remounted as a middle layer, below an upper layer on the kept disk. So the changes that commands make are kept, and
//! one session's set-up does not carry over to the next.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::mount::{self, UnmountFlags};
use rustix::process::{chroot, fchdir};
use vmtool_protocol::setup::{Setup, WORKSPACE};

use super::disks::{BASE_LAYER, KEPT_MOUNT, SCRATCH_MOUNT};
use super::error::{BootContext, BootError};
use super::mounts::mount_file_system;

/// Where the overlay is mounted in the RAM disk, until it becomes the root.
const NEW_ROOT: &str = "/new";
const NEW_TMP: &str = "/new/tmp";
/// The overlayfs options for a kept disk. The lower layers may change between mounts only if these features are off.
const KEPT_DISK_OPTIONS: &str = "redirect_dir=off,index=off,metacopy=off,xino=off";

/// Where the guest's `/tmp` is stored.
#[derive(Clone, Copy, PartialEq)]
enum TmpLocation {
    /// In the overlay, like the rest of the root.
    Overlay,
    /// Directly on the scratch disk, which is faster.
    ScratchDisk,
}

/// Builds the root and makes it the agent's. `write_boot_files` runs chrooted into it, and writes this boot's files.
pub fn build_and_enter(
    setup: &Setup,
    write_boot_files: impl FnOnce() -> Result<(), BootError>,
) -> Result<(), BootError> {
    let tmp_holds_kept_home = setup.is_kept && Path::new(&setup.user.home).starts_with("/tmp");
    let tmp =
        if tmp_holds_kept_home || base_layer_uses_tmp() { TmpLocation::Overlay } else { TmpLocation::ScratchDisk };

    let options = if setup.is_kept { KEPT_DISK_OPTIONS } else { "redirect_dir=on" };
    mount_overlay(BASE_LAYER, SCRATCH_MOUNT, &format!("{options},volatile"), tmp)?;
    in_chroot(NEW_ROOT, || {
        create_temp_folder("/tmp")?;
        create_temp_folder("/var/tmp")?;
        write_boot_files()
    })?;
    if setup.is_kept {
        mount::unmount(NEW_ROOT, UnmountFlags::DETACH).context("unmount this boot's layer")?;
        remove_from_kept_layer("/run");
        remove_from_kept_layer(WORKSPACE);
        if !tmp_holds_kept_home {
            remove_from_kept_layer("/tmp");
        }
        mount_overlay(&format!("{SCRATCH_MOUNT}/upper:{BASE_LAYER}"), KEPT_MOUNT, options, tmp)?;
    }

    // The new root is moved over the old one, because a process that is only chrooted cannot create user namespaces.
    std::env::set_current_dir(NEW_ROOT).context("enter the new root")?;
    mount::mount_move(".", "/").context("move the new root")?;
    chroot(".").context("enter the new root")
}

/// Whether the base layer's `/tmp` holds anything or is a symlink. A mount at `/tmp` would hide that.
fn base_layer_uses_tmp() -> bool {
    let tmp = Path::new(BASE_LAYER).join("tmp");
    tmp.read_dir().is_ok_and(|mut entries| entries.next().is_some()) || tmp.is_symlink()
}

/// Discards what earlier sessions left at `guest_path` on the kept disk.
fn remove_from_kept_layer(guest_path: &str) {
    let path = format!("{KEPT_MOUNT}/upper{guest_path}");
    // Usually there is nothing to remove.
    fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).ok();
}

/// Mounts an overlay at [`NEW_ROOT`], with its upper layer on the disk that is mounted at `disk`.
fn mount_overlay(lower: &str, disk: &str, options: &str, tmp: TmpLocation) -> Result<(), BootError> {
    let upper = format!("{disk}/upper");
    let work = format!("{disk}/work");
    for folder in [&upper, &work] {
        fs::create_dir_all(folder).context(format_args!("write to {disk}"))?;
    }
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},{options}");
    mount_file_system("overlay", "root", NEW_ROOT, &options)?;
    if tmp == TmpLocation::ScratchDisk {
        let scratch_tmp = format!("{SCRATCH_MOUNT}/tmp");
        for folder in [scratch_tmp.as_str(), NEW_TMP] {
            fs::create_dir_all(folder).context("make /tmp")?;
        }
        mount::mount_bind(scratch_tmp, NEW_TMP).context("mount /tmp")?;
    }
    Ok(())
}

/// Runs `work` chrooted into `root`, where an image's symlinks resolve correctly, and then returns to the RAM disk.
fn in_chroot(root: &str, work: impl FnOnce() -> Result<(), BootError>) -> Result<(), BootError> {
    let ram_disk = File::open("/").context("open the RAM disk")?;
    chroot(root).context("enter the new root")?;
    work()?;
    fchdir(ram_disk.as_fd()).and_then(|()| chroot(".")).context("return to the RAM disk")
}

/// Makes `folder` exist, world-writable and sticky. A dangling symlink in its place is replaced.
fn create_temp_folder(folder: &str) -> Result<(), BootError> {
    let create = || -> io::Result<()> {
        if Path::new(folder).is_symlink() && !Path::new(folder).exists() {
            fs::remove_file(folder)?;
        }
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o1777))
    };
    create().context(format_args!("make {folder}"))
}
