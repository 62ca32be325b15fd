//! The guest's servers: which ports they listen on, and the host's connections to them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tokio::net::TcpStream;

use crate::sys::connect_to_host;

const LISTEN: &str = "0A";
const MAX_LISTED: usize = 64;

pub fn listening() -> BTreeSet<u16> {
    let mut ports = BTreeSet::new();
    for (summary, table) in [("sockstat", "tcp"), ("sockstat6", "tcp6")] {
        // Reading a table takes long even when it is empty.
        let is_unused = |line: &str| line.starts_with("TCP") && line.split(' ').nth(2) == Some("0");
        if fs::read_to_string(format!("/proc/net/{summary}")).is_ok_and(|text| !text.lines().any(is_unused))
            && let Ok(table) = File::open(format!("/proc/net/{table}"))
        {
            // Listeners come first.
            let rows = BufReader::new(table).lines().skip(1).map_while(|row| port_of_listener(&row.ok()?));
            ports.extend(rows.take(MAX_LISTED));
        }
    }
    ports
}

fn port_of_listener(row: &str) -> Option<u16> {
    let [_, local, _, LISTEN] = row.split_whitespace().take(4).collect::<Vec<_>>()[..] else { return None };
    u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok()
}

/// Joins the host's `stream` to the server on `port`, whichever loopback address that has chosen.
pub async fn forward(port: u16, stream: u32) -> io::Result<()> {
    let places = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|address| (address, port).into());
    let mut server = TcpStream::connect(&places[..]).await?;
    server.set_nodelay(true)?;
    let mut host = connect_to_host(stream)?;
    tokio::spawn(async move { vmtool_protocol::socket::both_ways(&mut host, &mut server).await });
    Ok(())
}
