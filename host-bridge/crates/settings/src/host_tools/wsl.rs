//! Recognises Windows drives, whose folders WSL puts on `PATH`.
//!
//! They are not shared, because their permission bits do not tell what is private, and they hold no program that the
//! guest could run.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Returns the mount points of WSL's drives, given the text of `/proc/self/mounts`.
pub(super) fn drives(mounts: &str) -> Vec<PathBuf> {
    let drive = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [source, mount_point, fs_type, options, ..]
            if source.starts_with("drvfs") || fs_type == "drvfs" || options.contains("aname=drvfs") =>
        {
            Some(mount_point.replace("\\040", " ").into())
        }
        _ => None,
    };
    mounts.lines().filter_map(drive).collect()
}

/// Whether `folder` is on one of `drives`, or looks like a folder on a Windows drive.
///
/// A drive that was passed into a container or a VM has another kind of mount. It can still be recognised, by a path
/// such as `/mnt/c` and the mode 777.
pub(super) fn is_on_windows_drive(folder: &Path, drives: &[PathBuf]) -> bool {
    let is_drive_letter = |top: &Path| {
        top.parent().is_some_and(|parent| parent.ends_with("mnt"))
            && top.file_name().is_some_and(|name| name.len() == 1)
    };
    let is_open_to_all = || folder.metadata().is_ok_and(|stat| stat.permissions().mode() & 0o777 == 0o777);
    drives.iter().any(|drive| folder.starts_with(drive))
        || (folder.ancestors().any(is_drive_letter) && is_open_to_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drives_are_found_wherever_and_however_they_are_mounted() {
        let mounts = "/dev/sdc / ext4 rw 0 0\n\
            C:\\134 /c 9p rw,noatime,aname=drvfs;path=C:\\;uid=1000;metadata;umask=22,trans=fd 0 0\n\
            drvfsaD0 /win\\040d virtiofs rw,relatime 0 0\n\
            tools /opt/tools 9p rw,trans=virtio 0 0\n";
        assert_eq!(drives(mounts), ["/c", "/win d"].map(PathBuf::from));
        assert!(is_on_windows_drive("/c/Users/ada/bin".as_ref(), &drives(mounts)));
    }
}
