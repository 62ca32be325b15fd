//! The set-up of the kernel that is the same for every session, and so is a part of a snapshot.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MoveMountFlags};
use rustix::process::{Resource, Rlimit};
use vmtool_trace::OrTrace;

use super::error::{BootContext, BootError};
use super::mounts::mount_file_system;
use super::user_files::HOST_NAME;
use crate::sys;

const MAX_OPEN_FILES: u64 = 65_536;

/// The mounts of `/sys`, `/proc` and `/dev`, each with those below it.
pub struct KernelFileSystems(Vec<(&'static str, File)>);

impl KernelFileSystems {
    /// Mounts them in the RAM disk.
    pub fn mount() -> Result<Self, BootError> {
        let mut mounts = Vec::new();
        for (fs_type, source, path) in
            [("sysfs", "sys", "/sys"), ("proc", "proc", "/proc"), ("devtmpfs", "dev", "/dev")]
        {
            mount_file_system(fs_type, source, path, "")?;
            mounts.push((path, File::open(path).context(format_args!("open {path}"))?));
        }
        mount_file_system("devpts", "pts", "/dev/pts", "mode=620,ptmxmode=666")?;
        mount_file_system("tmpfs", "shm", "/dev/shm", "mode=1777")?;
        // Without `favordynmods`, which needs Linux 6.0, each command waits for an RCU grace period to join its cgroup.
        if mount_file_system("cgroup2", "cgroup", "/sys/fs/cgroup", "favordynmods").is_err() {
            mount_file_system("cgroup2", "cgroup", "/sys/fs/cgroup", "")?;
        }
        for (name, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
            let link = format!("/dev/{name}");
            symlink(format!("/proc/self/{target}"), &link).context(format_args!("make {link}"))?;
        }
        create_static_nodes().context("make the device nodes")?;
        Ok(Self(mounts))
    }

    /// Moves them to the same paths in the root that the agent has entered since.
    pub fn move_to_current_root(self) -> Result<(), BootError> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        for (path, mount) in self.0 {
            fs::create_dir_all(path).context(format_args!("make {path}"))?;
            mount::move_mount(mount, c"", CWD, path, flags).context(format_args!("move {path} to the new root"))?;
        }
        Ok(())
    }
}

/// Creates the device nodes whose first use makes the kernel load their driver, and sets their usual permissions.
fn create_static_nodes() -> std::io::Result<()> {
    const MISC_MAJOR: u32 = 10;
    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in
        [("/dev/net/tun", 200, 0o666), ("/dev/fuse", 229, 0o666), ("/dev/loop-control", 237, 0o660)]
    {
        let mode = Mode::from_raw_mode(mode);
        // A driver that is built in has made its own.
        rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, mode, rustix::fs::makedev(MISC_MAJOR, minor)).ok();
        rustix::fs::chmod(path, mode)?;
    }
    Ok(())
}

/// Sets the host name, the kernel's tunables and the limit that commands inherit, and brings the loopback interface up.
pub fn configure() -> Result<(), BootError> {
    rustix::system::sethostname(HOST_NAME.as_bytes()).context("set the host name")?;
    // With overcommit, a command that needs too much memory meets the OOM killer, which the agent can detect and
    // report. Without it, an allocation fails, and each program reports that in its own way.
    fs::write("/proc/sys/vm/overcommit_memory", "1").context("allow overcommitting")?;
    // The default scales with the RAM, and a small guest's would be too low to watch a whole project.
    fs::write("/proc/sys/fs/inotify/max_user_watches", "524288").context("allow more watches")?;
    // Proactive compaction would wake an idle guest twice a second.
    fs::write("/proc/sys/vm/compaction_proactiveness", "0").ok_or_trace("turn off proactive compaction");
    let open_files = Rlimit { current: Some(MAX_OPEN_FILES), maximum: Some(MAX_OPEN_FILES) };
    rustix::process::setrlimit(Resource::Nofile, open_files).context("allow more open files")?;
    sys::bring_interface_up("lo", 0).context("bring up the loopback interface")
}
