//! Decides which of a guest's requests to an ssh agent are passed on to the user's.
//!
//! Only two kinds of data are ever signed: that of a git signature, and a login to a server that the user has granted.
//! The guest's messages are hostile. Nothing here does I/O, or sees a private key.

mod filter;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod key;
mod known_hosts;
pub mod message;
#[cfg(test)]
mod tests;

pub use filter::{Action, Filter, Grants, LoginGrant, Refusal};
pub use key::PublicKey;
pub use known_hosts::KnownHost;
