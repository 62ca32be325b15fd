//! The guest's root: the host's tools or an image, under a writable overlay.
//!
//! What each boot writes goes to the scratch disk. With a kept disk that becomes a middle layer, so that nothing of one
//! session's set-up is left for the next, and what commands have changed stays on top of it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::mount::{self, UnmountFlags};
use rustix::process::{chroot, fchdir};
use vmtool_protocol::setup::{Setup, WORKSPACE};

use super::disks::{BASE, KEPT, SCRATCH};
use super::mounts::mount_new;
use super::{BootError, Step};

const NEW: &str = "/new";
const NEW_TMP: &str = "/new/tmp";
/// Only without these may the layers below differ from one mount to the next.
const FOR_KEEPING: &str = "redirect_dir=off,index=off,metacopy=off,xino=off";

/// Builds the root and makes it ours. `furnish` runs inside it, and writes this boot's files.
pub fn enter(setup: &Setup, furnish: impl FnOnce() -> Result<(), BootError>) -> Result<(), BootError> {
    let holds_home = setup.is_kept && Path::new(&setup.user.home).starts_with("/tmp");
    let holds_tools = Path::new(BASE).join("tmp").read_dir().is_ok_and(|mut entries| entries.next().is_some());
    // The overlay costs time, and /tmp needs it only for those.
    let has_plain_tmp = !holds_home && !holds_tools && !Path::new(BASE).join("tmp").is_symlink();

    let options = if setup.is_kept { FOR_KEEPING } else { "redirect_dir=on" };
    mount_overlay(BASE, SCRATCH, &format!("{options},volatile"), has_plain_tmp)?;
    inside(NEW, || ["/tmp", "/var/tmp"].into_iter().try_for_each(make_public).and_then(|()| furnish()))?;
    if setup.is_kept {
        mount::unmount(NEW, UnmountFlags::DETACH).step("close this boot's layer")?;
        for fleeting in ["/run", WORKSPACE].into_iter().chain((!holds_home).then_some("/tmp")) {
            let path = format!("{KEPT}/upper{fleeting}");
            fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).ok();
        }
        mount_overlay(&format!("{SCRATCH}/upper:{BASE}"), KEPT, options, has_plain_tmp)?;
    }

    // Moved over the old root and not merely entered, since a chrooted process cannot make user namespaces.
    std::env::set_current_dir(NEW).step("enter the new root")?;
    mount::mount_move(".", "/").step("move the new root")?;
    chroot(".").step("enter the new root")?;
    mount_kernel_folders()
}

fn mount_overlay(lower: &str, disk: &str, options: &str, has_plain_tmp: bool) -> Result<(), BootError> {
    let [upper, work] = ["upper", "work"].map(|name| format!("{disk}/{name}"));
    [&upper, &work].into_iter().try_for_each(fs::create_dir_all).step(format_args!("write to {disk}"))?;
    mount_new("overlay", "root", NEW, &format!("lowerdir={lower},upperdir={upper},workdir={work},{options}"))?;
    if has_plain_tmp {
        let plain = format!("{SCRATCH}/tmp");
        [&*plain, NEW_TMP].into_iter().try_for_each(fs::create_dir_all).step("make /tmp")?;
        mount::mount_bind(plain, NEW_TMP).step("mount /tmp")?;
    }
    Ok(())
}

/// An image's symlinks lead where they should only from there.
fn inside(root: &str, work: impl FnOnce() -> Result<(), BootError>) -> Result<(), BootError> {
    let outside = File::open("/").step("open the RAM disk")?;
    chroot(root).step("enter the new root")?;
    work()?;
    fchdir(outside.as_fd()).and_then(|()| chroot(".")).step("return to the RAM disk")
}

fn make_public(folder: &str) -> Result<(), BootError> {
    let make = || {
        if Path::new(folder).is_symlink() && !Path::new(folder).exists() {
            fs::remove_file(folder)?;
        }
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o1777))?;
        io::Result::Ok(())
    };
    make().step(format_args!("make {folder}"))
}

fn mount_kernel_folders() -> Result<(), BootError> {
    mount_new("sysfs", "sys", "/sys", "")?;
    mount_new("proc", "proc", "/proc", "")?;
    mount_new("devtmpfs", "dev", "/dev", "")?;
    mount_new("devpts", "pts", "/dev/pts", "mode=620,ptmxmode=666")?;
    mount_new("tmpfs", "shm", "/dev/shm", "mode=1777")?;
    // Without this option, which is new in Linux 6.0, each command's start waits out a grace period.
    mount_new("cgroup2", "cgroup", "/sys/fs/cgroup", "favordynmods")
        .or_else(|_| mount_new("cgroup2", "cgroup", "/sys/fs/cgroup", ""))?;
    for (name, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(format!("/proc/self/{target}"), format!("/dev/{name}")).step(format_args!("make /dev/{name}"))?;
    }
    Ok(())
}
