//! Configures the guest's network interfaces, its name server, and the certificates that it trusts.

use std::fs;
use std::os::unix::fs::symlink;

use vmtool_protocol::setup::Setup;

use super::error::{BootContext, BootError};
use super::user_files::replace_file;
use crate::sys;

const INTERFACE: &str = "eth0";

/// Brings the network up, and points the system's certificate stores at vmtool's.
pub fn configure(setup: &Setup) -> Result<(), BootError> {
    let network = &setup.network;
    sys::set_address(INTERFACE, network.address).context("give the network device its address")?;
    // The egress process accepts every frame whatever its MAC address, so ARP is not needed.
    sys::bring_interface_up(INTERFACE, libc::IFF_NOARP).context("bring up the network device")?;
    sys::add_default_route(network.gateway).context("add the default route")?;
    replace_file("/etc/resolv.conf", format!("nameserver {}\n", network.gateway))?;
    for (store, replacement) in &network.trust_stores {
        // A store that the guest does not have is skipped.
        if fs::remove_file(store).is_ok() {
            symlink(replacement, store).context(format_args!("replace {store}"))?;
        }
    }
    Ok(())
}
