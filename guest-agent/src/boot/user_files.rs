//! Writes the guest's accounts, its basic files in `/etc`, the home folder, and the files that the set-up supplies.

use std::os::unix::fs::{DirBuilderExt, chown, symlink};
use std::path::Path;
use std::{fs, io};

use vmtool_protocol::setup::{Setup, User};

use super::error::{BootContext, BootError};

pub const HOST_NAME: &str = "vmtool";

/// Writes all of these files. It must run inside the new root.
pub fn create(setup: &Setup) -> Result<(), BootError> {
    let user = &setup.user;
    fs::create_dir_all("/etc").context("make /etc")?;
    for (path, content) in [
        ("/etc/passwd", merge_with_existing("/etc/passwd", &passwd_entries(user))),
        ("/etc/group", merge_with_existing("/etc/group", &group_entries(user))),
        ("/etc/hostname", format!("{HOST_NAME}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".to_owned()),
    ] {
        replace_file(path, content)?;
    }
    // The file may be absent. After any other error, creating the link fails.
    fs::remove_file("/etc/mtab").ok();
    symlink("/proc/self/mounts", "/etc/mtab").context("make /etc/mtab")?;

    create_user_folder(Path::new(&user.home), user).context("make the home folder")?;
    if setup.has_image {
        // The folder may already exist, as the home of one of the image's accounts.
        chown(&user.home, Some(user.uid), Some(user.gid)).context("take over the home folder")?;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create("/root").context("make /root")?;
    for (path, content) in &setup.files {
        create_user_parent(path, user).context(format_args!("make the folder of {path}"))?;
        replace_file(path, &content.0)?;
        chown(path, Some(user.uid), Some(user.gid)).context(format_args!("give {path} to the user"))?;
    }
    Ok(())
}

/// Returns the lines of `/etc/passwd` for root, the user and nobody.
fn passwd_entries(User { name, uid, gid, home, .. }: &User) -> String {
    let shell = crate::process::find_shell();
    let root_home = if *uid == 0 { home } else { "/root" };
    let mut entries = format!("root:x:0:0:root:{root_home}:{shell}\n");
    if *uid != 0 {
        entries += &format!("{name}:x:{uid}:{gid}::{home}:{shell}\n");
    }
    entries + "nobody:x:65534:65534::/nonexistent:/bin/false\n"
}

/// Returns the lines of `/etc/group` for root, each of the user's groups and nogroup.
fn group_entries(User { name, gid, groups, .. }: &User) -> String {
    let mut entries = "root:x:0:\n".to_owned();
    if *gid != 0 {
        entries += &format!("{name}:x:{gid}:\n");
    }
    for other_gid in groups {
        if *other_gid != 0 && other_gid != gid {
            entries += &format!("group{other_gid}:x:{other_gid}:{name}\n");
        }
    }
    entries + "nogroup:x:65534:\n"
}

/// Returns `new_entries`, followed by the entries that an image has in the file at `path` under other names.
///
/// The new entries come first, so an id that appears in both resolves to the new name.
fn merge_with_existing(path: &str, new_entries: &str) -> String {
    let existing = fs::read_to_string(path).unwrap_or_default();
    let has_unused_name = |line: &&str| new_entries.lines().all(|new| new.split(':').next() != line.split(':').next());
    new_entries.lines().chain(existing.lines().filter(has_unused_name)).flat_map(|line| [line, "\n"]).collect()
}

/// Writes a new file at `path`, after removing the old one.
///
/// An image may have a symlink there, to a file that only its own init system would create.
pub fn replace_file(path: &str, content: impl AsRef<[u8]>) -> Result<(), BootError> {
    // The file may be absent.
    fs::remove_file(path).ok();
    fs::write(path, content).context(format_args!("write {path}"))
}

/// Creates a folder and its missing parents, and gives those that it created to the user.
pub fn create_user_folder(folder: &Path, user: &User) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        chown(folder, Some(user.uid), Some(user.gid))?;
    }
    Ok(())
}

/// Like [`create_user_folder`], for the folder that holds `path`.
pub fn create_user_parent(path: &str, user: &User) -> io::Result<()> {
    create_user_folder(Path::new(path).parent().unwrap_or(Path::new("/")), user)
}
