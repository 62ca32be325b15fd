//! Looks names up with the host's resolver, and connects. Its callers have decided that it may.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use vmtool_base::sync::lock;
use vmtool_egress::rules::{Host, Target};

/// Long enough that a look-up and the connections after it cost one question.
const CACHE_TIME: Duration = Duration::from_secs(10);
/// How long one address gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 8;

#[derive(Default)]
pub struct Resolver {
    recent: Mutex<HashMap<String, (Instant, Vec<IpAddr>)>>,
}

impl Resolver {
    pub async fn addresses(&self, Target { host, port }: &Target) -> io::Result<Vec<SocketAddr>> {
        let addresses = match host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => self.look_up(name).await?,
        };
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, *port)).collect())
    }

    async fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        lock(&self.recent).retain(|_, (time, _)| time.elapsed() < CACHE_TIME);
        if let Some((_, addresses)) = lock(&self.recent).get(name) {
            return Ok(addresses.clone());
        }
        let addresses: Vec<_> =
            tokio::net::lookup_host((name, 0)).await?.map(|found| found.ip().to_canonical()).collect();
        lock(&self.recent).insert(name.to_owned(), (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

/// Whether it is one of this host's own. Asking the kernel for a route sends nothing.
pub fn is_own(address: IpAddr) -> bool {
    let unbound = if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let source =
        UdpSocket::bind(unbound).and_then(|socket| socket.connect((address, 1)).and_then(|()| socket.local_addr()));
    source.is_ok_and(|source| source.ip() == address)
}

/// The first of `addresses` to answer, so that a dead IPv6 route costs only a moment.
pub async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (first, second): (Vec<SocketAddr>, Vec<_>) =
        addresses.iter().partition(|address| address.is_ipv6() == addresses[0].is_ipv6());
    let mut in_turns = (0..MAX_ATTEMPTS / 2)
        .flat_map(|turn| [first.get(turn), second.get(turn)])
        .flatten()
        .copied()
        .collect::<Vec<_>>()
        .into_iter();
    let (mut attempts, mut failure) = (JoinSet::new(), io::Error::from(io::ErrorKind::AddrNotAvailable));
    loop {
        in_turns.next().map(|address| attempts.spawn(TcpStream::connect(address)));
        match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
            Ok(None) => return Err(failure),
            Ok(Some(attempt)) => match attempt? {
                Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
                Err(error) => failure = error,
            },
            Err(_) => {}
        }
    }
}
