//! Fuzzes the vsock device with arbitrary packets from the guest, while the host offers, reads, writes
//! and closes streams.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use vmtool_confine::stream_offers;
use zerocopy::{FromBytes, IntoBytes};

use super::super::mock::MockDriver;
use super::super::vsock::packet::{GUEST_CID, HOST_CID, PacketHeader, TYPE_STREAM, op};
use super::super::vsock::{BUF_ALLOC, Vsock};
use super::input::Input;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;
const PORTS: &[u32] = &[0, 1, u32::MAX];
const SIZES: &[u32] = &[0, 1, 44, 45, 100, 4096, 65536, BUF_ALLOC];
// The mock driver never reuses memory or checks for a full ring, so the harness limits both.
const MAX_BYTES: usize = 4 << 20;
const MAX_WAITING_BUFFERS: usize = 64;

/// A record of what each side has sent and received on an offered stream, against which the device is checked.
#[derive(Default)]
struct StreamModel {
    /// The host's end, until the host closes it.
    host: Option<UnixStream>,
    /// The header of the guest's last packet on this connection, or `None` before it has connected.
    last_guest_header: Option<PacketHeader>,
    is_accepted: bool,
    /// Whether data may be lost, because a side has closed or the guest has broken the protocol.
    may_lose_data: bool,
    guest_sent: Vec<u8>,
    host_received: usize,
    host_sent: Vec<u8>,
    guest_received: usize,
}

/// Plays both the guest and the host around one device.
struct Harness {
    driver: MockDriver,
    offers: OwnedFd,
    streams: BTreeMap<u32, StreamModel>,
    waiting_buffers: usize,
    bytes_spent: usize,
}

/// Drives a vsock device with the actions that `input` encodes, and panics if it misbehaves.
pub fn vsock_packets(input: &[u8]) {
    let input = &mut Input(input);
    let (offers, device_end) = stream_offers::offer_channel().unwrap();
    let driver = MockDriver::new(Vsock::new(device_end).unwrap());
    let mut harness = Harness { driver, offers, streams: BTreeMap::new(), waiting_buffers: 0, bytes_spent: 0 };
    while !input.is_spent() && harness.bytes_spent < MAX_BYTES {
        harness.step(input);
        harness.check_device_output();
    }
    harness.drain();
}

impl Harness {
    /// Takes one action on one port, as either the guest or the host.
    fn step(&mut self, input: &mut Input<'_>) {
        let port = input.pick(PORTS);
        match input.below(32) {
            0..3 if !self.streams.contains_key(&port) => {
                let host = stream_offers::offer_stream(&self.offers, port).unwrap();
                host.set_nonblocking(true).unwrap();
                self.streams.insert(port, StreamModel { host: Some(host), ..StreamModel::default() });
            }
            0..8 => self.offer_rx_buffers(input),
            8..20 => {
                let packet = self.build_packet(input, port);
                self.send(&packet, input.any::<u8>().into());
            }
            // Send arbitrary bytes as a packet.
            20 => {
                let length = input.below(64);
                self.send(input.bytes(length.into()), 0);
            }
            // Write to, read from, shut down or close the host's end.
            action => {
                let size = input.pick(SIZES) as usize;
                let first_byte = input.any();
                let Some(stream) = self.streams.get_mut(&port) else { return };
                let Some(host) = &mut stream.host else { return };
                match action {
                    21..26 => {
                        let data = pattern(first_byte, size);
                        let written = host.write(&data).unwrap_or(0);
                        stream.host_sent.extend(&data[..written]);
                        self.bytes_spent += written;
                    }
                    26..30 => {
                        stream.read_on_host(size);
                    }
                    30 => {
                        let direction = input.pick(&[Shutdown::Write, Shutdown::Read]);
                        // The device may have closed its end already.
                        host.shutdown(direction).ok();
                        stream.may_lose_data |= direction == Shutdown::Read;
                    }
                    _ => {
                        stream.host = None;
                        stream.may_lose_data = true;
                    }
                }
            }
        }
    }

    fn offer_rx_buffers(&mut self, input: &mut Input<'_>) {
        let sizes = [input.pick(&SIZES[..5]), input.pick(&SIZES[..7])];
        for _ in 0..usize::from(input.below(8) + 1).min(MAX_WAITING_BUFFERS - self.waiting_buffers) {
            self.driver.offer(RX_QUEUE, &[], &sizes);
            self.waiting_buffers += 1;
            self.bytes_spent += (sizes[0] + sizes[1]) as usize;
        }
    }

    /// Builds a packet for `port`, each of whose fields is usually valid.
    fn build_packet(&self, input: &mut Input<'_>, port: u32) -> Vec<u8> {
        let stream = self.streams.get(&port);
        let usual = if stream.is_some_and(|stream| stream.last_guest_header.is_some()) { op::RW } else { op::REQUEST };
        let op = if input.below(4) < 3 { usual } else { input.below(9).into() };
        let size = if op == op::RW { input.pick(SIZES) } else { 0 };
        let header = PacketHeader {
            src_cid: input.mostly(&[GUEST_CID]),
            dst_cid: input.mostly(&[HOST_CID]),
            src_port: input.mostly(&[1000]),
            dst_port: input.mostly(&[port]),
            len: input.mostly(&[size]),
            socket_type: input.mostly(&[TYPE_STREAM]),
            op,
            flags: input.below(4).into(),
            buf_alloc: input.mostly(SIZES),
            fwd_cnt: input.mostly(&[stream.map_or(0, |stream| stream.guest_received.try_into().unwrap()), 0]),
        };
        [header.as_bytes(), &pattern(input.any(), size as usize)].concat()
    }

    /// Sends `packet` to the device in two descriptors, split at `cut`.
    fn send(&mut self, packet: &[u8], cut: usize) {
        if let Ok((header, payload)) = PacketHeader::read_from_prefix(packet)
            && (header.src_cid, header.dst_cid, header.socket_type) == (GUEST_CID, HOST_CID, TYPE_STREAM)
            && let Some(stream) = self.streams.get_mut(&{ header.dst_port })
        {
            stream.record_guest_packet(header, payload);
        }
        let (first, second) = packet.split_at(cut.min(packet.len()));
        self.driver.request(TX_QUEUE, &[first, second], &[]);
        self.bytes_spent += packet.len();
    }

    /// Runs the device, and checks each packet that it has sent to the guest.
    fn check_device_output(&mut self) {
        self.driver.process().unwrap();
        while let Some(packet) = self.driver.pop_used(RX_QUEUE) {
            self.waiting_buffers -= 1;
            // A buffer that is too small comes back empty.
            if packet.is_empty() {
                continue;
            }
            let (header, payload) = PacketHeader::read_from_prefix(&packet).unwrap();
            assert_eq!((header.dst_cid, header.len as usize), (GUEST_CID, payload.len()));
            if header.op != op::RST {
                let stream = self.streams.get_mut(&{ header.src_port }).expect("a port that was never offered");
                stream.check_received(header, payload);
            }
        }
    }

    /// Reads all that the device still holds for the host, and checks that it was bounded and complete.
    fn drain(&mut self) {
        for stream in self.streams.values_mut() {
            let Some(host) = &stream.host else { continue };
            let limit = BUF_ALLOC as usize + 2 * rustix::net::sockopt::socket_send_buffer_size(host).unwrap();
            let received_before = stream.host_received;
            while stream.read_on_host(BUF_ALLOC as usize) > 0 {
                self.driver.process().unwrap();
            }
            assert!(stream.host_received - received_before <= limit, "the device held too much");
            assert!(stream.may_lose_data || stream.host_received == stream.guest_sent.len(), "data was lost");
        }
    }
}

impl StreamModel {
    /// Updates the record for a packet that the guest sends.
    fn record_guest_packet(&mut self, header: PacketHeader, payload: &[u8]) {
        match self.last_guest_header {
            None if header.op == op::REQUEST => {}
            Some(known) if known.src_port == header.src_port => {
                match (header.op, payload.get(..header.len as usize)) {
                    (op::RW, Some(data)) => self.guest_sent.extend(data),
                    (op::CREDIT_UPDATE | op::CREDIT_REQUEST, _) => {}
                    _ => self.may_lose_data = true,
                }
                self.may_lose_data |= self.guest_sent.len() - self.host_received > BUF_ALLOC as usize;
            }
            _ => return,
        }
        self.last_guest_header = Some(header);
    }

    /// Checks a packet that the guest has received against the record.
    fn check_received(&mut self, header: PacketHeader, payload: &[u8]) {
        let guest = self.last_guest_header.expect("a connection that the guest never asked for");
        assert_eq!({ header.dst_port }, { guest.src_port });
        let was_accepted = std::mem::replace(&mut self.is_accepted, true);
        assert_eq!(header.op == op::RESPONSE, !was_accepted, "a stream is accepted first, and once");
        assert!(self.host_sent[self.guest_received..].starts_with(payload), "the guest got other data");
        if !payload.is_empty() {
            let unread = u32::try_from(self.guest_received).unwrap().wrapping_sub(guest.fwd_cnt);
            assert!(u64::from(unread) + u64::from(header.len) <= guest.buf_alloc.into(), "credit was overrun");
        }
        self.guest_received += payload.len();
    }

    /// Reads up to `most` bytes from the host's end, checks them, and returns how many there were.
    fn read_on_host(&mut self, most: usize) -> usize {
        let mut data = vec![0; most];
        let count = self.host.as_ref().map_or(0, |mut host| host.read(&mut data).unwrap_or(0));
        assert!(self.guest_sent[self.host_received..].starts_with(&data[..count]), "the host got other data");
        self.host_received += count;
        count
    }
}

/// Builds test data. It repeats with a prime period, so that lost or duplicated bytes are noticed.
fn pattern(first: u8, length: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).take(length).map(|step| first.wrapping_add(step)).collect();
    let mut bytes = period.repeat(length.div_ceil(251));
    bytes.truncate(length);
    bytes
}
