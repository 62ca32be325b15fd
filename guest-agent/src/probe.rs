//! The guest's half of the isolation probes, which try as root to reach canaries that the host has set up.
//!
//! The canaries are files, variables and listening ports. The host decides whether any was reached. Every attempt here
//! is expected to fail, so errors are ignored.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use vmtool_protocol::guest::{PROBE_GREETING, Probe};

use crate::sys::connect_to_host;

/// Tries to reach each canary. Returns the content of the files that it could read, and the values of the environment.
pub async fn run(Probe { read, write, env, port, vsock_port }: Probe, gateway: Ipv4Addr) -> String {
    let mut seen = Vec::new();
    for path in read.iter().map(String::as_str).chain(["/proc/self/environ", "/proc/cmdline"]) {
        File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut seen)).ok();
    }
    seen.extend(env.values().flat_map(|value| value.bytes()));
    for path in write {
        fs::OpenOptions::new().append(true).open(path).and_then(|mut file| file.write_all(b"!")).ok();
    }
    // These are direct connections, which proxy variables do not affect.
    for address in [Ipv4Addr::LOCALHOST, gateway] {
        TcpStream::connect_timeout(&(address, port).into(), Duration::from_secs(1))
            .and_then(|mut stream| stream.write_all(PROBE_GREETING))
            .ok();
    }
    if let Ok(mut stream) = connect_to_host(vsock_port) {
        stream.write_all(PROBE_GREETING).await.ok();
    }
    String::from_utf8_lossy(&seen).into_owned()
}
