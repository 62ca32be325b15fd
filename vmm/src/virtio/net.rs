//! The virtio network device. It moves whole frames between its queues and a datagram socket, and never parses one.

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
use vmtool_trace::OrTrace;

use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;
use crate::control::NetSpec;

const ETHERNET_HEADER_LEN: usize = 14;
/// The size of `struct virtio_net_hdr`, which precedes every frame in both directions.
const VIRTIO_NET_HDR_LEN: usize = 12;
/// The header of each frame for the guest. It says that the checksums need no check, and that `num_buffers` is 1.
#[allow(clippy::cast_possible_truncation, reason = "the flag is 2")]
const RX_HEADER: [u8; VIRTIO_NET_HDR_LEN] = [VIRTIO_NET_HDR_F_DATA_VALID as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

/// The network device.
pub struct Net {
    spec: NetSpec,
    socket: OwnedFd,
    /// Watches `socket`. It is edge-triggered, because the socket stays readable while a frame waits for
    /// a guest buffer.
    epoll: OwnedFd,
}

impl Net {
    /// Creates the device. `socket` must be non-blocking, and carries one frame in each datagram.
    pub fn new(spec: NetSpec, socket: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &socket, EventData::new_u64(0), EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
        Ok(Self { spec, socket, epoll })
    }

    /// Sends the guest's frames until the socket is full. A frame is dropped if its size is wrong or the socket fails.
    fn transmit(&self, memory: &GuestRam, queue: &mut Virtqueue) -> Result<(), QueueError> {
        let valid_lengths = ETHERNET_HEADER_LEN..=ETHERNET_HEADER_LEN + usize::from(self.spec.mtu);
        while let Some(mut chain) = queue.pop(memory)? {
            chain.readable.skip(VIRTIO_NET_HDR_LEN);
            let length = chain.readable.len();
            if valid_lengths.contains(&length) {
                match chain.readable.write_to_file(self.socket.as_fd(), None, length, 0) {
                    Ok(_) => {}
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        queue.undo_pop(chain);
                        break;
                    }
                    Err(error) => tracing::trace!(%error, "cannot send a frame"),
                }
            }
            queue.add_used(memory, &chain, 0)?;
        }
        queue.notify_driver(memory)
    }

    /// Gives frames from the socket to the guest, until either the frames or the guest's buffers run out.
    fn receive(&self, memory: &GuestRam, queue: &mut Virtqueue) -> Result<(), QueueError> {
        while let Some(chain) = queue.pop(memory)? {
            let capacity = chain.writable.len().saturating_sub(VIRTIO_NET_HDR_LEN);
            if capacity == 0 || chain.writable.write_at(0, &RX_HEADER).is_err() {
                queue.add_used(memory, &chain, 0)?;
                continue;
            }
            match chain.writable.read_from_file(VIRTIO_NET_HDR_LEN, self.socket.as_fd(), None, capacity) {
                Ok(0) | Err(_) => {
                    queue.undo_pop(chain);
                    break;
                }
                Ok(length) => queue.add_used(memory, &chain, VIRTIO_NET_HDR_LEN + length)?,
            }
        }
        queue.notify_driver(memory)
    }
}

impl VirtioDevice for Net {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("net", VIRTIO_ID_NET, 2);
        for feature in [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU] {
            info.features |= 1 << feature;
        }
        // With indirect descriptors, Linux would allocate a whole frame for each of the queue's 1,024 entries.
        info.features &= !(1 << VIRTIO_RING_F_INDIRECT_DESC);
        // The zeros are `status` and `max_virtqueue_pairs`, whose features we do not offer.
        info.config = [&self.spec.mac[..], &[0; 4], &self.spec.mtu.to_le_bytes()].concat();
        info
    }

    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let [rx_queue, tx_queue] = queues else { return Err(QueueError::Missing) };
        // Only clear the event. Both directions are tried whatever it was.
        epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 1], Some(&Timespec::default()))
            .ok_or_trace("clear the network device's event");
        self.transmit(memory, tx_queue)?;
        self.receive(memory, rx_queue)
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::super::mock::MockDriver;
    use super::*;

    const RX_QUEUE: usize = 0;
    const TX_QUEUE: usize = 1;

    /// Returns a driver for a new device, and the other end of that device's socket.
    fn connect() -> (MockDriver, UnixDatagram) {
        let (device_end, peer) = UnixDatagram::pair().unwrap();
        device_end.set_nonblocking(true).unwrap();
        (MockDriver::new(Net::new(NetSpec { mac: [2; 6], mtu: 30_000 }, device_end.into()).unwrap()), peer)
    }

    #[test]
    fn a_frame_for_the_guest_waits_for_a_usable_chain() {
        let (mut driver, peer) = connect();
        peer.send(b"a frame for the guest").unwrap();
        driver.process().unwrap();
        assert_eq!(driver.request(RX_QUEUE, &[], &[5]), b"");
        assert_eq!(driver.request(RX_QUEUE, &[], &[5, 10, 99]), [&RX_HEADER[..], b"a frame for the guest"].concat());
    }

    #[test]
    fn a_frame_from_the_guest_is_dropped_if_it_is_too_short_or_too_long() {
        let (mut driver, peer) = connect();
        for length in [0, 30_015, 100] {
            driver.request(TX_QUEUE, &[&[0; VIRTIO_NET_HDR_LEN], &vec![0; length]], &[]);
        }
        assert_eq!(peer.recv(&mut [0; 40_000]).unwrap(), 100);
    }

    #[test]
    fn frames_from_the_guest_wait_while_the_socket_is_full() {
        let (mut driver, peer) = connect();
        let header = [0; VIRTIO_NET_HDR_LEN];
        for number in 0..50 {
            driver.offer(TX_QUEUE, &[&header[..3], &header[3..], &[number; 30_000]], &[]);
        }
        let mut frame = [0; 40_000];
        for number in 0..50 {
            driver.process().unwrap();
            assert_eq!((peer.recv(&mut frame).unwrap(), frame[0]), (30_000, number));
        }
    }
}
