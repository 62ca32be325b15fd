//! What vmtool keeps on disk: images, kernels, snapshots, disks, audit logs, journals and forks.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

mod arch;
pub mod audit;
pub mod branches;
pub mod disk;
pub mod fork;
pub mod held;
mod held_overlay;
pub mod host_call;
pub mod ignored;
pub mod image;
pub mod journal;
pub mod kept;
pub mod kernel;
pub mod merge;
pub mod snapshot;
pub mod temporary_workspace;

pub use held_overlay::{create_held_overlay, held_overlay};

/// Whether a kernel or an image may be taken from the cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CachePolicy {
    /// The cached one is used if it is still valid.
    Reuse,
    /// It is fetched again, even if it is cached.
    Refresh,
}
