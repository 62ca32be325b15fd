//! Finds the host files behind what a guest sees in its shares.

use std::path::{Path, PathBuf};

use vmtool_share_fs::overlay::Overlay;
use vmtool_store::fork::Fork;
use vmtool_trace::OrTrace;

/// The shares as a guest sees them, which in a fork is not as the host's folders are.
pub struct ShareView {
    /// The fork's lower folders, each with its overlay if that could be opened.
    overlays: Vec<(PathBuf, Option<Overlay>)>,
}

impl ShareView {
    /// Opens the fork's overlays, if there is a fork. It blocks.
    pub fn of(fork: Option<&Fork>) -> Self {
        let open = |(lower, spec): (PathBuf, _)| {
            let overlay = Overlay::open(&lower, &spec).ok_or_trace("open a fork's overlay");
            (lower, overlay)
        };
        Self { overlays: fork.into_iter().flat_map(Fork::overlays).map(open).collect() }
    }

    /// Returns where the file is stored that the guest has in place of the host's `path`. Its content is not trusted.
    pub fn real_path(&self, path: &Path) -> Option<PathBuf> {
        match self.overlays.iter().find_map(|(lower, overlay)| Some((overlay, path.strip_prefix(lower).ok()?))) {
            Some((overlay, relative)) => overlay.as_ref()?.real_path(relative).ok(),
            None => Some(path.to_owned()),
        }
    }
}
