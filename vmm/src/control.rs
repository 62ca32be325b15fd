//! What the bridge and the VMM process say to each other, as lines of JSON on the VMM's standard input, a socket.
//!
//! The bridge first passes the [`Files`], then sends a [`Spec`], then [`Command`]s, each answered by its own type of reply.
//! The VM ends when the socket closes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vmtool_confine::passing;
use vmtool_share_fs::journal::{Owner, Trouble};
use vmtool_share_fs::{Change, Degraded, Denial, Layer, ListAhead, ReadOnly, ReplayGroups, Rules, Share, View};

/// The open files that a VM is made of. None leaves a name behind.
pub struct Files {
    /// An ELF kernel; for the qemu machine, one with a PVH entry point, or else a bzImage.
    pub kernel: File,
    /// The initial RAM disk.
    pub initrd: File,
    /// One for each of [`Spec::disks`].
    pub disks: Vec<File>,
    /// A packet socket on which the bridge offers vsock streams; see [`passing::offer_stream`].
    pub stream_offers: OwnedFd,
    /// A datagram socket that does not block, and carries one Ethernet frame in each datagram.
    pub frames: OwnedFd,
}

impl Files {
    /// Passes the files over `socket`.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        let files = [self.kernel.as_fd(), self.initrd.as_fd(), self.stream_offers.as_fd(), self.frames.as_fd()];
        passing::send(&socket, &[self.disks.len().try_into().map_err(io::Error::other)?], &files)?;
        self.disks.iter().try_for_each(|disk| passing::send(&socket, &[0], &[disk.as_fd()]))
    }

    pub(crate) fn receive(socket: impl AsFd) -> io::Result<Self> {
        let mut disk_count = [0];
        let [kernel, initrd, stream_offers, frames] = passing::receive(&socket, &mut disk_count)?;
        let disks = (0..disk_count[0]).map(|_| passing::receive(&socket, &mut [0]).map(|[disk]| disk.into()));
        let disks = disks.collect::<Result<_, _>>()?;
        Ok(Self { kernel: kernel.into(), initrd: initrd.into(), disks, stream_offers, frames })
    }
}

/// A block device.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskSpec {
    /// By which the guest tells it from the others.
    pub serial: String,
    /// What becomes of writes.
    pub mode: DiskMode,
}

/// What a disk does with writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskMode {
    /// Writes fail.
    ReadOnly,
    /// Writes need not outlive the VM, so a flush does nothing.
    Scratch,
    /// A flush puts writes on the host's disk, and a discard gives their space back.
    Persistent,
}

/// What runs the guest's instructions.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum MachineKind {
    /// Our own VMM, on hardware virtualisation.
    Kvm,
    /// This QEMU program, emulating.
    Qemu(PathBuf),
}

/// A VM to run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    /// What runs it.
    pub machine: MachineKind,
    /// Its number of processors.
    pub cpus: u8,
    /// Its RAM in MiB.
    pub memory_mib: u32,
    /// Its disks.
    pub disks: Vec<DiskSpec>,
    /// The file system that becomes the guest's root.
    pub root: FileSystem,
    /// The file system of the workspace and the other mounts.
    pub mounts: FileSystem,
    /// Find changes to `mounts` by comparing files too, not only by events.
    pub strict: bool,
    /// What the guard of `mounts` goes by.
    pub rules: Rules,
    /// The marks of the agent's refresh requests.
    pub replay_groups: ReplayGroups,
    /// Its network device.
    pub link: Link,
    /// Where the changes to `mounts` are journalled, if they are.
    pub journal: Option<JournalSpec>,
}

/// See [`vmtool_share_fs::Server::keep_journal`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "described there")]
pub struct JournalSpec {
    pub folder: PathBuf,
    pub budget: u64,
}

/// What the network device tells the guest of itself.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Link {
    pub mac: [u8; 6],
    pub mtu: u16,
}

/// One virtio-fs device.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileSystem {
    /// The name by which the guest mounts it.
    pub tag: String,
    /// Its folders `0`, `1`, ...
    pub shares: Vec<ShareSpec>,
}

/// A host folder to serve. Every path is canonical and absolute.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareSpec {
    /// The folder.
    pub path: PathBuf,
    /// Whether the guest may change it.
    pub writable: bool,
    /// The parts of it to show; the folder itself for everything.
    pub shown: Vec<PathBuf>,
    /// Parts of which to show only what any user could read.
    pub shown_if_world_readable: Vec<PathBuf>,
    /// Folders to show even if nothing in them is.
    pub bare_folders: Vec<PathBuf>,
    /// Parts never to show.
    pub hidden: Vec<PathBuf>,
}

impl ShareSpec {
    /// With the layers that enforce it.
    pub fn to_share(&self) -> Share {
        let mut layers: Vec<Box<dyn Layer>> = Vec::new();
        if !self.writable {
            layers.push(Box::new(ReadOnly));
        }
        let inside = |paths: &'_ [PathBuf]| -> Vec<_> {
            paths.iter().filter_map(|path| path.strip_prefix(&self.path).ok().map(Path::to_owned)).collect()
        };
        let hidden = inside(&self.hidden);
        if !hidden.is_empty() || !self.shown.contains(&self.path) {
            let mut view = View::default();
            inside(&self.shown).iter().for_each(|path| view.show(path));
            inside(&self.shown_if_world_readable).iter().for_each(|path| view.show_world_readable(path));
            inside(&self.bare_folders).iter().for_each(|path| view.show_bare_folder(path));
            hidden.iter().for_each(|path| view.hide(path));
            layers.push(Box::new(view));
        }
        // Who names one file means that file, even if it is a secret.
        Share { path: self.path.clone(), layers, is_guarded: self.single_file().is_none() }
    }

    /// The file that it shows, if that is all.
    pub fn single_file(&self) -> Option<&Path> {
        match &self.shown[..] {
            [only] if *only != self.path && self.bare_folders.is_empty() => Some(only),
            _ => None,
        }
    }
}

/// A request from the bridge, with the type of its reply.
pub trait Request: Into<Command> {
    /// What the VMM answers, as one line of JSON.
    type Reply: Serialize + DeserializeOwned;
}

/// Closes the files that the guest has written. The reply lists what the guard has refused since the last time.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndCall;

/// Journals further changes as another call's. The reply reports on the changes so far.
#[derive(Debug, Serialize, Deserialize)]
pub struct HandOver {
    /// The call that further changes belong to.
    pub owner: Owner,
    /// The calls that are running.
    pub running: Vec<Owner>,
}

/// Says that this call has ended, but that its background jobs may go on writing its files.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExpectChanges(pub Owner);

/// Lets the guest change this guarded host path in one call.
#[derive(Debug, Serialize, Deserialize)]
pub struct Approve(pub PathBuf);

/// Asks how many FUSE requests of each kind `mounts` has served.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountRequests;

macro_rules! commands {
    ($($request:ident => $reply:ty,)*) => {
        /// Any request, as it is sent.
        #[derive(Debug, Serialize, Deserialize)]
        pub enum Command {
            /// Asks what the host has changed. The reply is one or more lines of [`HostChanges`].
            TakeChanges {
                /// Whether to make the slow search for changes that raise no event, too.
                poll: bool,
            },
            $(#[doc = concat!("See [`", stringify!($request), "`].")] $request($request),)*
        }

        $(impl From<$request> for Command {
            fn from(request: $request) -> Self {
                Self::$request(request)
            }
        }

        impl Request for $request {
            type Reply = $reply;
        })*
    };
}

commands! {
    EndCall => Vec<Denial>,
    HandOver => Trouble,
    ExpectChanges => (),
    Approve => (),
    CountRequests => BTreeMap<String, u64>,
}

/// What the host has changed in the shares.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HostChanges {
    /// What to refresh in `mounts`.
    pub changes: Vec<Change>,
    /// The changes did not fit in one line, and another report follows unasked.
    pub is_partial: bool,
    /// What the guest should list in `mounts`.
    pub list_ahead: Option<ListAhead>,
    /// Set if `root` no longer is as the guest saw it.
    pub outdated_root: Option<OutdatedRoot>,
    /// A folder of `mounts` that the host has moved, deleted or replaced. The guest can no longer change it.
    pub replaced_share: Option<String>,
    /// Why changes are found the slow way.
    pub degraded: BTreeSet<Degraded>,
}

impl HostChanges {
    /// Splits it into reports that each fit in a line. The last one has all but the changes.
    pub(crate) fn into_parts(mut self) -> Vec<Self> {
        /// JSON takes up to four times as many, and a line holds 64 MiB.
        const BYTES_PER_PART: usize = 1 << 20;
        let (mut parts, mut bytes) = (Vec::new(), 0);
        for change in std::mem::take(&mut self.changes) {
            if bytes >= BYTES_PER_PART {
                parts.push(Self { changes: std::mem::take(&mut self.changes), is_partial: true, ..Self::default() });
                bytes = 0;
            }
            bytes += size_of::<Change>() + change.path.len();
            self.changes.push(change);
        }
        parts.push(self);
        parts
    }
}

/// A change under the guest's root.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutdatedRoot {
    /// One of the paths that changed.
    pub path: String,
    /// Only new names have appeared, so all that the guest has read still holds.
    pub is_addition: bool,
}

#[cfg(test)]
mod tests {
    use vmtool_share_fs::ChangeKind;

    use super::*;

    #[test]
    fn a_huge_report_comes_in_parts_that_fit_in_a_line() {
        let change = |share| Change { share, path: vec![200; 4000], kind: ChangeKind::Stale, contradicts: true };
        let changes: Vec<_> = (0..5000).map(change).collect();
        let parts = HostChanges { changes: changes.clone(), ..HostChanges::default() }.into_parts();
        assert!(parts.iter().all(|part| serde_json::to_vec(part).unwrap().len() < 8 << 20));
        assert_eq!(parts.iter().position(|part| !part.is_partial), Some(parts.len() - 1));
        assert!(parts.into_iter().flat_map(|part| part.changes).eq(changes));
    }
}
