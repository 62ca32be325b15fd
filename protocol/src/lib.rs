//! The JSON-RPC that vmtool speaks, defined once: to clients on stdio, and to the agent in the guest.

pub mod bytes;
pub mod client;
pub mod error;
pub mod files;
pub mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod guest;
pub mod host_service;
pub mod process;
pub mod server;
pub mod session;
pub mod setup;
pub mod shape;
pub mod socket;
pub mod tool;
