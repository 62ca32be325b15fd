//! The commands that the bridge sends to a running VMM, and their replies.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vmtool_share_fs::journal::{JournalReport, Owner};
use vmtool_share_fs::{Degraded, Denial, HostChange, ListAhead};

/// A command that gets exactly one reply, of a known type.
pub trait VmmRequest: Into<VmmCommand> {
    /// The type of the reply, which is sent as one line of JSON.
    type Reply: Serialize + DeserializeOwned;
}

/// Marks the end of a call, and closes the files that the guest has written. The reply lists what the guard has refused
/// since the previous `EndCall`.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndCall;

/// Makes the journal attribute further changes to another call. The reply is the journal's report on the
/// changes so far.
#[derive(Debug, Serialize, Deserialize)]
pub struct SetJournalOwner {
    /// The call that further changes belong to.
    pub owner: Owner,
    /// The calls that are running.
    pub running: Vec<Owner>,
}

/// Tells the journal that this call has ended, but that its background jobs may go on writing its files.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExpectChanges(pub Owner);

/// Lets the guest change this guarded host path in one call.
#[derive(Debug, Serialize, Deserialize)]
pub struct Approve(pub PathBuf);

/// Asks how many FUSE requests of each kind `mounts` has served.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountRequests;

/// Defines [`VmmCommand`], and implements [`VmmRequest`] for each `request => reply` pair.
macro_rules! commands {
    ($($request:ident => $reply:ty,)*) => {
        /// Any command, in the form in which it is sent.
        #[derive(Debug, Serialize, Deserialize)]
        pub enum VmmCommand {
            /// Asks what the host has changed. The reply is one or more lines of [`HostChanges`].
            TakeChanges {
                /// Whether to also compare files, which is slow but finds changes that raise no inotify event.
                poll: bool,
            },
            $(#[doc = concat!("See [`", stringify!($request), "`].")] $request($request),)*
        }

        $(impl From<$request> for VmmCommand {
            fn from(request: $request) -> Self {
                Self::$request(request)
            }
        }

        impl VmmRequest for $request {
            type Reply = $reply;
        })*
    };
}

commands! {
    EndCall => Vec<Denial>,
    SetJournalOwner => JournalReport,
    ExpectChanges => (),
    Approve => (),
    CountRequests => BTreeMap<String, u64>,
}

/// What the host has changed in the shares.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HostChanges {
    /// The changes in `mounts`, for which the guest's caches must be refreshed.
    pub changes: Vec<HostChange>,
    /// Whether more lines of this reply follow, because the changes did not fit in one.
    pub is_partial: bool,
    /// The folders in `mounts` that the guest should list ahead of time, to fill its caches.
    pub list_ahead: Option<ListAhead>,
    /// Set if `root` differs from what the guest has cached of it.
    pub outdated_root: Option<OutdatedRoot>,
    /// A share in `mounts` whose folder the host has moved, deleted or replaced. The guest cannot change such a share.
    pub replaced_share: Option<String>,
    /// The reasons, if any, why changes have to be found by comparing files.
    pub degraded: BTreeSet<Degraded>,
}

impl HostChanges {
    /// Splits the reply into parts that each fit in a line. Every field other than `changes` goes in the last part.
    pub(crate) fn into_parts(mut self) -> Vec<Self> {
        /// A part can be four times this large as JSON, which is still far below the limit of 64 MiB for a line.
        const BYTES_PER_PART: usize = 1 << 20;
        let mut parts = Vec::new();
        let mut bytes = 0;
        for change in std::mem::take(&mut self.changes) {
            if bytes >= BYTES_PER_PART {
                parts.push(Self { changes: std::mem::take(&mut self.changes), is_partial: true, ..Self::default() });
                bytes = 0;
            }
            bytes += size_of::<HostChange>() + change.path.len();
            self.changes.push(change);
        }
        parts.push(self);
        parts
    }
}

/// Describes a change that the host has made under the guest's root.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutdatedRoot {
    /// One of the paths that changed.
    pub path: String,
    /// Whether names were only added, so that everything the guest has read is still valid.
    pub is_addition: bool,
}

#[cfg(test)]
mod tests {
    use vmtool_share_fs::HostChangeKind;

    use super::*;

    #[test]
    fn a_huge_report_comes_in_parts_that_fit_in_a_line() {
        let change =
            |share| HostChange { share, path: vec![200; 4000], kind: HostChangeKind::Stale, contradicts: true };
        let changes: Vec<_> = (0..5000).map(change).collect();
        let parts = HostChanges { changes: changes.clone(), ..HostChanges::default() }.into_parts();
        assert!(parts.iter().all(|part| serde_json::to_vec(part).unwrap().len() < 8 << 20));
        assert_eq!(parts.iter().position(|part| !part.is_partial), Some(parts.len() - 1));
        assert!(parts.into_iter().flat_map(|part| part.changes).eq(changes));
    }
}
