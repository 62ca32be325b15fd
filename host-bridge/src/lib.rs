//! Runs a coding agent's tools in a micro-VM.
//!
//! A [`Session`] drives the `vmtool` program, which must be installed, since a VM's processes are copies of that.
//!
//! ```no_run
//! use serde_json::json;
//!
//! let session = vmtool::Session::start("my-project", &["--allow-host", "example.com"])?;
//! let result = session.call("bash", json!({"command": "make check", "timeout": 600}))?;
//! println!("{} (exit code {:?})", result.text, result.exit_code);
//! session.stop()?;
//! # Ok::<(), vmtool::Error>(())
//! ```

mod api;
mod cli;
mod client;
mod error;
mod kubernetes;
mod mcp;
mod remote;
mod reports;
mod serve;
mod transfer;

pub use api::{Command, Exit, Files, Output, Process, Session, Stream, ToolResult};
#[doc(hidden)]
pub use cli::main;
pub use error::{Error, ErrorKind};
pub use vmtool_protocol::files::{Entry, EntryKind};
