//! Looks names up with the host's resolver, and makes TCP connections. It applies no rule: its callers do.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use vmtool_base::sync::lock;
use vmtool_egress::rules::{Host, Target};

/// How long a lookup is cached. It is long enough for the guest's lookup and its connections to need only one.
const CACHE_TIME: Duration = Duration::from_secs(10);
/// How long one address gets before the next is tried in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 8;

/// The host's resolver, with a short cache.
#[derive(Default)]
pub struct Resolver {
    /// The addresses of each name, with the time of its lookup.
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

/// Whether `address` is one of this host's own. Connecting a UDP socket only picks a route, and sends nothing.
pub fn is_own(address: IpAddr) -> bool {
    let unbound = if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let source =
        UdpSocket::bind(unbound).and_then(|socket| socket.connect((address, 1)).and_then(|()| socket.local_addr()));
    source.is_ok_and(|source| source.ip() == address)
}

/// Connects to whichever of `addresses` answers first. As in Happy Eyeballs (RFC 8305), the attempts are staggered and
/// alternate between the address families, so that a dead IPv6 route costs only a moment.
pub async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (first_family, other_family): (Vec<SocketAddr>, Vec<_>) =
        addresses.iter().partition(|address| address.is_ipv6() == addresses[0].is_ipv6());
    let interleaved: Vec<_> = (0..MAX_ATTEMPTS / 2)
        .flat_map(|index| [first_family.get(index), other_family.get(index)])
        .flatten()
        .copied()
        .collect();
    let mut untried = interleaved.into_iter();
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        let Ok(finished) = tokio::time::timeout(ATTEMPT_DELAY, attempts.join_next()).await else { continue };
        let Some(attempt) = finished else { return Err(last_error) };
        match attempt? {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Err(error) => last_error = error,
        }
    }
}
