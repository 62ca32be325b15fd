//! What the guest is shown in place of a secret file.

use crate::host::{Stat, Timestamp};

/// The most bytes in all stand-ins of one kind. A secret for which there is no room stays unreadable.
pub(super) const MAX_TOTAL_SIZE: usize = 64 << 20;

/// Harmless content that the guest reads under a secret's name. It exists only in memory, and cannot be changed.
#[derive(PartialEq, Eq)]
pub(crate) struct StandIn {
    pub kind: StandInKind,
    pub content: Vec<u8>,
    mtime: Timestamp,
    ctime: Timestamp,
}

/// Where a stand-in's content comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StandInKind {
    /// It is the version of the file that git's index names.
    Committed,
    /// It is the file's keys, with harmless values.
    Masked,
}

impl StandIn {
    /// Creates a stand-in for the file `real`, with a modification time in another second than that file's.
    ///
    /// The guest's git stores the stand-in's attributes in the index, which the host's git uses too. If they matched
    /// the real file's, the host's git would take that file for unchanged.
    pub(super) fn new(kind: StandInKind, content: Vec<u8>, real: &Stat) -> Self {
        let (seconds, nanos) = real.stamp.mtime;
        Self { kind, content, mtime: (seconds.saturating_sub(1), nanos), ctime: real.stamp.ctime }
    }

    /// Takes the times that git's index has for this content, unless they could be mistaken for those of `real`.
    /// Git then has no reason to write the file again, as `git reset --hard` otherwise would.
    pub(super) fn with_times(self, mtime: Timestamp, ctime: Timestamp, real: &Stat) -> Self {
        if mtime.0 == 0 || mtime.0 == real.stamp.mtime.0 { self } else { Self { mtime, ctime, ..self } }
    }

    /// Returns the attributes that the guest sees, given those of the real file.
    pub fn stat(&self, mut real: Stat) -> Stat {
        real.stamp.size = self.content.len() as u64;
        real.blocks = real.stamp.size.div_ceil(512);
        real.stamp.mtime = self.mtime;
        real.stamp.ctime = self.ctime;
        real
    }
}
