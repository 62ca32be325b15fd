//! The public Rust interface. Programs depend on all of it, so it may only grow.

mod files;
mod history;
mod process;
mod transfer;

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use base64::Engine;
use serde_json::{Value, json};
use vmtool_base::sync::lock;
use vmtool_protocol::tool::{self, Content, ToolCall};
use vmtool_settings::find_workspace;
use vmtool_settings::host_tools;

pub use files::Files;
pub use process::{Command, Exit, Output, Process, Stream};

use crate::client::Connection;
use crate::error::{Error, ErrorKind};

/// What a tool gives the model.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ToolResult {
    /// The output, followed by any notes from vmtool.
    pub text: String,
    /// Whether the tool failed, as for a missing file or a command's exit code other than 0.
    pub is_error: bool,
    /// The command's exit code, for `bash`. It is `None` if the command was killed at its timeout.
    pub exit_code: Option<u8>,
    /// If `read` found an image: its media type and its bytes.
    pub image: Option<(String, Vec<u8>)>,
}

/// One workspace and its VM. Several threads can call tools at once.
///
/// The VM ends with [`stop`](Self::stop), when this is dropped, or when the process dies.
pub struct Session {
    connection: Connection,
    notices: Arc<Mutex<Vec<String>>>,
}

impl Session {
    /// Boots a VM, and returns when it is up. `options` are those of `vmtool serve`, such as `["--memory", "2G"]`; the
    /// user's config applies too.
    ///
    /// It runs the program that `VMTOOL_BIN` names, or else `vmtool` from `PATH`, outside the workspace.
    pub fn start(workspace: impl AsRef<Path>, options: &[&str]) -> Result<Self, Error> {
        let workspace = find_workspace(Some(workspace.as_ref()))
            .map_err(|error| Error::new(ErrorKind::StartFailed, vmtool_base::text::describe(&error)))?;
        Self::serve(std::slice::from_ref(&workspace), ["--workspace".as_ref(), workspace.as_os_str()], options)
    }

    /// Like [`start`](Self::start), with a new, empty workspace that is deleted when the session ends.
    pub fn start_temporary(options: &[&str]) -> Result<Self, Error> {
        Self::serve(&[], ["--temporary".as_ref()], options)
    }

    /// Starts `vmtool serve` with `arguments` and `options`. It runs no program from the folders in `untrusted`.
    fn serve<'a>(
        untrusted: &[PathBuf],
        arguments: impl IntoIterator<Item = &'a OsStr>,
        options: &[&str],
    ) -> Result<Self, Error> {
        let mut command = std::process::Command::new(find_vmtool(untrusted)?);
        command.arg("serve").args(arguments).args(options);
        let notices = Arc::<Mutex<Vec<String>>>::default();
        let kept = notices.clone();
        let keep = move |notice: &str| lock(&kept).push(notice.to_owned());
        let session = Self { connection: Connection::start(command, Arc::new(keep))?, notices };
        // `info` is answered only when the VM is up.
        session.request("info", json!({}))?;
        Ok(session)
    }

    /// Calls `read`, `write`, `edit`, `bash`, `grep`, `find` or `ls`, with the arguments that `docs/protocol.md` lists,
    /// and blocks until it ends. A tool that runs and fails is a result, and not an `Err`.
    pub fn call(&self, tool: &str, arguments: Value) -> Result<ToolResult, Error> {
        if !ToolCall::NAMES.contains(&tool) {
            let message = format!("there is no tool {tool:?}; the tools are {}", ToolCall::NAMES.join(", "));
            return Err(Error::new(ErrorKind::InvalidRequest, message));
        }
        let malformed = |error: &dyn fmt::Display| {
            Error::new(ErrorKind::Other, format!("the result of {tool} is malformed: {error}"))
        };
        let tool::ToolResult { content, is_error, exit_code, .. } =
            serde_json::from_value(self.request(tool, arguments)?).map_err(|error| malformed(&error))?;
        let mut result = ToolResult { text: String::new(), is_error, exit_code, image: None };
        for block in content {
            match block {
                Content::Text { text } => result.text += &text,
                Content::Image { data, mime_type } => {
                    let bytes = base64::prelude::BASE64_STANDARD.decode(data).map_err(|error| malformed(&error))?;
                    result.image = Some((mime_type, bytes));
                }
            }
        }
        Ok(result)
    }

    /// Returns the notices for the user that have come since the last call of this method, such as that the VM was
    /// restarted.
    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notices))
    }

    /// Shuts the VM down, and waits until it has gone.
    pub fn stop(self) -> Result<(), Error> {
        self.connection.close()
    }

    /// Calls any method of `docs/protocol.md` that streams nothing, such as `publish` or `allowHost`, and returns its result.
    pub fn request(&self, method: &str, params: Value) -> Result<Value, Error> {
        self.connection.request(method, params)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Session").finish_non_exhaustive()
    }
}

/// Returns the program that `VMTOOL_BIN` names, or else a `vmtool` on `PATH` that is outside the folders in `untrusted`.
fn find_vmtool(untrusted: &[PathBuf]) -> Result<PathBuf, Error> {
    let env = std::env::var("PATH").map(|path| ("PATH".to_owned(), path)).into_iter().collect();
    let named = std::env::var_os("VMTOOL_BIN").filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or_else(|| host_tools::find_program("vmtool", &env, untrusted)).ok_or_else(|| {
        Error::new(
            ErrorKind::StartFailed,
            "vmtool was not found; put it on PATH, outside the workspace, or set VMTOOL_BIN",
        )
    })
}
