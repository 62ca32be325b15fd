//! The virtio socket device, which joins the guest's vsock connections to Unix sockets from the bridge.
//!
//! The guest can connect only to a port that the bridge has offered, and only once. It therefore reaches nothing else
//! on the host, and cannot make the device hold more connections than the bridge has asked for.

mod connection;
pub(super) mod packet;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vmtool_confine::stream_offers;
use vmtool_trace::OrTrace;
use zerocopy::{FromBytes, IntoBytes};

use super::buffers::GuestBuffers;
use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;
#[cfg(any(test, feature = "fuzzing"))]
pub(super) use connection::BUF_ALLOC;
use connection::Connection;
use packet::{GUEST_CID, HEADER_SIZE, HOST_CID, PacketHeader, TYPE_STREAM, op};

/// The most `RST` packets that wait for a guest buffer. Further ones are dropped, and the guest's connection times out.
const MAX_PENDING_RESETS: usize = 256;
/// The epoll token of the offer channel. It is larger than any port, and a connection's token is its port.
const OFFER_CHANNEL_TOKEN: u64 = u64::MAX;
const CREDIT_TIMER_TOKEN: u64 = u64::MAX - 1;
/// How long to wait before asking a guest again whether it has read its packets.
const CREDIT_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The socket device.
pub struct Vsock {
    /// The channel on which the bridge offers streams; see [`stream_offers`].
    offer_channel: OwnedFd,
    /// Watches `offer_channel`, and the socket of every offer and connection.
    epoll: OwnedFd,
    /// Expires when the connections that wait for their readers may ask for credit again.
    credit_timer: OwnedFd,
    is_credit_timer_set: bool,
    /// The sockets that the guest has not connected to yet, by host port.
    offered: HashMap<u32, UnixStream>,
    /// The open connections, by host port.
    connections: HashMap<u32, Connection>,
    /// The `RST` replies to packets that belong to no connection.
    pending_resets: VecDeque<PacketHeader>,
}

impl Vsock {
    pub fn new(offer_channel: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &offer_channel, EventData::new_u64(OFFER_CHANNEL_TOKEN), EventFlags::IN | EventFlags::ET)?;
        let credit_timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &credit_timer, EventData::new_u64(CREDIT_TIMER_TOKEN), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            offer_channel,
            epoll,
            credit_timer,
            is_credit_timer_set: false,
            offered: HashMap::new(),
            connections: HashMap::new(),
            pending_resets: VecDeque::new(),
        })
    }

    /// Reads every offer that is waiting on the channel.
    fn receive_offers(&mut self) {
        while let Ok((port, socket)) = stream_offers::receive_offer(&self.offer_channel) {
            self.add_offer(port, socket).ok_or_trace("watch an offered vsock stream");
        }
    }

    fn add_offer(&mut self, port: u32, socket: UnixStream) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &socket, EventData::new_u64(port.into()), events)?;
        self.offered.insert(port, socket);
        Ok(())
    }

    /// Handles the epoll events that are pending, without blocking.
    fn handle_host_events(&mut self) {
        let mut space = [MaybeUninit::uninit(); 64];
        let polled = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()));
        let Some((events, _)) = polled.ok_or_trace("poll the vsock streams") else { return };
        for event in events.iter().copied() {
            if event.data.u64() == CREDIT_TIMER_TOKEN {
                self.is_credit_timer_set = false;
                self.connections.values_mut().for_each(|connection| connection.has_asked_for_credit = false);
                continue;
            }
            let Ok(port) = u32::try_from(event.data.u64()) else {
                self.receive_offers();
                continue;
            };
            // The braces copy the field out of a packed struct.
            let is_closed = { event.flags }.contains(EventFlags::HUP);
            if let Some(connection) = self.connections.get_mut(&port) {
                connection.may_be_readable = true;
                connection.flush_backlog();
                if is_closed {
                    connection.handle_host_hangup();
                }
            } else if is_closed {
                self.offered.remove(&port);
            }
        }
    }

    /// Passes a packet to its connection, or opens the connection that it asks for. Any other packet is refused.
    fn handle_guest_packet(&mut self, packet: &mut GuestBuffers<'_>) {
        let Ok(header) = PacketHeader::read_from_io(&mut *packet) else { return };
        let host_port = header.dst_port;
        let guest_port = header.src_port;
        if (header.src_cid, header.dst_cid, header.socket_type) == (GUEST_CID, HOST_CID, TYPE_STREAM) {
            if let Some(connection) = self.connections.get_mut(&host_port)
                && connection.guest_port == guest_port
            {
                connection.handle_guest_packet(&header, packet);
                return;
            }
            if header.op == op::REQUEST {
                // The offer was sent before the guest heard of the port, but we may not have read it yet.
                self.receive_offers();
                if let Some(socket) = self.offered.remove(&host_port) {
                    tracing::trace!(port = host_port, "accepted a vsock connection");
                    self.connections.insert(host_port, Connection::new(socket, &header));
                    return;
                }
                tracing::debug!(port = host_port, "refused a vsock connection to a port that is not on offer");
            }
        }
        if header.op != op::RST && self.pending_resets.len() < MAX_PENDING_RESETS {
            let reset = PacketHeader::to_guest(host_port, guest_port, op::RST);
            self.pending_resets.push_back(PacketHeader { src_cid: header.dst_cid, ..reset });
        }
    }

    /// Sends packets to the guest until there are no more, or it has no buffer left.
    ///
    /// The connections are served round-robin, so that a bulk stream cannot starve the control connection.
    fn send_packets(&mut self, memory: &GuestRam, queue: &mut Virtqueue) -> Result<(), QueueError> {
        while !self.pending_resets.is_empty() {
            if fill_rx_chain(memory, queue, |_| self.pending_resets.pop_front())?.is_break() {
                return Ok(());
            }
        }
        while self.connections.values().any(Connection::wants_to_send) {
            for connection in self.connections.values_mut().filter(|connection| connection.wants_to_send()) {
                if fill_rx_chain(memory, queue, |buffers| connection.next_packet(buffers))?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// Takes a chain from the receive queue and puts the packet from `next_packet` in it. Returns `Break` if there
/// is no chain.
///
/// `next_packet` writes the payload and returns the header. It is not called for a chain that is too small
/// for a payload.
fn fill_rx_chain(
    memory: &GuestRam,
    queue: &mut Virtqueue,
    next_packet: impl FnOnce(&GuestBuffers<'_>) -> Option<PacketHeader>,
) -> Result<ControlFlow<()>, QueueError> {
    let Some(chain) = queue.pop(memory)? else { return Ok(ControlFlow::Break(())) };
    if chain.writable.len() <= HEADER_SIZE {
        queue.add_used(memory, &chain, 0)?;
    } else if let Some(header) = next_packet(&chain.writable) {
        let written = chain.writable.write_at(0, header.as_bytes()).map_or(0, |()| HEADER_SIZE + header.len as usize);
        queue.add_used(memory, &chain, written)?;
    } else {
        queue.undo_pop(chain);
    }
    Ok(ControlFlow::Continue(()))
}

impl VirtioDevice for Vsock {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            // The third queue is for events, and we never send one.
            unused_queues: 1,
            config: GUEST_CID.to_le_bytes().to_vec(),
            ..DeviceInfo::new("vsock", VIRTIO_ID_VSOCK, 2)
        }
    }

    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let [rx_queue, tx_queue] = queues else { return Err(QueueError::Missing) };
        self.handle_host_events();
        while let Some(mut chain) = tx_queue.pop(memory)? {
            self.handle_guest_packet(&mut chain.readable);
            tx_queue.add_used(memory, &chain, 0)?;
        }
        self.send_packets(memory, rx_queue)?;
        self.connections.retain(|_, connection| !connection.is_finished());
        if !self.is_credit_timer_set && self.connections.values().any(Connection::waits_for_reader) {
            let once = Itimerspec { it_value: CREDIT_RETRY, it_interval: Timespec::default() };
            let set = timerfd_settime(&self.credit_timer, TimerfdTimerFlags::empty(), &once);
            self.is_credit_timer_set = set.ok_or_trace("set the vsock device's timer").is_some();
        }
        tx_queue.notify_driver(memory)?;
        rx_queue.notify_driver(memory)
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
