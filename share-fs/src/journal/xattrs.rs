//! Saves and restores a file's extended attributes, which include its access control lists.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use super::record::{Text, Xattrs};

/// Linux's limit for one value, and for the list of names.
const MAX_SIZE: usize = 64 << 10;
/// For all values of a file together, which keeps a record within a line.
const MAX_TOTAL: usize = 2 << 20;
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];

/// `None` if they cannot all be read.
pub fn read(file: &File) -> Option<Xattrs> {
    // Most files have none, and need no large buffers.
    if fs::flistxattr(file, &mut [0_u8; 1]) == Ok(0) {
        return Some(Vec::new());
    }
    let (mut names, mut value, mut total) = (vec![0_u8; MAX_SIZE], vec![0_u8; MAX_SIZE], 0);
    let length = fs::flistxattr(file, &mut names[..]).ok()?;
    let text = |bytes: &[u8]| Text(OsStr::from_bytes(bytes).into());
    let read_one = |name: &[u8]| {
        let length = fs::fgetxattr(file, name, &mut value[..]).ok()?;
        total += length;
        (total <= MAX_TOTAL).then(|| (text(name), text(&value[..length])))
    };
    names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read_one).collect()
}

/// For a file that has just been made. Attributes that take privileges to set are left out.
pub fn restore(file: &File, xattrs: &Xattrs) -> io::Result<()> {
    // The new file may have inherited these from its folder.
    ACLS.iter().for_each(|name| fs::fremovexattr(file, *name).unwrap_or_default());
    // An ACL can take away the right to set the others, so it comes last.
    let (acls, others): (Vec<_>, Vec<_>) = xattrs.iter().partition(|(name, _)| ACLS.iter().any(|acl| name.0 == **acl));
    for (Text(name), Text(value)) in others.into_iter().chain(acls) {
        // A VMM in the guest's hands must not get root's undo to grant file capabilities.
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
