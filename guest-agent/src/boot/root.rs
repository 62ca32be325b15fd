//! The guest's file systems: the host's tools under a writable overlay on the scratch disk, and the shares on top.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use rustix::mount::{self, MountFlags};
use vmtool_protocol::setup::{MOUNTS_TAG, ROOT_TAG, SHARES, Setup};

use super::user_files::make_folder;
use super::{BootError, Step};

/// As large as the largest request, so that a sequential read takes few of them.
const READ_AHEAD_KIB: &str = "1024";

fn mount_new(kind: &str, source: &str, at: &str, options: &CStr) -> Result<(), BootError> {
    let mounted =
        fs::create_dir_all(at).and_then(|()| Ok(mount::mount(source, at, kind, MountFlags::NOATIME, options)?));
    mounted.step(format_args!("mount {source} at {at}"))
}

fn make_public(folder: &str) -> Result<(), BootError> {
    fs::create_dir_all(folder)
        .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o1777)))
        .step(format_args!("make {folder}"))
}

/// Builds the root and makes it ours.
pub fn enter() -> Result<(), BootError> {
    mount_new("devtmpfs", "dev", "/dev", c"")?;
    // The disk is new and sparse, so its inode tables are zero already, and it never has to survive a crash.
    mount_new("ext4", "/dev/vda", "/scratch", c"noinit_itable,nobarrier,no_prefetch_block_bitmaps")?;
    mount_new("virtiofs", ROOT_TAG, "/tools", c"")?;
    for folder in ["/scratch/upper", "/scratch/work"] {
        fs::create_dir(folder).step(format_args!("make {folder}"))?;
    }
    let layers = c"lowerdir=/tools/0,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on,volatile";
    mount_new("overlay", "root", "/new", layers)?;

    make_public("/new/var/tmp")?;
    make_public("/new/tmp")?;
    // The overlay costs time, and /tmp needs it only if a toolchain lies there.
    if !Path::new("/tools/0/tmp").exists() {
        make_public("/scratch/tmp")?;
        mount::mount_bind("/scratch/tmp", "/new/tmp").step("mount /tmp")?;
    }
    mount_new("sysfs", "sys", "/new/sys", c"")?;
    raise_read_ahead("/new/sys", "/tools")?;

    // Moved over the old root and not merely entered, since a chrooted process cannot make user namespaces.
    std::env::set_current_dir("/new").step("enter the new root")?;
    mount::mount_move(".", "/").step("move the new root")?;
    rustix::process::chroot(".").step("enter the new root")?;

    mount_new("proc", "proc", "/proc", c"")?;
    mount_new("devtmpfs", "dev", "/dev", c"")?;
    mount_new("devpts", "pts", "/dev/pts", c"mode=620,ptmxmode=666")?;
    mount_new("tmpfs", "shm", "/dev/shm", c"mode=1777")?;
    // Without this option, which is new in Linux 6.0, each command's start waits out a grace period.
    mount_new("cgroup2", "cgroup", "/sys/fs/cgroup", c"favordynmods")
        .or_else(|_| mount_new("cgroup2", "cgroup", "/sys/fs/cgroup", c""))?;
    for (name, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(format!("/proc/self/{target}"), format!("/dev/{name}")).step(format_args!("make /dev/{name}"))?;
    }
    Ok(())
}

fn raise_read_ahead(sysfs: &str, mounted: &str) -> Result<(), BootError> {
    let minor = rustix::fs::minor(fs::metadata(mounted).step(format_args!("reach {mounted}"))?.dev());
    fs::write(format!("{sysfs}/class/bdi/0:{minor}/read_ahead_kb"), READ_AHEAD_KIB).step("set the read-ahead")
}

pub fn mount_shares(setup: &Setup) -> Result<(), BootError> {
    mount_new("virtiofs", MOUNTS_TAG, SHARES, c"")?;
    raise_read_ahead("/sys", SHARES)?;
    let make_link = |link: &str, target: &str| {
        let parent = Path::new(link).parent().unwrap_or(Path::new("/"));
        make_folder(parent, &setup.user)
            .and_then(|()| symlink(target, link))
            .step(format_args!("link {link} to {target}"))
    };
    for wanted in &setup.mounts {
        let (share, at) = (format!("{SHARES}/{}", wanted.share), wanted.at.as_str());
        if let Some(file) = &wanted.file {
            // A mount of the file itself would come loose when an editor replaces it on the host.
            fs::remove_file(at).ok();
            make_link(at, &format!("{share}/{file}"))?;
            continue;
        }
        make_folder(Path::new(at), &setup.user).step(format_args!("make the mount point {at}"))?;
        mount::mount_bind(&share, at).step(format_args!("mount {at}"))?;
        if !wanted.writable {
            mount::mount_remount(at, MountFlags::BIND | MountFlags::RDONLY, c"")
                .step(format_args!("make {at} read-only"))?;
        }
    }
    // A link that exists already came with a share, and leads to the same place.
    setup
        .links
        .iter()
        .filter(|(link, _)| fs::symlink_metadata(link).is_err())
        .try_for_each(|(link, target)| make_link(link, target))
}
