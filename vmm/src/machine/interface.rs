//! What the VMM process needs from either machine.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::control::{DiskSpec, NetSpec};
use crate::supervisor::Supervisor;
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;

/// The number of virtio-mmio slots that a guest knows. It is the same for every VM, so that one snapshot serves them all.
/// The devices are rng, balloon, net, vsock, two file systems and up to three disks.
pub const DEVICE_SLOTS: usize = 9;

/// The files and devices that are attached to either machine.
pub struct MachineParts {
    pub disks: Vec<(DiskSpec, File)>,
    /// The devices for the guest's root and for its mounts, in that order.
    pub file_systems: [Fs; 2],
    pub vsock: Vsock,
    pub net: NetSpec,
    /// The socket that carries the network device's Ethernet frames.
    pub frames: OwnedFd,
}

/// A guest that is ready to boot or to resume, but has no devices yet.
pub trait LoadedGuest {
    /// Attaches the devices. Must be called while this process has one thread, which must outlive the VM.
    fn attach(self: Box<Self>, parts: MachineParts, supervisor: &Supervisor) -> io::Result<Box<dyn Machine>>;
}

/// Runs a guest's vCPUs, and connects its virtio devices to it.
pub trait Machine {
    /// Returns QEMU's process id, if QEMU runs the guest.
    fn qemu_pid(&self) -> Option<u32>;

    /// Returns the counters of the vCPUs' exits, if the vCPUs are threads of this process.
    fn exit_counts(&self) -> Option<Arc<ExitCounts>>;

    /// Starts the threads that run the guest or serve its devices. It is called after the process is confined.
    fn start(&mut self, supervisor: &Supervisor) -> io::Result<()>;

    /// Ends whatever would outlive this process.
    fn stop(&mut self) -> io::Result<()>;
}

/// How often the vCPUs have left KVM for this process.
#[derive(Default)]
pub struct ExitCounts {
    pub io: AtomicU64,
    pub mmio_read: AtomicU64,
    pub mmio_write: AtomicU64,
    pub other: AtomicU64,
}

impl ExitCounts {
    pub fn by_reason(&self) -> BTreeMap<String, u64> {
        let counters =
            [("io", &self.io), ("mmioRead", &self.mmio_read), ("mmioWrite", &self.mmio_write), ("other", &self.other)];
        counters.into_iter().map(|(reason, count)| (reason.to_owned(), count.load(Ordering::Relaxed))).collect()
    }
}
