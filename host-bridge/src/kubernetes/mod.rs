//! `--kubernetes`: a session in a pod that is made for it, and deleted after it.
//!
//! The pod's main process only waits. Each task, such as the upload or the session, is a link of its own, which the API
//! server's `exec` carries.

mod cluster;
pub mod entrypoint;
mod exec;
pub mod inventory;
pub mod janitor;
mod kubeconfig;
pub mod manifest;
mod pod;
pub mod session;
mod start;
mod state;
mod template;
mod watch;
mod workspace;

pub use cluster::Cluster;
pub use pod::Pod;

/// The error of everything here, whose text names the cause and the cure.
type Error = Box<dyn std::error::Error>;
