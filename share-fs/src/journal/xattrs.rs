//! Saves and restores a file's extended attributes, which include its access control lists.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use super::record::{OsText, Xattrs};

/// Linux's limit for one value, and for the list of names.
const MAX_SIZE: usize = 64 << 10;
/// The limit for all values of a file together, which keeps a record within the longest line.
const MAX_TOTAL: usize = 2 << 20;
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];

/// Reads a file's extended attributes. Returns `None` if they cannot all be read.
pub fn read(file: &File) -> Option<Xattrs> {
    // Most files have none, and need no large buffers.
    if fs::flistxattr(file, &mut [0_u8; 1]) == Ok(0) {
        return Some(Vec::new());
    }
    let mut names = vec![0_u8; MAX_SIZE];
    let mut value = vec![0_u8; MAX_SIZE];
    let mut total = 0;
    let length = fs::flistxattr(file, &mut names[..]).ok()?;
    let text = |bytes: &[u8]| OsText(OsStr::from_bytes(bytes).into());
    let read_one = |name: &[u8]| {
        let length = fs::fgetxattr(file, name, &mut value[..]).ok()?;
        total += length;
        (total <= MAX_TOTAL).then(|| (text(name), text(&value[..length])))
    };
    names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read_one).collect()
}

/// Gives a newly created file the attributes `xattrs`. Those that take privileges to set are left out.
pub fn restore(file: &File, xattrs: &Xattrs) -> io::Result<()> {
    // The new file may have inherited ACLs from its folder. Usually it has none, and removing them fails.
    for name in ACLS {
        fs::fremovexattr(file, name).ok();
    }
    // An ACL can take away the right to set the others, so it comes last.
    let (acls, others): (Vec<_>, Vec<_>) = xattrs.iter().partition(|(name, _)| ACLS.iter().any(|acl| name.0 == **acl));
    for (OsText(name), OsText(value)) in others.into_iter().chain(acls) {
        // A compromised VMM must not be able to make root's undo grant file capabilities.
        if name.as_os_str() == "security.capability" {
            continue;
        }
        match fs::fsetxattr(file, name, value.as_os_str().as_bytes(), XattrFlags::empty()) {
            Ok(()) | Err(Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
