//! Published ports. Each connection to one on the host's loopback is forwarded, over a vsock stream of its own, to a
//! server on the guest's loopback.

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
use vmtool_trace::OrTrace;

/// The most connections that are forwarded at once. Further ones wait in the listeners' queues.
const MAX_CONNECTIONS: usize = 256;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The most new servers that the user is told about. A guest could otherwise fill their screen.
const MAX_ANNOUNCEMENTS: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot publish on port {port} of the host: {cause}; choose another with HOST_PORT:GUEST_PORT, or 0:GUEST_PORT for any"
)]
/// A port of the host could not be bound.
pub struct PublishError {
    port: u16,
    cause: io::Error,
}

/// A VM, as far as its published ports need it.
pub trait GuestDialer: Send + Sync {
    /// Connects to a port on the guest's loopback. Neither the wait nor the connection may keep the VM alive.
    fn dial(self: Arc<Self>, guest_port: u16) -> Pin<Box<dyn Future<Output = io::Result<UnixStream>> + Send>>;
}

/// The VM that connections go to. It is `None` until the first VM is up.
type CurrentGuest = Option<Weak<dyn GuestDialer>>;

/// A session's published ports. They outlive a VM, and then forward to the next one.
pub struct PublishedPorts {
    vm: watch::Sender<CurrentGuest>,
    connection_slots: Arc<Semaphore>,
    state: Mutex<PortsState>,
}

#[derive(Default)]
struct PortsState {
    published: Vec<Published>,
    listeners: JoinSet<()>,
    /// The ports that the guest listened on at the last heartbeat.
    listening: BTreeSet<u16>,
    /// The ports that the user has been told about.
    announced: BTreeSet<u16>,
}

impl Default for PublishedPorts {
    fn default() -> Self {
        Self {
            vm: watch::Sender::default(),
            connection_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            state: Mutex::default(),
        }
    }
}

impl PublishedPorts {
    /// Forwards new connections to `vm` from now on.
    pub fn set_guest(&self, vm: Weak<dyn GuestDialer>) {
        self.vm.send_replace(Some(vm));
    }

    pub fn published(&self) -> Vec<Published> {
        lock(&self.state).published.clone()
    }

    /// Listens on the host port, or on any free one if that is 0. Publishing the same pair again changes nothing.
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
        state.listeners.spawn(accept_all(listener, guest_port, self.vm.subscribe(), self.connection_slots.clone()));
        state.published.push(Published { host_port, guest_port });
        Ok(Published { host_port, guest_port })
    }

    /// Takes the ports that the guest listens on now, and returns those to tell the user about. A port must be seen
    /// twice in a row, which leaves out the short-lived servers of tests.
    pub fn newly_listening(&self, now: BTreeSet<u16>) -> Vec<u16> {
        let mut state = lock(&self.state);
        let is_new = |port: &&u16| {
            !state.announced.contains(port) && !state.published.iter().any(|known| known.guest_port == **port)
        };
        let remaining = MAX_ANNOUNCEMENTS - state.announced.len();
        let new_ports: Vec<_> = state.listening.intersection(&now).filter(is_new).take(remaining).copied().collect();
        state.announced.extend(&new_ports);
        state.listening = now;
        new_ports
    }
}

/// Accepts connections for ever, and forwards each one to `guest_port` of the current VM.
async fn accept_all(
    listener: TcpListener,
    guest_port: u16,
    mut vm: watch::Receiver<CurrentGuest>,
    connection_slots: Arc<Semaphore>,
) {
    // Clients wait in the listener's queue until the first VM is up. This fails only if the session has gone.
    vm.wait_for(Option::is_some).await.ok();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let permit = connection_slots.clone().acquire_owned().await;
        let current = vm.borrow().as_ref().and_then(Weak::upgrade);
        if let Some(vm) = current {
            tokio::spawn(async move {
                forward(client, vm, guest_port).await.ok_or_trace("forward a connection to a published port");
                drop(permit);
            });
        }
    }
}

async fn forward(client: TcpStream, vm: Arc<dyn GuestDialer>, guest_port: u16) -> io::Result<()> {
    let server = vm.dial(guest_port).await?;
    client.set_nodelay(true)?;
    vmtool_protocol::socket::copy_bidirectional(client, server).await;
    Ok(())
}
