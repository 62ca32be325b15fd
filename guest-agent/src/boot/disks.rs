//! The file systems that the root is made of, mounted in the RAM disk, where no command sees them.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use vmtool_protocol::setup::{IMAGE_DISK, KEPT_DISK, ROOT_TAG, SCRATCH_DISK, Setup};

use super::mounts::{mount_new, mount_share};
use super::{BootError, Step};
use crate::sys;

pub const SCRATCH: &str = "/scratch";
pub const KEPT: &str = "/kept";
const TOOLS: &str = "/tools";
/// The image, or the share of the host's tools.
pub const BASE: &str = "/tools/0";
/// How long a shutdown may spend on giving free space back to the host.
const TRIM_BUDGET: Duration = Duration::from_secs(2);
const TRIM_STEP: u64 = 1 << 30;

pub struct Disks {
    /// The top of the kept disk if there is one, else of the scratch disk.
    state: File,
    is_kept: bool,
}

impl Disks {
    pub fn mount(setup: &Setup) -> Result<Self, BootError> {
        mount_new("devtmpfs", "dev", "/dev", "")?;
        mount_new("sysfs", "sys", "/sys", "")?;
        // The disks are made sparse, so their inode tables are zero already.
        let options = "noinit_itable,no_prefetch_block_bitmaps";
        mount_new("ext4", &device(SCRATCH_DISK)?, SCRATCH, &format!("{options},nobarrier"))?;
        if setup.is_kept {
            mount_new("ext4", &device(KEPT_DISK)?, KEPT, &format!("{options},commit=1,discard"))?;
        }
        if setup.has_image {
            mount_new("erofs", &device(IMAGE_DISK)?, BASE, "")?;
        } else {
            mount_share(ROOT_TAG, TOOLS)?;
        }
        let state = File::open(if setup.is_kept { KEPT } else { SCRATCH }).step("open the disk")?;
        Ok(Self { state, is_kept: setup.is_kept })
    }

    pub fn for_state(&self) -> BorrowedFd<'_> {
        self.state.as_fd()
    }

    /// So that a kill loses seconds of what was written to a kept disk, and not half a minute.
    pub fn hasten_writing(&self) -> Result<(), BootError> {
        let mut settings = ["dirty_expire_centisecs", "dirty_writeback_centisecs"].into_iter().filter(|_| self.is_kept);
        settings.try_for_each(|name| fs::write(format!("/proc/sys/vm/{name}"), "100")).step("hasten the write-back")
    }

    /// Flushes a kept disk, and fails if any write to it has been lost since the boot. Nothing can be written afterwards.
    pub fn close(&self) -> io::Result<()> {
        if !self.is_kept {
            return Ok(());
        }
        // Unlike freezing, this reports earlier failures of the write-back, as when the host's disk was full.
        let synced = rustix::fs::syncfs(&self.state);
        sys::freeze(self.state.as_fd())?;
        self.trim();
        Ok(synced?)
    }

    /// The mount discards freed blocks in the background. This covers the latest, and those that a kill has left.
    fn trim(&self) {
        let start = Instant::now();
        for offset in (0..).map(|step| step * TRIM_STEP) {
            // It fails beyond the end of the disk.
            if start.elapsed() > TRIM_BUDGET || sys::trim(self.state.as_fd(), offset, TRIM_STEP).is_err() {
                break;
            }
        }
    }
}

/// The two machines present their disks in different orders.
fn device(serial: &str) -> Result<String, BootError> {
    let has_serial =
        |name: &&str| fs::read(format!("/sys/block/{name}/serial")).is_ok_and(|its| its == serial.as_bytes());
    let name = ["vda", "vdb", "vdc"].into_iter().find(has_serial).ok_or(rustix::io::Errno::NODEV);
    name.map(|name| format!("/dev/{name}")).step(format_args!("find the {serial} disk"))
}
