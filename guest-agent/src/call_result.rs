//! Describes the result of a call for the trace log.

use vmtool_protocol::files::{FileFailure, FileResult};
use vmtool_protocol::guest::{ExitReason, Finished};
use vmtool_protocol::tool::ToolResult;

/// The facts of a call's result that may be traced.
pub trait CallResult {
    /// Returns the exit code, if the call ran a command that exited.
    fn exit_code(&self) -> Option<u8>;
    /// Returns one word for how the call ended.
    fn outcome(&self) -> &'static str;
}

impl CallResult for ToolResult {
    fn exit_code(&self) -> Option<u8> {
        self.exit_code
    }

    fn outcome(&self) -> &'static str {
        if self.timed_out {
            "timeout"
        } else if self.is_error {
            "error"
        } else {
            "ok"
        }
    }
}

impl CallResult for Result<FileResult, FileFailure> {
    fn exit_code(&self) -> Option<u8> {
        None
    }

    fn outcome(&self) -> &'static str {
        if self.is_ok() { "ok" } else { "error" }
    }
}

impl CallResult for ExitReason {
    fn exit_code(&self) -> Option<u8> {
        ExitReason::exit_code(*self)
    }

    fn outcome(&self) -> &'static str {
        match self {
            ExitReason::Exited(0) => "ok",
            ExitReason::Exited(_) => "error",
            ExitReason::TimedOut => "timeout",
            ExitReason::Aborted => "aborted",
        }
    }
}

impl<T: CallResult> CallResult for Finished<T> {
    fn exit_code(&self) -> Option<u8> {
        self.result.exit_code()
    }

    fn outcome(&self) -> &'static str {
        self.result.outcome()
    }
}
