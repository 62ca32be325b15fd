//! Writes the guest's basic files in `/etc`, the home folder, and the files that the set-up supplies.

use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown, symlink};
use std::path::Path;
use std::{fs, io};

use vmtool_protocol::setup::{Setup, SystemFile, User};

use super::error::{BootContext, BootError};

pub const HOST_NAME: &str = "vmtool";

/// Writes all of these files. It must run inside the new root.
pub fn create(setup: &Setup) -> Result<(), BootError> {
    let user = &setup.user;
    fs::create_dir_all("/etc").context("make /etc")?;
    for (path, content) in [
        ("/etc/hostname", format!("{HOST_NAME}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".to_owned()),
    ] {
        replace_file(path, content)?;
    }
    for SystemFile { path, content, mode } in &setup.system_files {
        replace_file_with_mode(path, content, *mode)?;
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

/// Writes a new file at `path`, after removing the old one.
///
/// An image may have a symlink there, to a file that only its own init system would create.
pub fn replace_file(path: &str, content: impl AsRef<[u8]>) -> Result<(), BootError> {
    // The file may be absent.
    fs::remove_file(path).ok();
    fs::write(path, content).context(format_args!("write {path}"))
}

/// Like [`replace_file`], for a file with the permissions `mode`. Its folder is created if that is missing.
pub fn replace_file_with_mode(path: &str, content: &str, mode: u32) -> Result<(), BootError> {
    let write = || {
        fs::create_dir_all(Path::new(path).parent().unwrap_or(Path::new("/")))?;
        // The file may be absent.
        fs::remove_file(path).ok();
        fs::File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(content.as_bytes())
    };
    write().context(format_args!("write {path}"))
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
