//! The settings with which a file server is made.

use crate::Rules;

/// The settings of a [`Server`](crate::Server).
#[derive(Debug, Clone)]
pub struct Options {
    /// The most descriptors to keep open.
    pub descriptor_budget: usize,
    /// The most inotify watches to take.
    pub watch_budget: usize,
    /// Whether a poll compares every known file with the host, to catch changes that raise no inotify event.
    pub strict: bool,
    /// Whether every listing includes attributes (READDIRPLUS).
    /// Otherwise the guest's kernel decides when to ask for them.
    pub eager_attributes: bool,
    /// Whether the guest uses the file system as a layer of overlayfs.
    pub is_below_overlayfs: bool,
    /// The group ids that mark the requests with which the agent replays the host's changes.
    pub replay_groups: ReplayGroups,
    /// The guard's rules, or `None` for no guard.
    pub guard: Option<Rules>,
}

/// The group ids that mark a request as the agent's replay of a change that the host has already made.
///
/// Such a request changes nothing on the host. It is answered so that the guest's kernel updates its caches.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct ReplayGroups {
    /// Lookups find nothing, and creating a name returns the existing file.
    /// Setting attributes returns the current ones.
    pub create: u32,
    /// Every lookup finds a file, and removing it succeeds without effect.
    pub remove_file: u32,
    /// Every lookup finds a folder, and removing it succeeds without effect.
    pub remove_folder: u32,
    /// The modification time is reported as different, so the guest drops the file's cached pages, mapped ones too.
    pub drop_pages: u32,
}
