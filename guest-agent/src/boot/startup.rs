//! The first part of the boot, until the host has said what to set up. A snapshot is taken in the middle of it.
//!
//! Whatever happens before the snapshot is shared by all of its guests. So nothing there may use a device, or read a random
//! value that lasts, such as the boot id.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use vmtool_protocol::setup::{CONTROL_PORT, SNAPSHOT_READY_LINE, STARTUP_FILE, Setup, Startup};
use vmtool_trace::OrTrace;

use super::error::{BootContext, BootError};
use super::kernel_setup::{self, KernelFileSystems};
use crate::process::CgroupPool;
use crate::{clock, kernel_modules, sys};

const PLATFORM_DEVICES: &str = "/sys/bus/platform/devices";
const VIRTIO_MMIO_DRIVER: &str = "/sys/bus/platform/drivers/virtio-mmio";
/// The ACPI id of a virtio-mmio slot, with which its name begins.
const VIRTIO_MMIO_ID: &[u8] = b"LNRO0005";
/// How long the kernel gets to finish the work that its boot has deferred, so that no restored guest has to.
const SETTLE_TIME: Duration = Duration::from_millis(300);

/// What the rest of the boot starts from.
pub struct Started {
    pub setup: Setup,
    /// The connection to the host, on which JSON-RPC follows.
    pub control: UnixStream,
    /// These are opened early because the RAM disk is out of reach by the time they are loaded.
    pub balloon_modules: Vec<File>,
    pub kernel_file_systems: KernelFileSystems,
    pub cgroups: CgroupPool,
}

/// Loads the drivers, sets the kernel up, waits to be restored if the guest is for a snapshot, and receives the set-up.
pub fn run() -> Result<Started, BootError> {
    let mut start = Instant::now();
    let startup: Startup =
        fs::read(STARTUP_FILE).and_then(|json| Ok(serde_json::from_slice(&json)?)).context("read the start-up file")?;
    for module in &startup.modules {
        File::open(module).and_then(kernel_modules::load).context(format_args!("load {module}"))?;
    }
    let open = |path| File::open(path).ok_or_trace("open a balloon module");
    let balloon_modules = startup.balloon_modules.iter().filter_map(open).collect();
    let kernel_file_systems = KernelFileSystems::mount()?;
    kernel_setup::configure()?;
    let cgroups = CgroupPool::new().context("create the commands' cgroup")?;
    let random_device = File::open("/dev/urandom").context("open /dev/urandom")?;
    if startup.is_for_snapshot {
        start = wait_for_devices().context("wait for the snapshot")?;
    }
    let devices_took = start.elapsed();

    let mut control = sys::connect_to_host_blocking(CONTROL_PORT).context("connect to the host")?;
    let setup = receive_setup(&mut control).context("receive the set-up")?;
    sys::reseed_random_numbers(random_device.as_fd(), setup.entropy).context("reseed the random numbers")?;
    clock::catch_up(setup.now);
    if let Some(level) = &setup.trace_level {
        vmtool_trace::start_relayed(level).map_err(io::Error::other).context("start tracing")?;
    }
    tracing::debug!("startup: bind the devices took={devices_took:.1?}");
    tracing::debug!("startup: receive the set-up took={:.1?}", start.elapsed() - devices_took);
    Ok(Started { setup, control, balloon_modules, kernel_file_systems, cgroups })
}

/// Lets the host save the guest with no device bound, and binds the devices that it has when it is restored. Returns the
/// time of that restore.
fn wait_for_devices() -> io::Result<Instant> {
    let names = fs::read_dir(PLATFORM_DEVICES)?.map(|entry| Ok(entry?.file_name()));
    let mut slots = names.collect::<io::Result<Vec<_>>>()?;
    slots.retain(|name| name.as_bytes().starts_with(VIRTIO_MMIO_ID));
    slots.sort();
    let open = |name| File::options().write(true).open(format!("{VIRTIO_MMIO_DRIVER}/{name}"));
    let write_each_slot = |mut file: File| {
        for slot in &slots {
            // It fails for an empty slot. A device that should be there is missed later, and named then.
            file.write_all(slot.as_bytes()).ok();
        }
    };
    write_each_slot(open("unbind")?);
    let bind = open("bind")?;
    std::thread::sleep(SETTLE_TIME);

    writeln!(io::stdout(), "{SNAPSHOT_READY_LINE}")?;
    io::stdin().read_line(&mut String::new())?;
    let restored = Instant::now();
    write_each_slot(bind);
    Ok(restored)
}

fn receive_setup(control: &mut UnixStream) -> io::Result<Setup> {
    let mut length = [0; 4];
    control.read_exact(&mut length)?;
    let mut json = vec![0; u32::from_le_bytes(length) as usize];
    control.read_exact(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
