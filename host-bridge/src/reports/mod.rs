//! What the command line and `vmtool serve` both report about a workspace's calls and forks.

pub mod changes;
pub mod forks;
