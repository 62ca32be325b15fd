//! The far end of each of the guest's TCP connections, whatever address it is for.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::frames::{self, Flow};
use crate::control::{GATEWAY, MTU};

/// A connection's buffers, which are all that it can make us hold here.
const TO_GUEST: usize = 256 << 10;
const FROM_GUEST: usize = 256 << 10;
/// No data is sent while this many frames wait. None is ever dropped, as the stack recovers from that slowly.
const MAX_WAITING_FRAMES: usize = 8;

/// How a connection that we are done with ends, once the guest has all that was sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    Close,
    Reset,
}

struct Connection {
    /// `None` while the bridge decides.
    socket: Option<SocketHandle>,
    parting: Option<Parting>,
}

pub struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    connections: HashMap<Flow, Connection>,
    started: std::time::Instant,
    /// Frames for the guest.
    pub outbox: VecDeque<Vec<u8>>,
    /// The task that calls [`Self::advance`].
    pub driver: Waker,
}

impl Stack {
    pub fn new() -> Self {
        let mut outbox = VecDeque::new();
        let mut wire = Wire { arriving: None, outbox: &mut outbox };
        let mut interface = Interface::new(Config::new(HardwareAddress::Ip), &mut wire, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(GATEWAY.into(), 0)]));
        interface.set_any_ip(true);
        Self {
            interface,
            sockets: SocketSet::new(Vec::new()),
            connections: HashMap::new(),
            started: std::time::Instant::now(),
            outbox,
            driver: Waker::noop().clone(),
        }
    }

    /// Not the wall clock, which jumps.
    fn now(&self) -> Instant {
        Instant::ZERO + self.started.elapsed().into()
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Says whether the SYN is a new connection's, which must then be given to [`Self::accept`] or [`Self::refuse`].
    pub fn hold(&mut self, flow: Flow, syn: &[u8]) -> bool {
        match self.connections.get(&flow) {
            Some(Connection { socket: None, .. }) => {}
            Some(_) => self.receive(syn),
            None => return self.connections.insert(flow, Connection { socket: None, parting: None }).is_none(),
        }
        false
    }

    /// The socket is the caller's until it calls [`Self::part`].
    pub fn accept(&mut self, flow: Flow, syn: &[u8]) -> SocketHandle {
        let mut socket = Socket::new(SocketBuffer::new(vec![0; FROM_GUEST]), SocketBuffer::new(vec![0; TO_GUEST]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        // If this fails the socket stays closed, which its user finds out.
        socket.listen(flow.remote).ok();
        self.close_listeners();
        let handle = self.sockets.add(socket);
        self.connections.insert(flow, Connection { socket: Some(handle), parting: None });
        self.receive(syn);
        self.close_listeners();
        handle
    }

    pub fn refuse(&mut self, flow: Flow, syn: &[u8]) {
        self.connections.remove(&flow);
        self.close_listeners();
        self.receive(syn);
    }

    /// A socket whose handshake failed listens again, and would take a connection that is not its own.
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

    pub fn part(&mut self, flow: Flow, parting: Parting) {
        self.connections.entry(flow).and_modify(|connection| connection.parting = Some(parting));
        self.driver.wake_by_ref();
    }

    /// Takes an IP packet.
    pub fn receive(&mut self, packet: &[u8]) {
        let now = self.now();
        let mut wire = Wire { arriving: Some(packet), outbox: &mut self.outbox };
        self.interface.poll_ingress_single(now, &mut wire, &mut self.sockets);
    }

    /// Sends what is due, and says how soon there may be more. With a full outbox, that depends on the guest.
    pub fn advance(&mut self) -> Option<Duration> {
        self.close_listeners();
        for connection in self.connections.values() {
            if let Some((handle, parting)) = connection.socket.zip(connection.parting) {
                wind_down(self.sockets.get_mut(handle), parting);
            }
        }
        let now = self.now();
        let mut wire = Wire { arriving: None, outbox: &mut self.outbox };
        while self.interface.poll_egress(now, &mut wire, &mut self.sockets) == PollResult::SocketStateChanged {}
        if self.outbox.len() >= MAX_WAITING_FRAMES {
            return None;
        }
        // Each last segment has gone out by now, and cannot be lost.
        self.connections.retain(|_, connection| {
            let parted = connection.socket.filter(|_| connection.parting.is_some());
            let ended = parted.filter(|handle| !self.sockets.get::<Socket>(*handle).is_open());
            ended.map(|handle| self.sockets.remove(handle)).is_none()
        });
        self.interface.poll_delay(now, &self.sockets).map(Into::into)
    }
}

fn wind_down(socket: &mut Socket<'_>, parting: Parting) {
    let is_delivered = socket.send_queue() == 0;
    if is_delivered
        && socket.is_open()
        && (parting == Parting::Reset || socket.can_recv() || socket.state() == State::SynReceived)
    {
        socket.abort();
    } else if parting == Parting::Close {
        socket.close();
    }
    // A guest that is blocked in sending would never read the rest.
    while !is_delivered && socket.recv(|unwanted| (unwanted.len(), !unwanted.is_empty())) == Ok(true) {}
}

/// The link as smoltcp sees it, for one call.
struct Wire<'w> {
    arriving: Option<&'w [u8]>,
    outbox: &'w mut VecDeque<Vec<u8>>,
}

struct Arriving<'w>(&'w [u8]);
struct Leaving<'w>(&'w mut VecDeque<Vec<u8>>);

impl phy::Device for Wire<'_> {
    type RxToken<'t>
        = Arriving<'t>
    where
        Self: 't;
    type TxToken<'t>
        = Leaving<'t>
    where
        Self: 't;

    fn receive(&mut self, _: Instant) -> Option<(Arriving<'_>, Leaving<'_>)> {
        Some((Arriving(self.arriving.take()?), Leaving(self.outbox)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Leaving<'_>> {
        (self.outbox.len() < MAX_WAITING_FRAMES).then_some(Leaving(self.outbox))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        capabilities.checksum = frames::checksums();
        capabilities
    }
}

impl phy::RxToken for Arriving<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Leaving<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let (frame, result) = frames::with_room(length, fill);
        self.0.push_back(frame);
        result
    }
}
