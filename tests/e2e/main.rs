//! Tests of the real binary and a real guest, on the machine that `scripts/test` names.
//!
//! A test borrows a running VM with [`vmtool_tests::shared_vm`] if it can. Scenarios that need the same special VM are
//! functions that one test calls in order. The `slow` modules, `containers` and `kubernetes` run only with
//! `scripts/test --full`.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod api;
mod audit;
mod boundary;
mod caches;
mod committed_secrets;
mod conformance;
mod containers;
mod cost;
mod debugger;
mod disk_space;
mod environment;
mod error_kinds;
mod exec;
mod fork_branches;
mod forks;
mod freshness;
mod git;
mod git_indexes;
mod guard_files;
mod guard_git;
mod guard_git_tools;
mod guard_secrets;
mod held;
mod host_faults;
mod host_only;
mod images;
mod init;
mod kept;
mod kernels;
mod kubernetes;
mod library;
mod lifecycle;
mod machine;
mod masked_secrets;
mod mcp;
mod memory;
mod merges;
mod model;
mod modules;
mod mounts;
mod network;
mod page_reuse;
mod pod_settings;
mod policy;
mod processes;
mod publish;
mod recipes;
mod released;
mod remote;
mod report;
mod self_test;
mod serve;
mod slow;
mod snapshots;
mod ssh;
mod stops;
mod system;
mod terminal;
mod toolchains;
mod tools;
mod trace;
mod undo;
mod unseen;
mod user_settings;
mod workdir;
mod workspace;
