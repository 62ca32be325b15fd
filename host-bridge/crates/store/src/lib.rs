//! What vmtool keeps on disk: images, kernels, disks, audit logs and journals.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

pub mod audit;
pub mod disk;
pub mod image;
pub mod journal;
pub mod kept;
pub mod kernel;
