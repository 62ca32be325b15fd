//! virtio-net. It moves whole frames between the queues and a datagram socket, and looks inside none.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU, VIRTIO_NET_HDR_F_DATA_VALID,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;
use crate::control::Link;

const ETHERNET_HEADER: usize = 14;
/// Comes before each frame: its checksums need no check, and it takes one chain.
#[allow(clippy::cast_possible_truncation, reason = "the flag is 2")]
const HEADER: [u8; 12] = [VIRTIO_NET_HDR_F_DATA_VALID as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

pub struct Net {
    link: Link,
    socket: OwnedFd,
    /// Tells of each change of the socket once, as a frame may have to wait for the guest.
    epoll: OwnedFd,
}

impl Net {
    /// `socket` must not block.
    pub fn new(link: Link, socket: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &socket, EventData::new_u64(0), EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
        Ok(Self { link, socket, epoll })
    }

    fn transmit(&self, memory: &Memory, queue: &mut Virtqueue) -> Result<(), QueueError> {
        while let Some(mut chain) = queue.pop(memory)? {
            chain.readable.skip(HEADER.len());
            let length = chain.readable.len();
            if (ETHERNET_HEADER..=ETHERNET_HEADER + usize::from(self.link.mtu)).contains(&length)
                && let Err(error) = chain.readable.write_to_file(self.socket.as_fd(), None, length, 0)
                && error.kind() == io::ErrorKind::WouldBlock
            {
                queue.put_back(chain);
                break;
            }
            queue.complete(memory, &chain, 0)?;
        }
        queue.announce(memory)
    }

    fn receive(&self, memory: &Memory, queue: &mut Virtqueue) -> Result<(), QueueError> {
        while let Some(chain) = queue.pop(memory)? {
            let room = chain.writable.len().saturating_sub(HEADER.len());
            if room == 0 || chain.writable.write_at(0, &HEADER).is_err() {
                queue.complete(memory, &chain, 0)?;
            } else if let Ok(length @ 1..) =
                chain.writable.read_from_file(HEADER.len(), self.socket.as_fd(), None, room)
            {
                queue.complete(memory, &chain, HEADER.len() + length)?;
            } else {
                queue.put_back(chain);
                break;
            }
        }
        queue.announce(memory)
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        let common = Description::new("net", VIRTIO_ID_NET, 2);
        let own = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU];
        Description {
            // With indirect descriptors Linux would set a whole frame aside for each of the queue's 1,024 entries.
            features: own.iter().fold(common.features, |all, bit| all | 1 << bit) & !(1 << VIRTIO_RING_F_INDIRECT_DESC),
            // Between the two lie the status and the number of queues, which we do not offer.
            config: [&self.link.mac[..], &[0; 4], &self.link.mtu.to_le_bytes()].concat(),
            ..common
        }
    }

    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let [to_guest, from_guest] = queues else { return Err(QueueError::Missing) };
        epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 1], Some(&Timespec::default())).ok();
        self.transmit(memory, from_guest)?;
        self.receive(memory, to_guest)
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::super::mock::Driver;
    use super::*;

    fn connect() -> (Driver, UnixDatagram) {
        let (near, far) = UnixDatagram::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        (Driver::new(Net::new(Link { mac: [2; 6], mtu: 30_000 }, near.into()).unwrap()), far)
    }

    #[test]
    fn a_frame_for_the_guest_waits_for_a_buffer_and_may_span_several() {
        let (mut driver, far) = connect();
        far.send(b"a frame for the guest").unwrap();
        driver.process().unwrap();
        assert_eq!(driver.request(0, &[], &[5]), b"");
        assert_eq!(driver.request(0, &[], &[5, 10, 99]), [&HEADER[..], b"a frame for the guest"].concat());
    }

    #[test]
    fn frames_from_the_guest_wait_for_room_and_only_malformed_ones_are_dropped() {
        let (mut driver, far) = connect();
        driver.request(1, &[&HEADER], &[]);
        driver.request(1, &[&HEADER, &[0; 30_015]], &[]);
        (0..50).for_each(|number| driver.offer(1, &[&HEADER[..3], &HEADER[3..], &[number; 30_000]], &[]));
        let mut frame = [0; 40_000];
        for number in 0..50 {
            driver.process().unwrap();
            assert_eq!((far.recv(&mut frame).unwrap(), frame[0]), (30_000, number));
        }
    }
}
