//! Mounts the file systems from which the root is built, and flushes the kept disk at shutdown.
//!
//! They are mounted in the RAM disk, where commands cannot see them.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use vmtool_protocol::setup::{IMAGE_DISK, KEPT_DISK, ROOT_TAG, SCRATCH_DISK, Setup};

use super::error::{BootContext, BootError};
use super::mounts::{mount_file_system, mount_virtio_fs};
use crate::sys;

pub const SCRATCH_MOUNT: &str = "/scratch";
pub const KEPT_MOUNT: &str = "/kept";
pub const TOOLS_MOUNT: &str = "/tools";
/// The lowest layer of the root, which is either the image or the share of the host's tools.
pub const BASE_LAYER: &str = "/tools/0";
/// How long a shutdown may spend on giving free space back to the host.
const TRIM_TIMEOUT: Duration = Duration::from_secs(2);
/// How much of the disk one `FITRIM` covers. The timeout is checked between them.
const TRIM_CHUNK_BYTES: u64 = 1 << 30;

/// The mounted disks.
pub struct Disks {
    /// The root folder of the scratch disk.
    pub scratch_root: Arc<File>,
    writable_root: File,
    is_kept: bool,
}

impl Disks {
    /// Mounts the scratch disk, the kept disk if there is one, and the base layer.
    pub fn mount(setup: &Setup) -> Result<Self, BootError> {
        // The disks are created as sparse files, so their inode tables are already zero.
        let options = "noinit_itable,no_prefetch_block_bitmaps";
        mount_file_system("ext4", &find_device(SCRATCH_DISK)?, SCRATCH_MOUNT, &format!("{options},nobarrier"))?;
        if setup.is_kept {
            mount_file_system("ext4", &find_device(KEPT_DISK)?, KEPT_MOUNT, &format!("{options},commit=1,discard"))?;
        }
        if setup.has_image {
            mount_file_system("erofs", &find_device(IMAGE_DISK)?, BASE_LAYER, "")?;
        } else {
            mount_virtio_fs(ROOT_TAG, TOOLS_MOUNT)?;
        }
        let writable_mount = if setup.is_kept { KEPT_MOUNT } else { SCRATCH_MOUNT };
        let writable_root = File::open(writable_mount).context("open the disk")?;
        let scratch_root = File::open(SCRATCH_MOUNT).context("open the scratch disk")?.into();
        Ok(Self { scratch_root, writable_root, is_kept: setup.is_kept })
    }

    /// Returns the root folder of the disk that commands write to: the kept disk if there is one, else
    /// the scratch disk.
    pub fn writable_root(&self) -> BorrowedFd<'_> {
        self.writable_root.as_fd()
    }

    /// Makes the kernel write dirty pages back sooner, if there is a kept disk.
    ///
    /// A VM that is killed then loses a few seconds of writes, instead of half a minute.
    pub fn shorten_writeback_delay(&self) -> Result<(), BootError> {
        if self.is_kept {
            for sysctl in ["dirty_expire_centisecs", "dirty_writeback_centisecs"] {
                fs::write(format!("/proc/sys/vm/{sysctl}"), "100").context("shorten the write-back delay")?;
            }
        }
        Ok(())
    }

    /// Flushes and freezes the kept disk, if there is one. Nothing can be written to it afterwards.
    ///
    /// Fails if any write to it has been lost since the boot.
    pub fn close(&self) -> io::Result<()> {
        if !self.is_kept {
            return Ok(());
        }
        // Unlike freezing, `syncfs` reports earlier write-back errors, such as those of a full disk on the host.
        let synced = rustix::fs::syncfs(&self.writable_root);
        sys::freeze(self.writable_root())?;
        self.trim();
        Ok(synced?)
    }

    /// Discards the disk's free blocks, so that the host can reuse the space.
    ///
    /// The `discard` mount option does this in the background, but misses the blocks that were freed just before a
    /// shutdown or a kill.
    fn trim(&self) {
        let start = Instant::now();
        let mut offset = 0;
        // `FITRIM` fails beyond the end of the disk, which ends the loop.
        while start.elapsed() <= TRIM_TIMEOUT && sys::trim(self.writable_root(), offset, TRIM_CHUNK_BYTES).is_ok() {
            offset += TRIM_CHUNK_BYTES;
        }
    }
}

/// Returns the path of the block device that has `serial`. The kvm and qemu machines order their disks differently.
fn find_device(serial: &str) -> Result<String, BootError> {
    for name in ["vda", "vdb", "vdc"] {
        if fs::read(format!("/sys/block/{name}/serial")).is_ok_and(|found| found == serial.as_bytes()) {
            return Ok(format!("/dev/{name}"));
        }
    }
    Err(Errno::NODEV).context(format_args!("find the {serial} disk"))
}
