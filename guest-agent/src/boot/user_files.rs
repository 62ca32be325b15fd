//! The guest's own accounts, home folder and small files.

use std::os::unix::fs::{DirBuilderExt, chown, symlink};
use std::path::Path;
use std::{fs, io};

use vmtool_protocol::setup::{Setup, User};

use super::{BootError, HOST_NAME, Step};

pub fn create(setup: &Setup) -> Result<(), BootError> {
    let User { name, uid, gid, home, .. } = &setup.user;
    let shell = crate::process::shell();
    let root_home = if *uid == 0 { home } else { "/root" };
    let mut passwd = format!("root:x:0:0:root:{root_home}:{shell}\n");
    let mut group = "root:x:0:\n".to_owned();
    if *uid != 0 {
        passwd += &format!("{name}:x:{uid}:{gid}::{home}:{shell}\n");
    }
    if *gid != 0 {
        group += &format!("{name}:x:{gid}:\n");
    }
    for other in setup.user.groups.iter().filter(|other| ![0, *gid].contains(other)) {
        group += &format!("group{other}:x:{other}:{name}\n");
    }
    fs::create_dir_all("/etc").step("make /etc")?;
    for (file, content) in [
        ("/etc/passwd", with_accounts_of("/etc/passwd", passwd + "nobody:x:65534:65534::/nonexistent:/bin/false\n")),
        ("/etc/group", with_accounts_of("/etc/group", group + "nogroup:x:65534:\n")),
        ("/etc/hostname", format!("{HOST_NAME}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".to_owned()),
    ] {
        replace(file, content)?;
    }
    fs::remove_file("/etc/mtab").ok();
    symlink("/proc/self/mounts", "/etc/mtab").step("make /etc/mtab")?;

    make_folder(Path::new(home), &setup.user).step("make the home folder")?;
    if setup.has_image {
        // It may be that of one of the image's accounts.
        chown(home, Some(*uid), Some(*gid)).step("take over the home folder")?;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create("/root").step("make /root")?;
    for (path, content) in &setup.files {
        make_folder(Path::new(path).parent().unwrap_or(Path::new("/")), &setup.user)
            .step(format_args!("make the folder of {path}"))?;
        replace(path, &content.0)?;
        chown(path, Some(*uid), Some(*gid)).step(format_args!("give {path} to the user"))?;
    }
    Ok(())
}

/// An image may have a symlink there, to something that only its own init would make.
pub fn replace(path: &str, content: impl AsRef<[u8]>) -> Result<(), BootError> {
    fs::remove_file(path).ok();
    fs::write(path, content).step(format_args!("write {path}"))
}

/// Adds those of an image's accounts whose names are still free. Ours come first, and so name an id that both have.
fn with_accounts_of(file: &str, ours: String) -> String {
    let theirs = fs::read_to_string(file).unwrap_or_default();
    let is_free = |line: &&str| ours.lines().all(|own| own.split(':').next() != line.split(':').next());
    ours.lines().chain(theirs.lines().filter(is_free)).flat_map(|line| [line, "\n"]).collect()
}

/// Makes a folder and its missing parents, all owned by the user.
pub fn make_folder(folder: &Path, user: &User) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    missing.into_iter().rev().try_for_each(|folder| {
        fs::create_dir(folder)?;
        chown(folder, Some(user.uid), Some(user.gid))
    })
}
