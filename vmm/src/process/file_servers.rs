//! Creates the VM's two file servers, and divides the host's descriptors and inotify watches between them.

use std::io;
use std::time::Duration;

use rustix::process::{Resource, Rlimit};
use vmtool_share_fs::journal::Owner;
use vmtool_share_fs::{Layer, Options, Server};
use vmtool_trace::OrTrace;

use super::root_parts::RootParts;
use crate::control::{FileSystemSpec, JournalSpec, MachineKind, MachineSpec, ShareSpec, VmSpec};
use crate::pinned_folder::PinnedFolder;
use crate::virtio::fs::Fs;
use crate::written_files::WrittenFiles;

/// The most descriptors that this process opens. More would only pin more of the host's kernel memory.
const MAX_DESCRIPTORS: u64 = 32_768;
/// The descriptors that the file servers leave free, for vsock streams, devices and the current request.
const RESERVED_DESCRIPTORS: u64 = 384;
/// How long to busy-poll for an emulated guest's next request. This is about how long it takes to send one
/// after a reply.
const QEMU_BUSY_POLL: Duration = Duration::from_micros(300);
/// The same for a guest on a real processor, where it is also about what a kick and a wake-up cost.
const KVM_BUSY_POLL: Duration = Duration::from_micros(50);

/// The VM's two virtio-fs devices, each with its file server.
pub struct FileServers {
    /// Serves the guest's root.
    pub root: Fs,
    pub root_parts: RootParts,
    /// Serves the workspace and the other mounts.
    pub mounts: Fs,
    pub written_files: WrittenFiles,
}

impl FileServers {
    /// Opens the shares in `spec`. Must be called while this process has one thread.
    pub fn open(spec: &VmSpec, machine: &MachineSpec) -> io::Result<Self> {
        // The guest has already applied its own umask to the modes that it sends.
        rustix::process::umask(rustix::fs::Mode::empty());
        let descriptors = set_up_descriptor_budget()?;
        let watch_budget = watch_budget();
        let busy_poll = busy_poll_duration(machine);
        tracing::debug!(descriptors, watch_budget, ?busy_poll, "file server limits");

        let mounts_options = Options {
            descriptor_budget: descriptors / 4 * 3,
            watch_budget,
            strict: spec.strict_sync,
            eager_attributes: true,
            is_below_overlayfs: false,
            replay_groups: spec.replay_groups,
            guard: Some(spec.guard_rules.clone()),
        };
        let written_files = WrittenFiles::default();
        let record_writes = |share: &ShareSpec| written_files.layer_for(&share.path);
        let mounts = create_device(&spec.mounts, record_writes, mounts_options, busy_poll)?;
        if let Some(JournalSpec { folder, budget }) = &spec.journal {
            // This owner gets the changes that come before the first call.
            let boot = Owner { call: format!("boot:{}", std::process::id()), label: "boot".to_owned() };
            mounts.server.lock().start_journal(folder, *budget, boot)?;
        }

        let root_options = Options {
            descriptor_budget: descriptors / 4,
            watch_budget,
            strict: false,
            eager_attributes: false,
            is_below_overlayfs: true,
            replay_groups: spec.replay_groups,
            guard: None,
        };
        let root_parts = RootParts::new(&spec.root.shares);
        let root = create_device(&spec.root, |_| Box::new(root_parts.clone()), root_options, busy_poll)?;
        Ok(Self { root, root_parts, mounts, written_files })
    }
}

/// Sets this process's limit on descriptors, and returns how many of them the file servers may use together.
fn set_up_descriptor_budget() -> io::Result<usize> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let limit = maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum })?;
    // Opening the highest descriptor once grows the kernel's table to its full size. Growing it later, with threads
    // running, would stall a request for milliseconds each time.
    let highest = i32::try_from(limit - 1).map_err(io::Error::other)?;
    rustix::io::fcntl_dupfd_cloexec(io::stdin(), highest)?;
    usize::try_from(limit.saturating_sub(RESERVED_DESCRIPTORS).max(limit / 4)).map_err(io::Error::other)
}

/// Returns how many inotify watches each server may take. It is a quarter of the user's limit, so that some are left
/// for editors and other sessions.
fn watch_budget() -> usize {
    let text = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok_or_trace("read the inotify limit");
    let limit: usize = text.and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    limit / 4
}

/// Returns the longest that the devices busy-poll. They do not if that would take a core that the guest needs.
fn busy_poll_duration(machine: &MachineSpec) -> Duration {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
    match machine.kind {
        MachineKind::Qemu(_) if cores > machine.cpus.into() => QEMU_BUSY_POLL,
        // The poll is short, and gives way to any vCPU that wants its core.
        MachineKind::Kvm if cores > 1 => KVM_BUSY_POLL,
        _ => Duration::ZERO,
    }
}

/// `last_layer` makes one more layer for each share.
fn create_device(
    file_system: &FileSystemSpec,
    last_layer: impl Fn(&ShareSpec) -> Box<dyn Layer>,
    options: Options,
    busy_poll: Duration,
) -> io::Result<Fs> {
    // The folders are pinned before the server opens them, so one that is swapped in between counts as replaced.
    let mut folders = Vec::new();
    let mut shares = Vec::new();
    for share_spec in &file_system.shares {
        let folder = PinnedFolder::open(&share_spec.path)?;
        let mut share = share_spec.to_share();
        share.layers.push(Box::new(folder.clone()));
        share.layers.push(last_layer(share_spec));
        folders.push(folder);
        shares.push(share);
    }
    let server = Server::new(shares, options).map_err(io::Error::other)?;
    Ok(Fs::new(file_system.tag.clone(), server, busy_poll).with_folders(folders))
}
