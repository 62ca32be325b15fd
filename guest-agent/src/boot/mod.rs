//! From the RAM disk to a guest that can run commands, and its end.

mod disks;
mod mounts;
mod network;
mod root;
mod shares;
mod user_files;

use std::fs::{self, File};
use std::io;

use rustix::process::{Resource, Rlimit};
use rustix::system::{self, RebootCommand};
use vmtool_protocol::setup::{SETUP_FILE, Setup};

pub use disks::Disks;

const HOST_NAME: &str = "vmtool";
const MAX_OPEN_FILES: u64 = 65_536;

/// A step of the boot failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct BootError {
    step: String,
    cause: io::Error,
}

trait Step<T> {
    fn step(self, step: impl std::fmt::Display) -> Result<T, BootError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl std::fmt::Display) -> Result<T, BootError> {
        self.map_err(|cause| BootError { step: step.to_string(), cause: cause.into() })
    }
}

pub fn boot() -> Result<(Setup, Disks), BootError> {
    let setup: Setup =
        serde_json::from_slice(&fs::read(SETUP_FILE).step("read the set-up")?).step("parse the set-up")?;
    for module in &setup.modules {
        File::open(module).and_then(crate::modules::load).step(format_args!("load {module}"))?;
    }
    let balloon = setup.balloon_modules.iter().flat_map(File::open).collect();
    let disks = Disks::mount(&setup)?;
    root::enter(&setup, || {
        user_files::create(&setup)?;
        network::configure(&setup)?;
        shares::make_places(&setup)
    })?;
    shares::mount(&setup)?;
    disks.hasten_writing()?;

    system::sethostname(HOST_NAME.as_bytes()).step("set the host name")?;
    // So that a command that wants too much is killed and reported, not left to fail in its own words.
    fs::write("/proc/sys/vm/overcommit_memory", "1").step("allow overcommitting")?;
    // The defaults follow the RAM, and a small guest's would not cover a project.
    fs::write("/proc/sys/fs/inotify/max_user_watches", "524288").step("allow more watches")?;
    // It would wake an idle guest twice a second.
    fs::write("/proc/sys/vm/compaction_proactiveness", "0").ok();
    let open_files = Rlimit { current: Some(MAX_OPEN_FILES), maximum: Some(MAX_OPEN_FILES) };
    rustix::process::setrlimit(Resource::Nofile, open_files).step("allow more open files")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(setup.user.umask));
    crate::memory::load_balloon_later(balloon);
    Ok((setup, disks))
}

pub fn power_off() -> ! {
    system::reboot(RebootCommand::PowerOff).ok();
    // The kernel panics when PID 1 exits, which ends the VM too.
    std::process::exit(1)
}
