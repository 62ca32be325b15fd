//! What vmtool keeps on disk: images, kernels, disks, audit logs and journals.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

mod arch;
pub mod audit;
pub mod disk;
pub mod image;
pub mod journal;
pub mod kept;
pub mod kernel;

/// Whether a kernel or an image may be taken from the cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CachePolicy {
    /// The cached one is used if it is still valid.
    Reuse,
    /// It is fetched again, even if it is cached.
    Refresh,
}
