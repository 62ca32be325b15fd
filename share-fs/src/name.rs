//! One path component. Every name from the guest passes through here, so none can climb or skip a level.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::io::Errno;

use crate::Result;

const MAX_LENGTH: usize = 255;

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
