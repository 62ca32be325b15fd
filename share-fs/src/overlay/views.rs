//! Maps the absolute paths in a journal to the overlays whose views they are in.

use std::io;
use std::path::{Path, PathBuf};

use super::{Overlay, OverlaySpec};

/// Some overlays, each with the path at which its view appears in a journal.
#[derive(Clone, Default)]
pub(crate) struct Views(Vec<(PathBuf, Overlay)>);

impl Views {
    /// Opens overlays, each of which is given with its lower folder. One of held changes need not exist.
    pub fn open(specs: &[(PathBuf, OverlaySpec)]) -> io::Result<Self> {
        let existing = specs.iter().filter(|(_, spec)| spec.is_fork() || spec.folder.exists());
        existing.map(|(lower, spec)| Overlay::open(lower, spec)).collect()
    }

    /// Returns the overlay whose view contains `path`, and the path within that view.
    pub fn containing<'p>(&self, path: &'p Path) -> Option<(&Overlay, &'p Path)> {
        self.0.iter().find_map(|(root, overlay)| Some((overlay, path.strip_prefix(root).ok()?)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Overlay> {
        self.0.iter().map(|(_, overlay)| overlay)
    }
}

impl FromIterator<Overlay> for Views {
    fn from_iter<I: IntoIterator<Item = Overlay>>(overlays: I) -> Self {
        Self(overlays.into_iter().map(|overlay| (overlay.journal_root(), overlay)).collect())
    }
}
