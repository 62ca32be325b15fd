//! Real Pi with the extension, driven by a scripted model.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod commands;
mod differences;
mod driver;
mod exposed;
mod failures;
mod fork_resume;
mod forks;
mod guard;
mod held;
mod install;
mod isolation;
mod kubernetes;
mod network;
mod packages;
mod parity;
mod remote;
mod resume;
mod secrets;
mod sessions;
mod slow;
mod terminal;
mod undo;
