//! The host side of vmtool.

pub mod env;
pub mod paths;
pub mod config;
pub mod host_tools;
