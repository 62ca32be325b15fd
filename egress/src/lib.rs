//! The guest's only path to the network: a TCP/IP stack, a DNS server, and a proxy that replaces
//! placeholders with secrets.
//!
//! This code parses hostile bytes, so it runs as a confined [`process`] that cannot open a socket. For each
//! connection it sends the bridge a question from [`control`]. The bridge applies the [`rules`], and passes back
//! a connected socket.

mod bridge_client;
pub mod channel;
pub mod control;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod link;
pub mod process;
mod proxy;
pub mod rules;
mod secrets;

pub use secrets::placeholder_for;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, ignoring poison, since a panic ends the whole process.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
