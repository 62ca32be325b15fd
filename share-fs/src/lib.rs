//! A FUSE server over host folders, for a guest that is not trusted.
//!
//! - [`Server`] decodes requests, and `tree` carries them out beneath each share.
//! - [`Layer`]s decide what a share shows and what may change in it.
//! - `guard` refuses to read secrets, and to write files that the host would run later.
//! - An [`overlay`] takes changes that must not reach the share's folder yet.
//! - The [`journal`] saves what each change destroys, so that it can be undone.
//! - The `scheduler` moves slow work out of the server's lock, so that one request does not stall the others.
//!
//! The guest caches every reply indefinitely. [`Server::take_changes`] tells it what the host has changed.

mod files;
pub mod git_index;
pub mod git_objects;
pub mod git_refs;
pub mod git_scratch;
mod guard;
mod hard_links;
mod host;
pub mod journal;
mod layer;
mod local_share;
mod name;
mod options;
mod os_text;
pub mod overlay;
mod scheduler;
mod server;
mod task;
mod transport;
mod tree;
pub mod wire;

pub use guard::{AGENT_FILES, Denial, Rule, Rules, SecretAccess, SecretState, SecretStatus, check_pattern};
pub use layer::{ContentFilter, ContentRules, FolderRule, Layer, Operation, Original, ReadOnly, View};
pub use local_share::LocalShare;
pub use options::{Options, ReplayGroups};
pub use scheduler::Wait;
pub use server::{Progress, Server, SlowRequest};
pub use task::SlowWork;
pub use transport::{Reply, Request};
pub use tree::{Degraded, FileKind, HostChange, HostChangeKind, ListAhead, Share, ShareError};

type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
