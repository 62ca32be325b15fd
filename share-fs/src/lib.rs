//! A FUSE server over host folders, for a guest that is not trusted.
//!
//! [`Server`] decodes requests; `tree` carries them out beneath each share; [`Layer`]s decide what a share shows and
//! what may change in it, and `guard` what the host must be kept safe from. The [`journal`] saves what each change destroys.
//! The guest caches every answer for
//! ever, and [`Server::take_changes`] says what to refresh.

mod folder;
pub mod git_index;
mod git_objects;
mod git_refs;
mod guard;
mod hard_links;
mod host;
pub mod journal;
mod layer;
mod name;
mod options;
mod server;
mod transport;
mod tree;
pub mod wire;

pub use folder::Folder;
pub use guard::{AGENT_FILES, Denial, Rule, Rules, check_pattern};
pub use layer::{Layer, Operation, ReadOnly, View};
pub use options::{Options, ReplayGroups};
pub use server::Server;
pub use transport::{Reply, Request};
pub use tree::{Change, ChangeKind, Degraded, FileKind, ListAhead, Share, ShareError};

type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
