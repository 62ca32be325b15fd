//! Tests of merges and held changes without a VM. The guest's part is played through the file server's code.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod forks;
mod held;
mod project;
mod random;
