//! The host side of vmtool: sessions, paths, the environment and the command line.
//!
//! It has no public Rust interface.

mod audit;
mod cli;
mod config;
mod env;
mod helper;
mod host_side;
mod host_tools;
mod image;
mod journal;
mod kept;
mod kernel;
mod network;
mod paths;
mod plan;
mod policy;
mod probes;
mod prompts;
mod serve;
mod session;
mod settings;
mod terminal;
mod text;
mod user;
mod vm;

#[doc(hidden)]
pub use cli::main;
