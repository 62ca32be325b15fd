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
mod audit;
mod checksum;
mod cli;
mod client;
mod config;
mod env;
mod helper;
mod host_side;
mod host_tools;
mod image;
mod journal;
mod kept;
mod kernel;
mod mcp;
mod network;
mod output;
mod paths;
mod plan;
mod policy;
mod probes;
mod prompts;
mod remote;
mod serve;
mod session;
mod settings;
mod shutdown;
mod stored;
mod sync;
mod terminal;
mod text;
mod transfer;
mod user;
mod vm;

pub use api::{Error, Session, ToolResult};
#[doc(hidden)]
pub use cli::main;
