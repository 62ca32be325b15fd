//! The error of the public Rust interface. Programs depend on all of it, so it may only grow.

pub use vmtool_protocol::error::ErrorKind;

/// The exit code for a failure of vmtool itself.
pub(crate) const OWN_FAILURE: u8 = 125;

/// vmtool could not do what was asked. The text names the cause and the cure, and [`kind`](Self::kind) tells a program
/// whether to try again.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Returns the kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
