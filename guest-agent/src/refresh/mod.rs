//! Brings the guest's caches up to date with the host's changes.

mod root;
mod shares;

pub use root::RootRefresher;
pub use shares::Refresher;
