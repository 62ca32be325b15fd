//! Why a session could not run a call.

use vmtool_protocol::error::ErrorKind;

use crate::lifecycle::AcquireError;
use crate::network::NetworkError;
use crate::plan::guest_dirs::GuestDirError;
use crate::probes::ProbeError;
use crate::vm::{BootError, VmError};

/// Why a session could not carry out a request.
#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error(transparent)]
    Boot(#[from] BootError),
    #[error(transparent)]
    Vm(#[from] VmError),
    #[error(transparent)]
    Probe(#[from] ProbeError),
    #[error(transparent)]
    Network(#[from] NetworkError),
    #[error(transparent)]
    GuestDir(#[from] GuestDirError),
    #[error(
        "the sandbox leaks: the VM could {0}. It was destroyed, and this session runs nothing more. See 'vmtool status --check', and report this as a bug"
    )]
    Leak(String),
    #[error("cannot approve {0:?}; name a file or folder in the workspace or a mount, without `..`")]
    BadApproval(String),
    #[error("cannot open {0:?} in that way, since the file has changed; ask again to see what is possible now")]
    CannotOpenSecret(String),
    #[error("{0}")]
    BadTimeout(&'static str),
    /// An operation on a file has failed. The text includes the call's notes.
    #[error("{1}")]
    File(ErrorKind, String),
}

impl SessionError {
    /// Returns the kind that clients get with the JSON-RPC error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Vm(error) | Self::Probe(ProbeError::Vm(error)) => error.kind(),
            Self::Boot(_) | Self::Probe(ProbeError::Plant(_)) | Self::GuestDir(_) => ErrorKind::StartFailed,
            Self::Leak(_) => ErrorKind::SandboxLeak,
            Self::Network(NetworkError::Malformed(..) | NetworkError::NeedsTlsInspection(_))
            | Self::BadApproval(_)
            | Self::CannotOpenSecret(_)
            | Self::BadTimeout(_) => ErrorKind::InvalidRequest,
            Self::File(kind, _) => *kind,
            Self::Network(_) => ErrorKind::Other,
        }
    }
}

impl From<AcquireError<Self>> for SessionError {
    fn from(error: AcquireError<Self>) -> Self {
        match error {
            AcquireError::Driver(error) => error,
            AcquireError::Leak(attempts) => Self::Leak(attempts),
            AcquireError::SessionEnded => VmError::SessionEnded.into(),
        }
    }
}
