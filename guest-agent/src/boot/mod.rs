//! Takes the guest from its initial RAM disk to a system that can run commands, and powers it off at the end.

mod accounts;
mod disks;
mod error;
mod kernel_setup;
mod mounts;
mod network;
mod root;
mod shares;
mod startup;
mod user_files;
#[cfg(target_arch = "x86_64")]
mod watchpoints;

use std::fs;
use std::os::unix::net::UnixStream;

use rustix::system::{self, RebootCommand};
use vmtool_protocol::setup::{Setup, User};
use vmtool_trace::{OrTrace, Stopwatch};

pub use disks::Disks;
use error::{BootContext, BootError};

use crate::process::CgroupPool;
use crate::refresh::{Refresher, RootRefresher};
use crate::{containers, memory, modprobe, sudo};

/// What the agent keeps of the boot.
pub struct Booted {
    pub setup: Setup,
    pub disks: Disks,
    pub cgroups: CgroupPool,
    pub root_refresher: RootRefresher,
}

/// Builds the guest that the host describes, and moves the agent into its root. Also returns the connection to the host.
pub fn boot() -> Result<(Booted, UnixStream), BootError> {
    let startup::Started { setup, control, balloon_modules, kernel_file_systems, cgroups } = startup::run()?;
    let mut stopwatch = Stopwatch::start("boot");
    let disks = Disks::mount(&setup)?;
    let lower_layer = Refresher::open(disks::TOOLS_MOUNT).context("open the root's lower layer")?;
    stopwatch.lap("mount the disks");

    root::build_and_enter(&setup, || {
        stopwatch.lap("mount the overlay");
        user_files::create(&setup)?;
        accounts::create(&setup)?;
        if setup.allows_sudo {
            sudo::link_if_missing().context("provide sudo")?;
        }
        // An image may have a program of its own there.
        modprobe::link().ok_or_trace("provide modprobe");
        stopwatch.lap("write the user's files");
        network::configure(&setup)?;
        stopwatch.lap("configure the network");
        shares::create_mount_points_and_links(&setup)?;
        stopwatch.lap("create the mount points");
        #[cfg(target_arch = "x86_64")]
        watchpoints::disable_if_emulated();
        stopwatch.lap("turn off hardware watchpoints");
        Ok(())
    })?;
    kernel_file_systems.move_to_current_root()?;
    stopwatch.lap("enter the root");

    shares::mount(&setup)?;
    stopwatch.lap("mount the shares");

    disks.shorten_writeback_delay()?;
    configure_user(&setup.user);
    if setup.allows_sudo {
        sudo::mount_program().context("provide sudo")?;
    }
    modprobe::register().context("let the kernel load modules")?;
    containers::mount_storage(disks.writable_root(), containers::PODMAN_STORAGE).ok_or_trace("mount Podman's storage");
    memory::load_balloon_later(balloon_modules);
    stopwatch.lap("configure the system");
    Ok((Booted { setup, disks, cgroups, root_refresher: RootRefresher::new(lower_layer) }, control))
}

/// Sets the login user and the umask that commands inherit.
fn configure_user(user: &User) {
    // `logname` and `getlogin` take the user from here. A kernel without auditing has no such file.
    fs::write("/proc/self/loginuid", user.uid.to_string()).ok_or_trace("set the login user");
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(user.umask));
}

/// Ends the VM.
pub fn power_off() -> ! {
    system::reboot(RebootCommand::PowerOff).ok_or_trace("power off");
    // The kernel panics when PID 1 exits, which ends the VM too.
    std::process::exit(1)
}
