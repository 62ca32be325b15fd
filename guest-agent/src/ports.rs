//! Finds the TCP ports on which the guest listens, and forwards the host's connections to them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::TcpStream;

use crate::sys::connect_to_host;

/// The state of a listening socket, as `/proc/net/tcp` writes it.
const TCP_LISTEN: &str = "0A";
/// The most listeners that are reported for each of IPv4 and IPv6.
const MAX_LISTENERS: usize = 64;

/// Returns the ports of the guest's listening TCP sockets.
pub fn listening() -> BTreeSet<u16> {
    let mut ports = BTreeSet::new();
    for (sockstat, table) in [("/proc/net/sockstat", "/proc/net/tcp"), ("/proc/net/sockstat6", "/proc/net/tcp6")] {
        // Reading a socket table is slow even when it is empty, so the count is checked first.
        if has_tcp_sockets(sockstat)
            && let Ok(table) = File::open(table)
        {
            // After its header, the table lists the listeners before all other sockets.
            let listeners = BufReader::new(table).lines().skip(1).map_while(|row| port_of_listener(&row.ok()?));
            ports.extend(listeners.take(MAX_LISTENERS));
        }
    }
    ports
}

/// Whether the file `sockstat` can be read, and lacks a line such as `TCP: inuse 0`.
fn has_tcp_sockets(sockstat: &str) -> bool {
    let counts_none = |line: &str| line.starts_with("TCP") && line.split(' ').nth(2) == Some("0");
    fs::read_to_string(sockstat).is_ok_and(|text| !text.lines().any(counts_none))
}

/// Parses a row of a socket table. Returns `None` unless the socket is listening.
fn port_of_listener(row: &str) -> Option<u16> {
    let columns: Vec<_> = row.split_whitespace().take(4).collect();
    let [_slot, local_address, _remote_address, TCP_LISTEN] = columns[..] else { return None };
    let (_, hex_port) = local_address.rsplit_once(':')?;
    u16::from_str_radix(hex_port, 16).ok()
}

/// Connects the host's stream at `vsock_port` to the guest's server on `tcp_port`, on either loopback address.
pub async fn forward(tcp_port: u16, vsock_port: u32) -> io::Result<()> {
    let addresses: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, tcp_port).into(), (Ipv6Addr::LOCALHOST, tcp_port).into()];
    let mut server = TcpStream::connect(&addresses[..]).await?;
    server.set_nodelay(true)?;
    let mut host = connect_to_host(vsock_port)?;
    tokio::spawn(async move { vmtool_protocol::socket::copy_bidirectional(&mut host, &mut server).await });
    Ok(())
}
