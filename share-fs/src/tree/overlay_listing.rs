//! Lists a folder of an overlay's view, whose entries come from two host folders.
//!
//! An entry's position is a hash of its name. So it stays valid while the folder changes, as on the host.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;

use super::NodeId;
use crate::Result;
use crate::overlay::{Listed, Overlay};

/// How many unfinished listings are kept, so that a large folder is not read again for each request.
const CAPACITY: usize = 8;
/// Lower positions are those of `.` and `..`.
pub(super) const FIRST_POSITION: u64 = 3;

/// A folder's entries, each with the position after it, in the order of those.
type Listing = Arc<Vec<(u64, Listed)>>;

/// The listings that were begun last.
#[derive(Default)]
pub(super) struct Listings {
    hasher: RandomState,
    recent: VecDeque<(NodeId, Listing)>,
}

impl Listings {
    /// Returns the entries of the folder `id`, which is at `path`. It is read again unless a listing continues.
    pub fn get(&mut self, overlay: &Overlay, id: NodeId, path: &Path, position: u64) -> Result<Listing> {
        if let Some((_, listing)) = self.recent.iter().find(|(known, _)| *known == id && position != 0) {
            return Ok(listing.clone());
        }
        let with_position = |listed: Listed| ((self.hasher.hash_one(&listed.name) >> 2).max(FIRST_POSITION), listed);
        let mut listing: Vec<_> = overlay.list(&overlay.find(path)?)?.into_iter().map(with_position).collect();
        listing.sort_unstable_by_key(|(position, _)| *position);
        let listing = Arc::new(listing);
        self.recent.retain(|(known, _)| *known != id);
        self.recent.truncate(CAPACITY - 1);
        self.recent.push_front((id, listing.clone()));
        Ok(listing)
    }
}
