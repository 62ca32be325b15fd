//! vmtool's own JSON-RPC errors, and the kinds by which a client decides what to do about one.

use std::io;

use jsonrpsee::types::{ErrorCode, ErrorObjectOwned};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The code of every error that JSON-RPC itself does not define.
const FAILURE: i32 = -32000;

/// What kind of failure an error is. Later releases may add kinds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The VM stopped during the call, which may have run in part. The next call starts a new VM, so it can be retried.
    VmStopped,
    /// No VM could be started, so nothing was run. A retry works once the cause in the message has been fixed.
    StartFailed,
    /// A probe got out of the VM. The session refuses every further call, and the client should stop.
    SandboxLeak,
    /// The session has ended, and takes no more calls.
    SessionEnded,
    /// The request is malformed, is too large, or has an invalid value. Repeating it unchanged fails again.
    InvalidRequest,
    /// A file, a folder, a call or a fork does not exist.
    NotFound,
    /// The file's permissions, the guard or the policy forbid the operation.
    PermissionDenied,
    /// The path names a folder, where a file is needed.
    IsAFolder,
    /// The path, or a part of it, is not a folder.
    NotAFolder,
    /// Something of that name exists already.
    AlreadyExists,
    /// The disk is full.
    NoSpace,
    /// The guest has no account of that name.
    UnknownUser,
    /// The operation was cancelled, and may have been done in part.
    Aborted,
    /// Any other failure. The session goes on.
    #[serde(other)]
    Other,
}

/// Returns the kind for the failure of a system call on a file.
pub fn kind_of_io(error: &io::Error) -> ErrorKind {
    match error.kind() {
        io::ErrorKind::NotFound => ErrorKind::NotFound,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorKind::PermissionDenied,
        io::ErrorKind::IsADirectory => ErrorKind::IsAFolder,
        io::ErrorKind::NotADirectory => ErrorKind::NotAFolder,
        io::ErrorKind::AlreadyExists | io::ErrorKind::DirectoryNotEmpty => ErrorKind::AlreadyExists,
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::NoSpace,
        _ => ErrorKind::Other,
    }
}

/// Returns `kind` if the guest may claim it. Only the host can say that the session has failed.
pub fn kind_from_guest(kind: ErrorKind) -> ErrorKind {
    match kind {
        ErrorKind::VmStopped | ErrorKind::StartFailed | ErrorKind::SandboxLeak | ErrorKind::SessionEnded => {
            ErrorKind::Other
        }
        kind => kind,
    }
}

/// Returns a JSON-RPC error of the given kind.
pub fn failure(kind: ErrorKind, message: impl Into<String>) -> ErrorObjectOwned {
    ErrorObjectOwned::owned(FAILURE, message, Some(json!({"kind": kind})))
}

/// Returns the kind of a JSON-RPC error object, which may come from a release that names none.
pub fn kind_of(error: &Value) -> ErrorKind {
    let code = error["code"].as_i64().and_then(|code| i32::try_from(code).ok());
    match code.map(ErrorCode::from) {
        Some(
            ErrorCode::ParseError | ErrorCode::InvalidRequest | ErrorCode::MethodNotFound | ErrorCode::InvalidParams,
        ) => ErrorKind::InvalidRequest,
        _ => ErrorKind::deserialize(&error["data"]["kind"]).unwrap_or(ErrorKind::Other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_survives_the_wire() {
        let error = json!(failure(ErrorKind::SandboxLeak, "why"));
        assert_eq!(error, json!({"code": -32000, "message": "why", "data": {"kind": "sandbox-leak"}}));
        assert_eq!(kind_of(&error), ErrorKind::SandboxLeak);
    }

    #[test]
    fn a_missing_or_unknown_kind_is_other() {
        assert_eq!(kind_of(&json!({"code": -32000, "message": ""})), ErrorKind::Other);
        assert_eq!(kind_of(&json!({"code": -32000, "data": {"kind": "of-a-later-release"}})), ErrorKind::Other);
    }

    #[test]
    fn the_standard_errors_are_invalid_requests() {
        assert_eq!(kind_of(&json!({"code": -32602, "data": "missing field"})), ErrorKind::InvalidRequest);
    }
}
