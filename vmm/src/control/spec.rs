//! The description of a VM, which the bridge sends in two steps when the VMM starts.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_confine::fd_passing;
use vmtool_share_fs::overlay::OverlaySpec;
use vmtool_share_fs::{ContentFilter, ContentRules, Layer, ReadOnly, ReplayGroups, Rules, Share, View};

/// The machine, without its devices.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MachineSpec {
    /// What runs the guest's instructions.
    pub kind: MachineKind,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The size of its RAM in MiB.
    pub memory_mib: u32,
}

impl MachineSpec {
    pub(crate) fn memory_size(&self) -> usize {
        (self.memory_mib as usize) << 20
    }

    /// Sends the machine's description and what it starts from.
    pub fn send(&self, source: &BootSource, mut socket: &UnixStream) -> io::Result<()> {
        let json = serde_json::to_vec(&(self, matches!(source, BootSource::Snapshot(_))))?;
        socket.write_all(&[&json.len().to_ne_bytes()[..], &json].concat())?;
        match source {
            BootSource::Kernel(KernelFiles { kernel, initrd }) => {
                fd_passing::send(socket, &[0], &[kernel.as_fd(), initrd.as_fd()])
            }
            BootSource::Snapshot(file) => fd_passing::send(socket, &[0], &[file.as_fd()]),
        }
    }

    pub(crate) fn receive(mut socket: &UnixStream) -> io::Result<(Self, BootSource)> {
        let mut length = [0; size_of::<usize>()];
        socket.read_exact(&mut length)?;
        let mut json = vec![0; usize::from_ne_bytes(length)];
        socket.read_exact(&mut json)?;
        let (spec, is_snapshot) = serde_json::from_slice(&json)?;
        if is_snapshot {
            let [file] = fd_passing::receive(socket, &mut [0])?;
            return Ok((spec, BootSource::Snapshot(file.into())));
        }
        let [kernel, initrd] = fd_passing::receive(socket, &mut [0])?.map(File::from);
        Ok((spec, BootSource::Kernel(KernelFiles { kernel, initrd })))
    }
}

/// What a guest starts from.
pub enum BootSource {
    /// A cold boot.
    Kernel(KernelFiles),
    /// A file from [`crate::make_snapshot`], which was made with the same [`MachineSpec`].
    Snapshot(File),
}

/// The files of a cold boot.
pub struct KernelFiles {
    /// The kernel, as an ELF file. The qemu machine needs either an ELF file with a PVH entry point, or a bzImage.
    pub kernel: File,
    /// The initial RAM disk.
    pub initrd: File,
}

/// The open files and sockets behind a VM's devices. They are passed as descriptors, so none needs a name on disk.
pub struct VmFiles {
    /// The backing file of each disk in [`VmSpec::disks`], in the same order.
    pub disks: Vec<File>,
    /// The socket on which the bridge offers vsock streams; see [`vmtool_confine::stream_offers`].
    pub stream_offers: OwnedFd,
    /// A non-blocking datagram socket to the egress process. Each datagram is one Ethernet frame.
    pub frames: OwnedFd,
}

impl VmFiles {
    /// Passes the files over `socket`. The first message holds the number of disks, and each disk follows in its own.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        let disk_count = u8::try_from(self.disks.len()).map_err(io::Error::other)?;
        let files = [self.stream_offers.as_fd(), self.frames.as_fd()];
        fd_passing::send(&socket, &[disk_count], &files)?;
        for disk in &self.disks {
            fd_passing::send(&socket, &[0], &[disk.as_fd()])?;
        }
        Ok(())
    }

    pub(crate) fn receive(socket: impl AsFd) -> io::Result<Self> {
        let mut disk_count = [0];
        let [stream_offers, frames] = fd_passing::receive(&socket, &mut disk_count)?;
        let mut disks = Vec::new();
        for _ in 0..disk_count[0] {
            let [disk] = fd_passing::receive(&socket, &mut [0])?;
            disks.push(disk.into());
        }
        Ok(Self { disks, stream_offers, frames })
    }
}

/// The settings of one block device.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskSpec {
    /// The serial number, by which the guest tells the disks apart.
    pub serial: String,
    /// How the disk handles writes.
    pub mode: DiskMode,
}

/// How a disk handles writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskMode {
    /// Writes fail.
    ReadOnly,
    /// Writes need not outlive the VM, so a flush does nothing.
    Scratch,
    /// A flush puts writes on the host's disk, and a discard gives their space back.
    Persistent,
}

/// The machine that runs the guest's instructions.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum MachineKind {
    /// vmtool's own machine, on hardware virtualisation.
    Kvm,
    /// Emulation by the QEMU program at this path.
    Qemu(PathBuf),
}

/// The settings of a VM's devices.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VmSpec {
    /// Its disks.
    pub disks: Vec<DiskSpec>,
    /// The file system that becomes the guest's root.
    pub root: FileSystemSpec,
    /// The file system of the workspace and the other mounts.
    pub mounts: FileSystemSpec,
    /// Whether to find the host's changes to `mounts` by comparing files, as well as by inotify events.
    pub strict_sync: bool,
    /// The rules of the guard on `mounts`.
    pub guard_rules: Rules,
    /// The group ids that mark the requests with which the agent refreshes the guest's caches.
    pub replay_groups: ReplayGroups,
    /// Its network device.
    pub net: NetSpec,
    /// The journal of the guest's changes to `mounts`, if one is kept.
    pub journal: Option<JournalSpec>,
}

/// The settings of the journal, which saves what the guest's changes destroy.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JournalSpec {
    /// The folder that holds the journal's steps.
    pub folder: PathBuf,
    /// The most bytes to save for one call.
    pub budget: u64,
}

/// The settings that the network device reports to the guest.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct NetSpec {
    /// The device's MAC address.
    pub mac: [u8; 6],
    /// The size of the largest IP packet.
    pub mtu: u16,
}

/// The settings of one virtio-fs device.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileSystemSpec {
    /// The name by which the guest mounts it.
    pub tag: String,
    /// Its shares, which the guest sees as the folders `0`, `1` and so on.
    pub shares: Vec<ShareSpec>,
}

/// A host folder to serve, and which parts of it the guest sees. Every path is canonical and absolute.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareSpec {
    /// The folder.
    pub path: PathBuf,
    /// Whether the guest may change it.
    pub writable: bool,
    /// The paths in it to show. To show everything, list the folder itself.
    pub shown: Vec<PathBuf>,
    /// Paths under which to show only what every user of the host can read.
    pub shown_if_world_readable: Vec<PathBuf>,
    /// Folders to show even if nothing in them is shown.
    pub bare_folders: Vec<PathBuf>,
    /// Paths never to show.
    pub hidden: Vec<PathBuf>,
    /// For a share of `/`, the further conditions on what is shown.
    pub content_rules: Option<ContentRules>,
    /// The overlay that takes all or some of the guest's changes.
    pub overlay: Option<OverlaySpec>,
}

impl ShareSpec {
    /// Builds the file server's share, with the layers that enforce these settings.
    pub fn to_share(&self) -> Share {
        let mut layers: Vec<Box<dyn Layer>> = Vec::new();
        if !self.writable {
            layers.push(Box::new(ReadOnly));
        }
        if let Some(view) = self.view() {
            layers.push(Box::new(view));
        }
        if let Some(rules) = &self.content_rules {
            layers.push(Box::new(ContentFilter::new(rules.clone())));
        }
        // A user who shares a single file wants that file, even if the guard would hide it as a secret.
        Share {
            path: self.path.clone(),
            layers,
            is_guarded: self.single_file().is_none(),
            overlay: self.overlay.clone(),
        }
    }

    /// Returns the one file that the share shows, if it shows nothing else.
    pub fn single_file(&self) -> Option<&Path> {
        match &self.shown[..] {
            [only] if *only != self.path && self.bare_folders.is_empty() => Some(only),
            _ => None,
        }
    }

    /// Builds the layer that hides parts of the folder, or returns `None` if the guest sees all of it.
    fn view(&self) -> Option<View> {
        let hidden = self.relative_paths(&self.hidden);
        if hidden.is_empty() && self.shown.contains(&self.path) {
            return None;
        }
        let mut view = View::default();
        for path in self.relative_paths(&self.shown) {
            view.show(path);
        }
        for path in self.relative_paths(&self.shown_if_world_readable) {
            view.show_world_readable(path);
        }
        for path in self.relative_paths(&self.bare_folders) {
            view.show_bare_folder(path);
        }
        for path in hidden {
            view.hide(path);
        }
        Some(view)
    }

    /// Makes `paths` relative to the share's folder, and leaves out those that lie outside it.
    fn relative_paths<'p>(&self, paths: &'p [PathBuf]) -> Vec<&'p Path> {
        paths.iter().filter_map(|path| path.strip_prefix(&self.path).ok()).collect()
    }
}
