//! Published ports: the host's loopback leads to a server on the guest's, over a stream for each connection.

use std::collections::BTreeSet;
use std::io;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use vmtool_base::sync::lock;
use vmtool_protocol::session::Published;
use vmtool_settings::config::Publication;

/// Further ones wait in the listeners' queues.
const MAX_CONNECTIONS: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// A guest could otherwise fill the user's screen.
const MAX_ANNOUNCEMENTS: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot publish on port {port} of the host: {cause}; choose another with HOST_PORT:GUEST_PORT, or 0:GUEST_PORT for any"
)]
pub struct PublishError {
    port: u16,
    cause: io::Error,
}

/// A VM, as far as its published ports need it.
pub trait GuestDialer: Send + Sync {
    /// Connects to a port on the guest's loopback. Neither the wait nor the connection may keep the VM alive.
    fn dial(self: Arc<Self>, guest_port: u16) -> Pin<Box<dyn Future<Output = io::Result<UnixStream>> + Send>>;
}

/// `None` until the first VM is up.
type CurrentGuest = Option<Weak<dyn GuestDialer>>;

/// A session's published ports. They outlive a VM, and lead to the next.
pub struct Ports {
    vm: watch::Sender<CurrentGuest>,
    room: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    published: Vec<Published>,
    listeners: JoinSet<()>,
    listening: BTreeSet<u16>,
    announced: BTreeSet<u16>,
}

impl Default for Ports {
    fn default() -> Self {
        Self { vm: watch::Sender::default(), room: Arc::new(Semaphore::new(MAX_CONNECTIONS)), state: Mutex::default() }
    }
}

impl Ports {
    pub fn lead_to(&self, vm: Weak<dyn GuestDialer>) {
        self.vm.send_replace(Some(vm));
    }

    pub fn published(&self) -> Vec<Published> {
        lock(&self.state).published.clone()
    }

    pub fn publish(&self, Publication { host_port, guest_port }: Publication) -> Result<Published, PublishError> {
        let mut state = lock(&self.state);
        if let Some(known) = state.published.iter().find(|known| **known == Published { host_port, guest_port }) {
            return Ok(*known);
        }
        let bind = || {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, host_port))?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?.port(), TcpListener::from_std(listener)?))
        };
        let (host_port, listener) = bind().map_err(|cause| PublishError { port: host_port, cause })?;
        state.listeners.spawn(accept_all(listener, guest_port, self.vm.subscribe(), self.room.clone()));
        state.published.push(Published { host_port, guest_port });
        Ok(Published { host_port, guest_port })
    }

    /// Takes the ports that the guest listens on now, and returns those to tell the user of. A test's server is gone
    /// before it is seen twice.
    pub fn newly_listening(&self, now: BTreeSet<u16>) -> Vec<u16> {
        let mut state = lock(&self.state);
        let is_news = |port: &&u16| {
            !state.announced.contains(port) && !state.published.iter().any(|known| known.guest_port == **port)
        };
        let room = MAX_ANNOUNCEMENTS - state.announced.len();
        let news: Vec<_> = state.listening.intersection(&now).filter(is_news).take(room).copied().collect();
        state.announced.extend(&news);
        state.listening = now;
        news
    }
}

async fn accept_all(
    listener: TcpListener,
    guest_port: u16,
    mut vm: watch::Receiver<CurrentGuest>,
    room: Arc<Semaphore>,
) {
    // Until the first VM is up, clients wait.
    vm.wait_for(Option::is_some).await.ok();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let permit = room.clone().acquire_owned().await;
        let current = vm.borrow().as_ref().and_then(Weak::upgrade);
        if let Some(vm) = current {
            tokio::spawn(async move { (forward(client, vm, guest_port).await, permit) });
        }
    }
}

async fn forward(client: TcpStream, vm: Arc<dyn GuestDialer>, guest_port: u16) -> io::Result<()> {
    let server = vm.dial(guest_port).await?;
    client.set_nodelay(true)?;
    vmtool_protocol::socket::both_ways(client, server).await;
    Ok(())
}
