//! Any vsock packets from the guest, while the host offers, reads, writes and closes streams.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use zerocopy::{FromBytes, IntoBytes};

use super::super::mock::Driver;
use super::super::vsock::packet::{GUEST_CID, HOST_CID, Header, STREAM, op};
use super::super::vsock::{BUFFER_SIZE, Vsock};
use super::input::Input;
use vmtool_confine::passing;

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const PORTS: &[u32] = &[0, 1, u32::MAX];
const SIZES: &[u32] = &[0, 1, 44, 45, 100, 4096, 65536, BUFFER_SIZE];
/// The mock driver never reuses memory or checks for a full ring, so both are rationed.
const MAX_BYTES: usize = 4 << 20;
const MAX_WAITING_BUFFERS: usize = 64;

/// What each side has put into an offered stream, and got out of it.
#[derive(Default)]
struct Stream {
    host: Option<UnixStream>,
    /// The latest header of the guest's that counts.
    guest: Option<Header>,
    is_accepted: bool,
    /// A side has closed, or the guest has broken a rule, so data may be lost.
    may_be_cut: bool,
    guest_sent: Vec<u8>,
    host_received: usize,
    host_sent: Vec<u8>,
    guest_received: usize,
}

struct Peers {
    driver: Driver,
    offers: OwnedFd,
    streams: BTreeMap<u32, Stream>,
    waiting_buffers: usize,
    bytes_spent: usize,
}

/// Acts `input` out on a vsock device, and panics if it misbehaves.
pub fn vsock_packets(input: &[u8]) {
    let input = &mut Input(input);
    let (offers, device_end) = passing::offer_channel().unwrap();
    let driver = Driver::new(Vsock::new(device_end).unwrap());
    let mut peers = Peers { driver, offers, streams: BTreeMap::new(), waiting_buffers: 0, bytes_spent: 0 };
    while !input.is_spent() && peers.bytes_spent < MAX_BYTES {
        peers.step(input);
        peers.listen();
    }
    peers.drain();
}

impl Peers {
    fn step(&mut self, input: &mut Input<'_>) {
        let port = input.pick(PORTS);
        match input.below(32) {
            0..3 if !self.streams.contains_key(&port) => {
                let host = passing::offer_stream(&self.offers, port).unwrap();
                host.set_nonblocking(true).unwrap();
                self.streams.insert(port, Stream { host: Some(host), ..Stream::default() });
            }
            0..8 => self.give_buffers(input),
            8..20 => {
                let packet = self.packet(input, port);
                self.send(&packet, input.any::<u8>().into());
            }
            20 => {
                let length = input.below(64);
                self.send(input.bytes(length.into()), 0);
            }
            action => {
                let (size, filling) = (input.pick(SIZES) as usize, input.any());
                let Some(stream) = self.streams.get_mut(&port) else { return };
                let Some(host) = &mut stream.host else { return };
                match action {
                    21..26 => {
                        let data = pattern(filling, size);
                        let written = host.write(&data).unwrap_or(0);
                        stream.host_sent.extend(&data[..written]);
                        self.bytes_spent += written;
                    }
                    26..30 => drop(stream.read_on_host(size)),
                    30 => {
                        let direction = input.pick(&[Shutdown::Write, Shutdown::Read]);
                        host.shutdown(direction).ok();
                        stream.may_be_cut |= direction == Shutdown::Read;
                    }
                    _ => (stream.host, stream.may_be_cut) = (None, true),
                }
            }
        }
    }

    fn give_buffers(&mut self, input: &mut Input<'_>) {
        let sizes = [input.pick(&SIZES[..5]), input.pick(&SIZES[..7])];
        for _ in 0..usize::from(input.below(8) + 1).min(MAX_WAITING_BUFFERS - self.waiting_buffers) {
            self.driver.offer(TO_GUEST, &[], &sizes);
            self.waiting_buffers += 1;
            self.bytes_spent += (sizes[0] + sizes[1]) as usize;
        }
    }

    fn packet(&self, input: &mut Input<'_>, port: u32) -> Vec<u8> {
        let stream = self.streams.get(&port);
        let usual = if stream.is_some_and(|stream| stream.guest.is_some()) { op::DATA } else { op::REQUEST };
        let op = if input.below(4) < 3 { usual } else { input.below(9).into() };
        let size = if op == op::DATA { input.pick(SIZES) } else { 0 };
        let header = Header {
            source_cid: input.mostly(&[GUEST_CID]),
            destination_cid: input.mostly(&[HOST_CID]),
            source_port: input.mostly(&[1000]),
            destination_port: input.mostly(&[port]),
            length: input.mostly(&[size]),
            kind: input.mostly(&[STREAM]),
            op,
            flags: input.below(4).into(),
            buffer_size: input.mostly(SIZES),
            forwarded: input.mostly(&[stream.map_or(0, |stream| stream.guest_received.try_into().unwrap()), 0]),
        };
        [header.as_bytes(), &pattern(input.any(), size as usize)].concat()
    }

    fn send(&mut self, packet: &[u8], cut: usize) {
        if let Ok((header, payload)) = Header::read_from_prefix(packet)
            && (header.source_cid, header.destination_cid, header.kind) == (GUEST_CID, HOST_CID, STREAM)
            && let Some(stream) = self.streams.get_mut(&{ header.destination_port })
        {
            stream.note_sent(header, payload);
        }
        let (first, second) = packet.split_at(cut.min(packet.len()));
        self.driver.request(FROM_GUEST, &[first, second], &[]);
        self.bytes_spent += packet.len();
    }

    fn listen(&mut self) {
        self.driver.process().unwrap();
        while let Some(packet) = self.driver.completed(TO_GUEST) {
            self.waiting_buffers -= 1;
            // A buffer that is too small comes back empty.
            if packet.is_empty() {
                continue;
            }
            let (header, payload) = Header::read_from_prefix(&packet).unwrap();
            assert_eq!((header.destination_cid, header.length as usize), (GUEST_CID, payload.len()));
            if header.op != op::RESET {
                let stream = self.streams.get_mut(&{ header.source_port }).expect("a port that was never offered");
                stream.check_received(header, payload);
            }
        }
    }

    /// Has the host read all that the device still holds.
    fn drain(&mut self) {
        for stream in self.streams.values_mut() {
            let Some(host) = &stream.host else { continue };
            let room = BUFFER_SIZE as usize + 2 * rustix::net::sockopt::socket_send_buffer_size(host).unwrap();
            let received_before = stream.host_received;
            while stream.read_on_host(BUFFER_SIZE as usize) > 0 {
                self.driver.process().unwrap();
            }
            assert!(stream.host_received - received_before <= room, "the device held too much");
            assert!(stream.may_be_cut || stream.host_received == stream.guest_sent.len(), "data was lost");
        }
    }
}

impl Stream {
    fn note_sent(&mut self, header: Header, payload: &[u8]) {
        match self.guest {
            None if header.op == op::REQUEST => {}
            Some(known) if known.source_port == header.source_port => {
                match (header.op, payload.get(..header.length as usize)) {
                    (op::DATA, Some(data)) => self.guest_sent.extend(data),
                    (op::CREDIT_UPDATE | op::CREDIT_REQUEST, _) => {}
                    _ => self.may_be_cut = true,
                }
                self.may_be_cut |= self.guest_sent.len() - self.host_received > BUFFER_SIZE as usize;
            }
            _ => return,
        }
        self.guest = Some(header);
    }

    fn check_received(&mut self, header: Header, payload: &[u8]) {
        let guest = self.guest.expect("a connection that the guest never asked for");
        assert_eq!({ header.destination_port }, { guest.source_port });
        let was_accepted = std::mem::replace(&mut self.is_accepted, true);
        assert_eq!(header.op == op::RESPONSE, !was_accepted, "a stream is accepted first, and once");
        assert!(self.host_sent[self.guest_received..].starts_with(payload), "the guest got other data");
        if !payload.is_empty() {
            let unread = u32::try_from(self.guest_received).unwrap().wrapping_sub(guest.forwarded);
            assert!(u64::from(unread) + u64::from(header.length) <= guest.buffer_size.into(), "credit was overrun");
        }
        self.guest_received += payload.len();
    }

    fn read_on_host(&mut self, most: usize) -> usize {
        let mut data = vec![0; most];
        let count = self.host.as_ref().map_or(0, |mut host| host.read(&mut data).unwrap_or(0));
        assert!(self.guest_sent[self.host_received..].starts_with(&data[..count]), "the host got other data");
        self.host_received += count;
        count
    }
}

/// Its period is prime, so bytes that are lost or repeated show.
fn pattern(first: u8, length: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).take(length).map(|step| first.wrapping_add(step)).collect();
    let mut bytes = period.repeat(length.div_ceil(251));
    bytes.truncate(length);
    bytes
}
