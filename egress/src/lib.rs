//! The guest's only way out: a TCP/IP stack, a name server, and a proxy that swaps secrets.
//!
//! It parses hostile bytes, so it runs as a confined [`process`] that cannot open a socket. For each connection it
//! asks the bridge, over [`control`], which decides by the [`rules`] and hands it a connected socket.

mod bridge;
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
