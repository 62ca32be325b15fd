//! The settings with which a file server is made.

use crate::Rules;

/// How a [`Server`](crate::Server) spends the host's resources.
#[derive(Debug, Clone)]
pub struct Options {
    /// The most descriptors to keep open.
    pub descriptor_budget: usize,
    /// The most inotify watches to take.
    pub watch_budget: usize,
    /// Compare every known file with the host when asked to poll, to catch what raises no event.
    pub strict: bool,
    /// Send attributes with every listing, and not only when the guest seems to want them.
    pub eager_attributes: bool,
    /// The group ids that mark the agent's refresh requests.
    pub replay_groups: ReplayGroups,
    /// The rules of the guard, if there is to be one.
    pub guard: Option<Rules>,
}

/// The group ids under which requests are acted out.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct ReplayGroups {
    /// Names seem free, and creating one returns what is there. Setting attributes returns the present ones.
    pub create: u32,
    /// Every name seems to be a file, and removing it does nothing.
    pub remove_file: u32,
    /// The same with folders.
    pub remove_folder: u32,
    /// The modification time seems different, so the guest drops the file's pages, mapped ones too.
    pub drop_pages: u32,
}
