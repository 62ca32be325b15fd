//! The TCP stack that terminates each of the guest's connections, whatever address it is for. It does no I/O itself.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};
use vmtool_trace::OrTrace;

use super::frames::{self, Flow};
use crate::control::{GATEWAY_ADDRESS, MTU};

// The sizes of a connection's two buffers, which bound the memory that it takes in the stack.
const TX_BUFFER_SIZE: usize = 256 << 10;
const RX_BUFFER_SIZE: usize = 256 << 10;
/// The sockets send nothing while the outbox holds this many frames. Frames are held back instead of dropped, because
/// smoltcp is slow to recover from a loss.
const OUTBOX_HIGH_WATER_MARK: usize = 8;

/// How to end a connection that the proxy has released, once the guest has received all that was sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Teardown {
    /// Send a FIN. If data from the guest is still unread, send an RST instead, as a kernel does.
    Close,
    /// Send an RST.
    Reset,
}

/// Whether a SYN opens a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SynKind {
    /// It does, and the caller must pass it to [`TcpStack::accept`] or [`TcpStack::refuse`].
    New,
    /// Its connection is known already, and the caller has nothing to do.
    Duplicate,
}

/// One connection, from the guest's first SYN until its socket is closed.
struct TcpConnection {
    /// The socket, or `None` while the bridge decides whether to allow the connection.
    socket: Option<SocketHandle>,
    /// Set once the proxy has released the connection.
    teardown: Option<Teardown>,
}

/// A smoltcp interface, with a socket for each of the guest's connections.
pub struct TcpStack {
    interface: Interface,
    sockets: SocketSet<'static>,
    connections: HashMap<Flow, TcpConnection>,
    started: std::time::Instant,
    /// The frames that are waiting to be sent to the guest.
    pub outbox: VecDeque<Vec<u8>>,
    /// Wakes the task that calls [`Self::poll`] and empties the outbox.
    pub link_waker: Waker,
}

impl TcpStack {
    pub fn new() -> Self {
        let mut outbox = VecDeque::new();
        let mut device = LinkDevice { incoming: None, outbox: &mut outbox };
        let mut interface = Interface::new(Config::new(HardwareAddress::Ip), &mut device, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(GATEWAY_ADDRESS.into(), 0)]));
        interface.set_any_ip(true);
        Self {
            interface,
            sockets: SocketSet::new(Vec::new()),
            connections: HashMap::new(),
            started: std::time::Instant::now(),
            outbox,
            link_waker: Waker::noop().clone(),
        }
    }

    /// Returns the time on a monotonic clock. smoltcp's own `Instant::now` reads the wall clock, which can jump.
    fn now(&self) -> Instant {
        Instant::ZERO + self.started.elapsed().into()
    }

    /// Counts the connections, including those that wait for the bridge and those that are closing.
    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Records the connection that a SYN opens, without answering it yet.
    pub fn register_syn(&mut self, flow: Flow, syn: &[u8]) -> SynKind {
        match self.connections.get(&flow) {
            None => {
                self.connections.insert(flow, TcpConnection { socket: None, teardown: None });
                SynKind::New
            }
            // The bridge is still deciding on the first SYN.
            Some(TcpConnection { socket: None, .. }) => SynKind::Duplicate,
            Some(_) => {
                self.receive(syn);
                SynKind::Duplicate
            }
        }
    }

    /// Answers a new SYN and returns its socket, which the caller may use until it calls [`Self::release`].
    pub fn accept(&mut self, flow: Flow, syn: &[u8]) -> SocketHandle {
        let mut socket =
            Socket::new(SocketBuffer::new(vec![0; RX_BUFFER_SIZE]), SocketBuffer::new(vec![0; TX_BUFFER_SIZE]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        // If this fails the socket stays closed, and the first read or write fails.
        socket.listen(flow.remote).ok_or_trace("accept a connection");
        self.close_listeners();
        let handle = self.sockets.add(socket);
        self.connections.insert(flow, TcpConnection { socket: Some(handle), teardown: None });
        self.receive(syn);
        self.close_listeners();
        handle
    }

    /// Answers a new SYN with an RST, which smoltcp sends because no socket is listening.
    pub fn refuse(&mut self, flow: Flow, syn: &[u8]) {
        self.connections.remove(&flow);
        self.close_listeners();
        self.receive(syn);
    }

    /// Closes every listening socket. A socket whose handshake has failed goes back to listening, and would then take
    /// the SYN of another connection.
    fn close_listeners(&mut self) {
        for handle in self.connections.values().filter_map(|connection| connection.socket) {
            let socket = self.sockets.get_mut::<Socket>(handle);
            if socket.is_listening() {
                socket.abort();
            }
        }
    }

    pub fn socket(&mut self, handle: SocketHandle) -> &mut Socket<'static> {
        self.sockets.get_mut(handle)
    }

    /// Takes a socket back from its user. The stack delivers what was written to it, and then ends the connection.
    pub fn release(&mut self, flow: Flow, teardown: Teardown) {
        if let Some(connection) = self.connections.get_mut(&flow) {
            connection.teardown = Some(teardown);
        }
        self.link_waker.wake_by_ref();
    }

    /// Processes an IP packet from the guest.
    pub fn receive(&mut self, packet: &[u8]) {
        let now = self.now();
        let mut device = LinkDevice { incoming: Some(packet), outbox: &mut self.outbox };
        self.interface.poll_ingress_single(now, &mut device, &mut self.sockets);
    }

    /// Puts the segments that are due in the outbox, and removes the connections that have ended.
    ///
    /// Returns how soon to call it again. `None` means that no timer is running, or that the outbox must
    /// be emptied first.
    pub fn poll(&mut self) -> Option<Duration> {
        self.close_listeners();
        for connection in self.connections.values() {
            if let Some((handle, teardown)) = connection.socket.zip(connection.teardown) {
                tear_down(self.sockets.get_mut(handle), teardown);
            }
        }
        let now = self.now();
        let mut device = LinkDevice { incoming: None, outbox: &mut self.outbox };
        while self.interface.poll_egress(now, &mut device, &mut self.sockets) == PollResult::SocketStateChanged {}
        if self.outbox.len() >= OUTBOX_HIGH_WATER_MARK {
            return None;
        }
        // The outbox has room, so every closed socket has queued its last segment, and removing the socket
        // cannot lose it.
        self.remove_ended_connections();
        self.interface.poll_delay(now, &self.sockets).map(Into::into)
    }

    /// Removes the connections that have been released and whose sockets have closed.
    fn remove_ended_connections(&mut self) {
        self.connections.retain(|_, connection| {
            let Some(handle) = connection.socket else { return true };
            let has_ended = connection.teardown.is_some() && !self.sockets.get::<Socket>(handle).is_open();
            if has_ended {
                self.sockets.remove(handle);
            }
            !has_ended
        });
    }
}

/// Takes the next step in ending a released connection. An RST waits until the guest has received all that was sent.
fn tear_down(socket: &mut Socket<'_>, teardown: Teardown) {
    let is_delivered = socket.send_queue() == 0;
    let needs_reset = teardown == Teardown::Reset || socket.can_recv() || socket.state() == State::SynReceived;
    if is_delivered && socket.is_open() && needs_reset {
        socket.abort();
    } else if teardown == Teardown::Close {
        socket.close();
    }
    if !is_delivered {
        // Discard what the guest sends meanwhile. If it were blocked in sending, it would never read the rest.
        while socket.recv(|unread| (unread.len(), !unread.is_empty())) == Ok(true) {}
    }
}

/// The link as smoltcp sees it during one call: at most one packet to receive, and the outbox to transmit into.
struct LinkDevice<'w> {
    incoming: Option<&'w [u8]>,
    outbox: &'w mut VecDeque<Vec<u8>>,
}

struct RxToken<'w>(&'w [u8]);
struct TxToken<'w>(&'w mut VecDeque<Vec<u8>>);

impl phy::Device for LinkDevice<'_> {
    type RxToken<'t>
        = RxToken<'t>
    where
        Self: 't;
    type TxToken<'t>
        = TxToken<'t>
    where
        Self: 't;

    fn receive(&mut self, _: Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
        Some((RxToken(self.incoming.take()?), TxToken(self.outbox)))
    }

    fn transmit(&mut self, _: Instant) -> Option<TxToken<'_>> {
        (self.outbox.len() < OUTBOX_HIGH_WATER_MARK).then_some(TxToken(self.outbox))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        capabilities.checksum = frames::checksum_capabilities();
        capabilities
    }
}

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let (frame, result) = frames::ethernet_frame(length, fill);
        self.0.push_back(frame);
        result
    }
}
