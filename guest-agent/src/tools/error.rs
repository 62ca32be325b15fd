//! The errors of the tools. They are worded like Node's, because Pi shows Node's errors to the model unchanged.

use std::io;
use std::path::Path;

use super::javascript;

/// Why a tool failed. Its message is the whole text of the result.
#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error("Operation aborted")]
    Aborted,
    #[error("{0}")]
    Message(String),
}

impl ToolError {
    /// Describes a failed system call on a descriptor, as in `EIO: i/o error, read`.
    pub fn syscall(error: &io::Error, call: &str) -> Self {
        let (code, description) = describe(error);
        Self::Message(format!("{code}: {description}, {call}"))
    }

    /// Describes a failed system call on a path, as in `EIO: i/o error, open '/a'`.
    pub fn syscall_on_path(error: &io::Error, call: &str, path: &Path) -> Self {
        Self::Message(format!("{} '{}'", Self::syscall(error, call), path.display()))
    }

    pub fn path_not_found(path: &Path) -> Self {
        Self::Message(format!("Path not found: {}", path.display()))
    }
}

/// Fails as Node does if `path` contains a NUL byte, which no system call can take.
pub fn reject_nul_in_path(path: &Path) -> Result<(), ToolError> {
    reject_nul("path", "a string, Uint8Array, or URL", &path.to_string_lossy())
}

/// Fails as Node's `spawn` does if `argument` contains a NUL byte. Pi would pass it to rg or fd as `args[position]`.
pub fn reject_nul_in_argument(position: usize, argument: &str) -> Result<(), ToolError> {
    reject_nul(&format!("args[{position}]"), "a string", argument)
}

fn reject_nul(name: &str, expected: &str, value: &str) -> Result<(), ToolError> {
    const MAX_QUOTED_UNITS: usize = 128;
    if !value.contains('\0') {
        return Ok(());
    }
    let quoted = javascript::quote(value);
    let shown = javascript::truncate_utf16(&quoted, MAX_QUOTED_UNITS);
    let ellipsis = if shown.len() < quoted.len() { "..." } else { "" };
    Err(ToolError::Message(format!(
        "The argument '{name}' must be {expected} without null bytes. Received {shown}{ellipsis}"
    )))
}

/// Whether `access` would have failed with the same error as an `open` did.
///
/// Pi calls `access` first, and its message names the call that failed. The tools skip that call and infer its result.
pub fn is_access_error(error: &io::Error) -> bool {
    use libc::{EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, EPERM, EROFS};
    matches!(error.raw_os_error(), Some(EACCES | ELOOP | ENAMETOOLONG | ENOENT | ENOTDIR | EPERM | EROFS))
}

/// Returns libuv's name for an error, such as `ENOENT`.
pub fn errno_name(error: &io::Error) -> &'static str {
    describe(error).0
}

/// Returns libuv's name and description of an error.
fn describe(error: &io::Error) -> (&'static str, &'static str) {
    match error.raw_os_error().unwrap_or_default() {
        libc::EACCES => ("EACCES", "permission denied"),
        libc::EAGAIN => ("EAGAIN", "resource temporarily unavailable"),
        libc::EBADF => ("EBADF", "bad file descriptor"),
        libc::EBUSY => ("EBUSY", "resource busy or locked"),
        libc::EDQUOT => ("EDQUOT", "disk quota exceeded"),
        libc::EEXIST => ("EEXIST", "file already exists"),
        libc::EFBIG => ("EFBIG", "file too large"),
        libc::EILSEQ => ("EILSEQ", "illegal byte sequence"),
        libc::EINVAL => ("EINVAL", "invalid argument"),
        libc::EIO => ("EIO", "i/o error"),
        libc::EISDIR => ("EISDIR", "illegal operation on a directory"),
        libc::ELOOP => ("ELOOP", "too many symbolic links encountered"),
        libc::EMFILE => ("EMFILE", "too many open files"),
        libc::EMLINK => ("EMLINK", "too many links"),
        libc::ENAMETOOLONG => ("ENAMETOOLONG", "name too long"),
        libc::ENFILE => ("ENFILE", "file table overflow"),
        libc::ENODEV => ("ENODEV", "no such device"),
        libc::ENOENT => ("ENOENT", "no such file or directory"),
        libc::ENOMEM => ("ENOMEM", "not enough memory"),
        libc::ENOSPC => ("ENOSPC", "no space left on device"),
        libc::ENOSYS => ("ENOSYS", "function not implemented"),
        libc::ENOTDIR => ("ENOTDIR", "not a directory"),
        libc::ENOTSUP => ("ENOTSUP", "operation not supported on socket"),
        libc::ENXIO => ("ENXIO", "no such device or address"),
        libc::EOVERFLOW => ("EOVERFLOW", "value too large for defined data type"),
        libc::EPERM => ("EPERM", "operation not permitted"),
        libc::EPIPE => ("EPIPE", "broken pipe"),
        libc::EROFS => ("EROFS", "read-only file system"),
        libc::ESPIPE => ("ESPIPE", "invalid seek"),
        libc::ESTALE => ("ESTALE", "stale file handle"),
        libc::ETXTBSY => ("ETXTBSY", "text file is busy"),
        _ => ("UNKNOWN", "unknown error"),
    }
}
