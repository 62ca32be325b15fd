//! Validates the file names that the guest sends.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::io::Errno;

use crate::Result;

const MAX_LENGTH: usize = 255;

/// One path component. It is never empty, `.` or `..` and has no slash, so it cannot climb or skip a level.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Name(Arc<OsStr>);

impl Name {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_LENGTH {
            return Err(Errno::NAMETOOLONG);
        }
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') || bytes.contains(&0) {
            return Err(Errno::INVAL);
        }
        Ok(Self(OsStr::from_bytes(bytes).into()))
    }

    pub fn as_os_str(&self) -> &OsStr {
        &self.0
    }
}
