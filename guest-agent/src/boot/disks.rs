//! The file systems that the root is made of, mounted in the RAM disk, where no command sees them.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};

use vmtool_protocol::setup::{IMAGE_DISK, KEPT_DISK, ROOT_TAG, SCRATCH_DISK, Setup};

use super::mounts::{mount_new, mount_share};
use super::{BootError, Step};
use crate::sys;

pub const SCRATCH: &str = "/scratch";
pub const KEPT: &str = "/kept";
const TOOLS: &str = "/tools";
/// The image, or the share of the host's tools.
pub const BASE: &str = "/tools/0";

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
            mount_new("ext4", &device(KEPT_DISK)?, KEPT, &format!("{options},commit=1"))?;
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

    /// Leaves a kept disk whole and clean. Nothing can be written afterwards.
    pub fn close(&self) {
        if self.is_kept {
            sys::freeze(self.state.as_fd()).ok();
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
