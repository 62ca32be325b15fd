//! The error of a failed boot.

use std::fmt::Display;
use std::io;

/// Says what the boot could not do, and why.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct BootError {
    action: String,
    cause: io::Error,
}

/// Turns an I/O error into a [`BootError`].
pub trait BootContext<T> {
    /// Names the action that failed. `action` completes the phrase "cannot ...", as in `"set the host name"`.
    fn context(self, action: impl Display) -> Result<T, BootError>;
}

impl<T, E: Into<io::Error>> BootContext<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T, BootError> {
        self.map_err(|cause| BootError { action: action.to_string(), cause: cause.into() })
    }
}
