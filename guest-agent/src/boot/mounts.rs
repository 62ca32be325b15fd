//! What mounting any file system takes.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::mount::{self, MountFlags};

use super::{BootError, Step};

/// As large as the largest request, so that a sequential read takes few of them.
const READ_AHEAD_KIB: &str = "1024";

pub fn mount_new(kind: &str, source: &str, at: &str, options: &str) -> Result<(), BootError> {
    let mount = || {
        fs::create_dir_all(at)?;
        let flags = if kind == "erofs" { MountFlags::RDONLY } else { MountFlags::NOATIME };
        io::Result::Ok(mount::mount(source, at, kind, flags, &*CString::new(options)?)?)
    };
    mount().step(format_args!("mount {source} at {at}"))
}

pub fn mount_share(tag: &str, at: &str) -> Result<(), BootError> {
    mount_new("virtiofs", tag, at, "")?;
    let minor = rustix::fs::minor(fs::metadata(at).step(format_args!("reach {at}"))?.dev());
    fs::write(format!("/sys/class/bdi/0:{minor}/read_ahead_kb"), READ_AHEAD_KIB).step("set the read-ahead")
}
