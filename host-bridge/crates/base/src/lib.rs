//! Small utilities that all of the bridge's crates share: safe text, locks, stored files, shutdown, the terminal, the
//! user's folders and helper programs.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

pub mod checksum;
pub mod helper;
pub mod names;
pub mod output;
pub mod prompts;
pub mod shutdown;
pub mod stdio_socket;
pub mod stored;
pub mod sync;
pub mod task;
pub mod terminal;
pub mod text;
pub mod untrusted;
pub mod user;
