//! The config, the environment, the policy and the host's tools.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

pub mod config;
pub mod env;
pub mod host_side;
pub mod host_tools;
pub mod image_name;
pub mod near;
pub mod paths;
pub mod policy;
mod settings;

pub use settings::*;
