//! The real binary and a real guest, on the machine that `scripts/test` names.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod audit;
mod boundary;
mod conformance;
mod cost;
mod environment;
mod exec;
mod freshness;
mod git;
mod guard_files;
mod guard_git;
mod guard_secrets;
mod host_faults;
mod host_only;
mod images;
mod kept;
mod library;
mod lifecycle;
mod machine;
mod mcp;
mod memory;
mod model;
mod mounts;
mod network;
mod policy;
mod processes;
mod released;
mod remote;
mod serve;
mod slow;
mod stops;
mod terminal;
mod toolchains;
mod tools;
mod undo;
mod workspace;
