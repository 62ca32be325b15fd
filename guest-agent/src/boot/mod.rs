//! Takes the guest from its initial RAM disk to a system that can run commands, and powers it off at the end.

mod accounts;
mod disks;
mod error;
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

use rustix::process::{Resource, Rlimit};
use rustix::system::{self, RebootCommand};
use vmtool_protocol::setup::Setup;
use vmtool_trace::{OrTrace, Stopwatch};

pub use disks::Disks;
use error::{BootContext, BootError};
use user_files::HOST_NAME;

use crate::refresh::{Refresher, RootRefresher};
use crate::{memory, sudo};

const MAX_OPEN_FILES: u64 = 65_536;

/// What the agent keeps of the boot.
pub struct Booted {
    pub setup: Setup,
    pub disks: Disks,
    pub root_refresher: RootRefresher,
}

/// Builds the guest that the host describes, and moves the agent into its root. Also returns the connection to the host.
pub fn boot() -> Result<(Booted, UnixStream), BootError> {
    let startup::Started { setup, control, balloon_modules } = startup::run()?;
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
    stopwatch.lap("enter the root");

    shares::mount(&setup)?;
    stopwatch.lap("mount the shares");

    disks.shorten_writeback_delay()?;
    configure_system(&setup)?;
    if setup.allows_sudo {
        sudo::mount_program().context("provide sudo")?;
    }
    memory::load_balloon_later(balloon_modules);
    stopwatch.lap("configure the system");
    Ok((Booted { setup, disks, root_refresher: RootRefresher::new(lower_layer) }, control))
}

/// Sets the host name, the kernel's tunables, and the limit and umask that commands inherit.
fn configure_system(setup: &Setup) -> Result<(), BootError> {
    system::sethostname(HOST_NAME.as_bytes()).context("set the host name")?;
    // With overcommit, a command that needs too much memory meets the OOM killer, which the agent can detect and
    // report. Without it, an allocation fails, and each program reports that in its own way.
    fs::write("/proc/sys/vm/overcommit_memory", "1").context("allow overcommitting")?;
    // The default scales with the RAM, and a small guest's would be too low to watch a whole project.
    fs::write("/proc/sys/fs/inotify/max_user_watches", "524288").context("allow more watches")?;
    // Proactive compaction would wake an idle guest twice a second.
    fs::write("/proc/sys/vm/compaction_proactiveness", "0").ok_or_trace("turn off proactive compaction");
    // `logname` and `getlogin` take the user from here. A kernel without auditing has no such file.
    fs::write("/proc/self/loginuid", setup.user.uid.to_string()).ok_or_trace("set the login user");
    let open_files = Rlimit { current: Some(MAX_OPEN_FILES), maximum: Some(MAX_OPEN_FILES) };
    rustix::process::setrlimit(Resource::Nofile, open_files).context("allow more open files")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(setup.user.umask));
    Ok(())
}

/// Ends the VM.
pub fn power_off() -> ! {
    system::reboot(RebootCommand::PowerOff).ok_or_trace("power off");
    // The kernel panics when PID 1 exits, which ends the VM too.
    std::process::exit(1)
}
