//! The guest's interfaces and name server, and the certificates that it trusts.

use std::fs;
use std::os::unix::fs::symlink;

use vmtool_protocol::setup::Setup;

use super::user_files::replace;
use super::{BootError, Step};
use crate::sys;

const DEVICE: &str = "eth0";

pub fn configure(setup: &Setup) -> Result<(), BootError> {
    let network = &setup.network;
    sys::raise_interface("lo", 0).step("raise the loopback interface")?;
    sys::set_address(DEVICE, network.address).step("give the network device its address")?;
    // The other end takes every frame, and needs no ARP.
    sys::raise_interface(DEVICE, libc::IFF_NOARP).step("raise the network device")?;
    sys::add_default_route(network.gateway).step("add the default route")?;
    replace("/etc/resolv.conf", format!("nameserver {}\n", network.gateway))?;
    for (store, ours) in &network.trust_stores {
        // One that the guest does not have needs no replacing.
        if fs::remove_file(store).is_ok() {
            symlink(ours, store).step(format_args!("replace {store}"))?;
        }
    }
    Ok(())
}
