//! The commands that the bridge sends to a running VMM, and their replies.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vmtool_share_fs::journal::{JournalReport, Owner};
use vmtool_share_fs::{Degraded, Denial, HostChange, ListAhead, SecretAccess, SecretStatus};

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

/// Names the host path that a running `write` or `edit` call is about, or says that the call has ended.
/// A change of that file is refused where a command's change would be held.
#[derive(Debug, Serialize, Deserialize)]
pub struct RefuseHolding(pub Option<PathBuf>);

/// Asks for the host paths of the files that the guest has written since the last time, and whose names show that they
/// may hold the project's absolute path.
#[derive(Debug, Serialize, Deserialize)]
pub struct TakeWrittenFiles;

/// Asks what the guest gets of the file that this host path leads to.
#[derive(Debug, Serialize, Deserialize)]
pub struct InspectSecret(pub PathBuf);

/// Opens the secret that has exactly this host path to the guest, for as long as the VM runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenSecret(pub PathBuf, pub SecretAccess);

/// Asks how many FUSE requests of each kind `mounts` has served.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountRequests;

/// Asks how often the vCPUs have left KVM for this process, for each reason. The qemu machine's reply is empty.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountExits;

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
    RefuseHolding => (),
    TakeWrittenFiles => Vec<PathBuf>,
    InspectSecret => SecretStatus,
    OpenSecret => (),
    CountRequests => BTreeMap<String, u64>,
    CountExits => BTreeMap<String, u64>,
}

/// What the host has changed in the shares.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HostChanges {
    /// The changes in `mounts`, for which the guest's caches must be refreshed.
    pub changes: Vec<HostChange>,
    /// The changes in `root`. It is empty unless one of them contradicts what the guest has cached.
    pub root_changes: Vec<HostChange>,
    /// Whether more lines of this reply follow, because the changes did not fit in one.
    pub is_partial: bool,
    /// The folders in `mounts` that the guest should list ahead of time, to fill its caches.
    pub list_ahead: Option<ListAhead>,
    /// A shown path of `root` that the host has replaced as a whole, and that this VM therefore cannot show.
    pub replaced_root_part: Option<String>,
    /// A folder in `root` that the guest has seen, and that the host has since made private.
    pub private_folder: Option<String>,
    /// A share in `mounts` whose folder the host has moved, deleted or replaced. The guest cannot change such a share.
    pub replaced_share: Option<String>,
    /// The reasons, if any, why changes have to be found by comparing files.
    pub degraded: BTreeSet<Degraded>,
}

impl HostChanges {
    /// Splits the reply into parts that each fit in a line. Every field other than the lists of changes goes in the last.
    pub(crate) fn into_parts(mut self) -> Vec<Self> {
        let partial = || Self { is_partial: true, ..Self::default() };
        let mut parts: Vec<_> =
            split_off_full_lines(&mut self.changes).map(|changes| Self { changes, ..partial() }).collect();
        parts.extend(
            split_off_full_lines(&mut self.root_changes).map(|root_changes| Self { root_changes, ..partial() }),
        );
        parts.push(self);
        parts
    }
}

/// Takes as many changes from the start of `changes` as fill whole lines, and returns those of each line.
fn split_off_full_lines(changes: &mut Vec<HostChange>) -> impl Iterator<Item = Vec<HostChange>> + use<> {
    /// A line can be four times this large as JSON, which is still far below the limit of 64 MiB.
    const BYTES_PER_LINE: usize = 1 << 20;
    let mut lines = Vec::new();
    let mut bytes = 0;
    for change in std::mem::take(changes) {
        if bytes >= BYTES_PER_LINE {
            lines.push(std::mem::take(changes));
            bytes = 0;
        }
        bytes += size_of::<HostChange>() + change.path.len();
        changes.push(change);
    }
    lines.into_iter()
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
