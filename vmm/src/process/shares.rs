//! Builds the two file servers within the host's limits, and answers the bridge's questions about them.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use rustix::process::{Resource, Rlimit};
use vmtool_share_fs::journal::Owner;
use vmtool_share_fs::{Change, ChangeKind, Options, Server};

use crate::control::{
    Approve, Command, CountRequests, EndCall, ExpectChanges, FileSystem, HandOver, HostChanges, JournalSpec,
    MachineKind, OutdatedRoot, Request, ShareSpec, Spec,
};
use crate::pinned_folder::PinnedFolder;
use crate::virtio::fs::Fs;

/// More would only pin more of the host's kernel memory.
const MAX_DESCRIPTORS: u64 = 32_768;
/// For streams, devices and the request in hand.
const RESERVED_DESCRIPTORS: u64 = 384;
/// About what an emulated guest takes from one reply to its next request.
const EMULATED_TURNAROUND: Duration = Duration::from_micros(300);

pub struct Shares {
    pub root: Fs,
    pub mounts: Fs,
}

impl Shares {
    /// Must be called while this process has one thread.
    pub fn open(spec: &Spec) -> io::Result<Self> {
        // The guest has applied its own.
        rustix::process::umask(rustix::fs::Mode::empty());
        let descriptors = descriptor_budget()?;
        // The rest is left to the user's editors and other sessions.
        let watches = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let watches = watches.ok().and_then(|text| text.trim().parse::<usize>().ok()).unwrap_or(0) / 4;
        let options = |descriptor_budget, is_mounts: bool| Options {
            descriptor_budget,
            watch_budget: watches,
            strict: is_mounts && spec.strict,
            eager_attributes: is_mounts,
            replay_groups: spec.replay_groups,
            guard: is_mounts.then(|| spec.rules.clone()),
        };
        let has_spare_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() > spec.cpus.into());
        let patience = if has_spare_core && matches!(spec.machine, MachineKind::Qemu(_)) {
            EMULATED_TURNAROUND
        } else {
            Duration::ZERO
        };
        let mounts = device(&spec.mounts, options(descriptors / 4 * 3, true), patience)?;
        if let Some(JournalSpec { folder, budget }) = &spec.journal {
            let before_any_call = Owner { call: format!("boot:{}", std::process::id()), label: "boot".to_owned() };
            mounts.server().keep_journal(folder, *budget, before_any_call)?;
        }
        Ok(Self { root: device(&spec.root, options(descriptors / 4, false), patience)?, mounts })
    }

    /// Carries out a command, and returns the lines of its reply.
    pub fn answer(&self, command: Command) -> serde_json::Result<Vec<String>> {
        let mounts = || {
            let mut server = self.mounts.server();
            server.settle();
            server
        };
        match command {
            Command::TakeChanges { poll } => {
                self.take_changes(poll).into_parts().iter().map(serde_json::to_string).collect()
            }
            Command::EndCall(EndCall) => reply::<EndCall>(mounts().end_call()),
            Command::HandOver(HandOver { owner, running }) => reply::<HandOver>(mounts().hand_over(owner, &running)),
            Command::ExpectChanges(ExpectChanges(owner)) => {
                mounts().expect_changes(&owner);
                reply::<ExpectChanges>(())
            }
            Command::Approve(Approve(path)) => {
                mounts().approve(&path);
                reply::<Approve>(())
            }
            Command::CountRequests(CountRequests) => reply::<CountRequests>(
                mounts().request_counts().iter().map(|(kind, count)| ((*kind).to_owned(), *count)).collect(),
            ),
        }
    }

    fn take_changes(&self, poll: bool) -> HostChanges {
        let mut root = self.root.server();
        let outdated = root.take_changes(poll).into_iter().filter(outdates_root).map(|change| OutdatedRoot {
            is_addition: matches!(change.kind, ChangeKind::Created(_)),
            path: format!("/{}", String::from_utf8_lossy(&change.path)),
        });
        let outdated_root = outdated.min_by_key(|outdated| outdated.is_addition);
        let mut degraded: BTreeSet<_> = root.degraded().collect();
        drop(root);
        let replaced_share = self.mounts.replaced_folder().map(|path| path.to_string_lossy().into_owned());
        let mut mounts = self.mounts.server();
        mounts.settle();
        degraded.extend(mounts.degraded());
        let (changes, list_ahead) = (mounts.take_changes(poll), mounts.suggest_listing());
        HostChanges { changes, is_partial: false, list_ahead, outdated_root, replaced_share, degraded }
    }
}

fn reply<R: Request>(reply: R::Reply) -> serde_json::Result<Vec<String>> {
    Ok(vec![serde_json::to_string(&reply)?])
}

/// Python writes these caches whenever it runs on the host, and checks them against their sources anyway.
fn outdates_root(change: &Change) -> bool {
    change.contradicts && !change.path.split(|byte| *byte == b'/').any(|name| name == b"__pycache__")
}

fn descriptor_budget() -> io::Result<usize> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let limit = maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum })?;
    // Growing the table later, with threads running, would stall a request for milliseconds each time.
    rustix::io::fcntl_dupfd_cloexec(io::stdin(), i32::try_from(limit - 1).map_err(io::Error::other)?)?;
    usize::try_from(limit.saturating_sub(RESERVED_DESCRIPTORS).max(limit / 4)).map_err(io::Error::other)
}

fn device(file_system: &FileSystem, options: Options, patience: Duration) -> io::Result<Fs> {
    // They are opened before the server's own descriptors, so a folder that is swapped in between counts as replaced.
    let folders: Vec<_> =
        file_system.shares.iter().map(|share| PinnedFolder::open(&share.path)).collect::<Result<_, _>>()?;
    let to_share = |(spec, folder): (&ShareSpec, &PinnedFolder)| {
        let mut share = spec.to_share();
        share.layers.push(Box::new(folder.clone()));
        share
    };
    let shares = file_system.shares.iter().zip(&folders).map(to_share).collect();
    let server = Server::new(shares, options).map_err(io::Error::other)?;
    Ok(Fs::new(file_system.tag.clone(), server, patience).with_folders(folders))
}
