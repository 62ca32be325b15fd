//! The user's settings: flags and config files, how they are merged, and the rules that follow from them.
//!
//! [`Options`] holds the flags. [`Settings`] is what they and the config files resolve to, and it cannot be changed.
#![allow(missing_docs, reason = "its items are public only to vmtool's other crates")]

mod base;
pub mod config;
pub mod env;
mod error;
mod forwarded;
pub mod git_layout;
pub mod host_tools;
pub mod image_name;
mod layers;
mod mounts;
mod options;
pub mod paths;
pub mod pi_on_host;
pub mod pod;
pub mod policy;
pub mod project_containers;
pub mod project_tools;
mod remote;
mod settings;
pub mod tool_settings;
mod vm_size;
pub mod workdir;
mod workspace;

pub use base::BaseSettings;
pub use error::SettingsError;
pub use forwarded::ForwardedSettings;
pub use layers::undo_config;
pub use options::{ForkName, Options};
pub use remote::{Placement, RemoteRequest, RemoteSettings, Route};
pub use settings::{Purpose, Settings};
pub use vm_size::VmSize;
pub use workspace::find_workspace;
