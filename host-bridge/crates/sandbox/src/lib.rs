//! A session with its VM, its network, and the probes that check the VM's boundary.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

pub mod git_credential;
mod helper_output;
mod lifecycle;
pub mod network;
pub mod note;
pub mod plan;
pub mod probes;
pub mod session;
pub mod ssh;
pub mod vm;

pub use session::destination::destination;
