//! virtio-vsock. The guest can connect only to a port that the bridge has offered, and only once, so it can reach
//! nothing on the host and cannot make us hold more connections than the bridge asked for.

mod connection;
pub(super) mod packet;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vmtool_confine::passing;
use zerocopy::{FromBytes, IntoBytes};

use super::buffers::Buffers;
use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;
#[cfg(any(test, feature = "fuzzing"))]
pub(super) use connection::BUFFER_SIZE;
use connection::Connection;
use packet::{GUEST_CID, HEADER_SIZE, HOST_CID, Header, STREAM, op};

/// Refusals beyond this many are dropped; the guest then waits for its own timeout.
const MAX_REFUSALS: usize = 256;
/// Above every port.
const OFFER_EVENT: u64 = u64::MAX;

pub struct Vsock {
    offer_channel: OwnedFd,
    epoll: OwnedFd,
    /// Both by host port.
    offered: HashMap<u32, UnixStream>,
    connections: HashMap<u32, Connection>,
    refusals: VecDeque<Header>,
}

impl Vsock {
    pub fn new(offer_channel: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &offer_channel, EventData::new_u64(OFFER_EVENT), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            offer_channel,
            epoll,
            offered: HashMap::new(),
            connections: HashMap::new(),
            refusals: VecDeque::new(),
        })
    }

    fn take_offers(&mut self) {
        while let Ok((port, socket)) = passing::receive_offer(&self.offer_channel) {
            let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            if socket.set_nonblocking(true).is_ok()
                && epoll::add(&self.epoll, &socket, EventData::new_u64(port.into()), events).is_ok()
            {
                self.offered.insert(port, socket);
            }
        }
    }

    fn take_host_events(&mut self) {
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else { return };
        for event in events.iter().copied() {
            let Ok(port) = u32::try_from(event.data.u64()) else {
                self.take_offers();
                continue;
            };
            let is_closed = { event.flags }.contains(EventFlags::HUP);
            if let Some(connection) = self.connections.get_mut(&port) {
                connection.may_be_readable = true;
                connection.flush();
                if is_closed {
                    connection.hang_up();
                }
            } else if is_closed {
                self.offered.remove(&port);
            }
        }
    }

    fn receive(&mut self, packet: &mut Buffers<'_>) {
        let Ok(header) = Header::read_from_io(&mut *packet) else { return };
        let (host_port, guest_port) = (header.destination_port, header.source_port);
        if (header.source_cid, header.destination_cid, header.kind) == (GUEST_CID, HOST_CID, STREAM) {
            if let Some(connection) =
                self.connections.get_mut(&host_port).filter(|known| known.guest_port == guest_port)
            {
                return connection.receive(&header, packet);
            }
            if header.op == op::REQUEST {
                // The offer was sent before the guest heard of the port, but we may not have read it yet.
                self.take_offers();
                if let Some(socket) = self.offered.remove(&host_port) {
                    self.connections.insert(host_port, Connection::new(socket, &header));
                    return;
                }
            }
        }
        if header.op != op::RESET && self.refusals.len() < MAX_REFUSALS {
            let source_cid = header.destination_cid;
            self.refusals.push_back(Header { source_cid, ..Header::to_guest(host_port, guest_port, op::RESET) });
        }
    }

    /// Gives each connection a packet in turn, so that a bulk stream cannot starve the control connection.
    fn send(&mut self, memory: &Memory, queue: &mut Virtqueue) -> Result<(), QueueError> {
        while !self.refusals.is_empty() {
            if !send_one(memory, queue, |_| self.refusals.pop_front())? {
                return Ok(());
            }
        }
        while self.connections.values().any(Connection::wants_to_send) {
            for connection in self.connections.values_mut().filter(|connection| connection.wants_to_send()) {
                if !send_one(memory, queue, |room| connection.next_packet(room))? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// Says whether the guest had a buffer.
fn send_one(
    memory: &Memory,
    queue: &mut Virtqueue,
    fill: impl FnOnce(&Buffers<'_>) -> Option<Header>,
) -> Result<bool, QueueError> {
    let Some(chain) = queue.pop(memory)? else { return Ok(false) };
    if chain.writable.len() <= HEADER_SIZE {
        queue.complete(memory, &chain, 0)?;
    } else if let Some(header) = fill(&chain.writable) {
        let written =
            chain.writable.write_at(0, header.as_bytes()).map_or(0, |()| HEADER_SIZE + header.length as usize);
        queue.complete(memory, &chain, written)?;
    } else {
        queue.put_back(chain);
    }
    Ok(true)
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        Description {
            idle_queues: 1,
            config: GUEST_CID.to_le_bytes().to_vec(),
            ..Description::new("vsock", VIRTIO_ID_VSOCK, 2)
        }
    }

    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let [to_guest, from_guest] = queues else { return Err(QueueError::Missing) };
        self.take_host_events();
        while let Some(mut chain) = from_guest.pop(memory)? {
            self.receive(&mut chain.readable);
            from_guest.complete(memory, &chain, 0)?;
        }
        self.send(memory, to_guest)?;
        self.connections.retain(|_, connection| !connection.is_finished());
        from_guest.announce(memory)?;
        to_guest.announce(memory)
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
