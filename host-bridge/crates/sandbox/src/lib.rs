//! A session with its VM, its network and the probes that check it.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

pub mod network;
pub mod plan;
pub mod probes;
pub mod session;
pub mod vm;
