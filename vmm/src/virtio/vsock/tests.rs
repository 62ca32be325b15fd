//! Tests of the vsock device through a mock driver.

use std::io::{Read, Write};

use proptest::prelude::*;

use super::super::fuzzing::fixed_seed_config;
use super::super::mock::{MEMORY_SIZE, MockDriver};
use super::packet::SHUTDOWN_SEND;
use super::*;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;
const PORT: u32 = 7;

/// A guest with one socket, which talks to [`PORT`].
struct Guest {
    driver: MockDriver,
    offers: OwnedFd,
    buf_alloc: u32,
    fwd_cnt: u32,
}

impl Guest {
    fn new() -> Self {
        let (offers, device_end) = stream_offers::offer_channel().unwrap();
        let mut driver = MockDriver::new(Vsock::new(device_end).unwrap());
        for _ in 0..64 {
            driver.offer(RX_QUEUE, &[], &[4096]);
        }
        Self { driver, offers, buf_alloc: 1 << 20, fwd_cnt: 0 }
    }

    /// Returns a connected guest that advertises `buf_alloc`, and the host's end of its connection.
    fn connected(buf_alloc: u32) -> (Self, UnixStream) {
        let mut guest = Self { buf_alloc, ..Self::new() };
        let host = stream_offers::offer_stream(&guest.offers, PORT).unwrap();
        guest.send(op::REQUEST, 0, &[]);
        assert_eq!(guest.receive().unwrap().0, op::RESPONSE);
        (guest, host)
    }

    fn send(&mut self, op: u16, flags: u32, payload: &[&[u8]]) {
        let header = PacketHeader {
            src_cid: GUEST_CID,
            dst_cid: HOST_CID,
            len: payload.concat().len().try_into().unwrap(),
            flags,
            buf_alloc: self.buf_alloc,
            fwd_cnt: self.fwd_cnt,
            ..PacketHeader::to_guest(1000, PORT, op)
        };
        self.driver.request(TX_QUEUE, &[&[header.as_bytes()], payload].concat(), &[]);
    }

    /// Returns the op and the payload of the next packet from the device.
    fn receive(&mut self) -> Option<(u16, Vec<u8>)> {
        self.driver.process().unwrap();
        let packet = self.driver.pop_used(RX_QUEUE)?;
        let (header, payload) = PacketHeader::read_from_prefix(&packet).unwrap();
        Some((header.op, payload.to_vec()))
    }
}

#[test]
fn a_port_that_was_not_offered_is_refused() {
    let mut guest = Guest::new();
    guest.send(op::REQUEST, 0, &[]);
    assert_eq!(guest.receive(), Some((op::RST, vec![])));
}

#[test]
fn a_payload_over_several_descriptors_arrives_whole_before_the_shutdown() {
    let (mut guest, mut host) = Guest::connected(4096);
    guest.send(op::RW, 0, &[b"one ", b"two ", b"three"]);
    guest.send(op::SHUTDOWN, SHUTDOWN_SEND, &[]);
    let mut text = String::new();
    host.read_to_string(&mut text).unwrap();
    assert_eq!(text, "one two three");
}

#[test]
fn the_guest_gets_no_more_than_it_has_room_for() {
    let (mut guest, mut host) = Guest::connected(4);
    host.write_all(b"123456").unwrap();
    assert_eq!(guest.receive(), Some((op::RW, b"1234".to_vec())));
    assert_eq!(guest.receive(), None);
    guest.buf_alloc = 100;
    guest.send(op::CREDIT_UPDATE, 0, &[]);
    assert_eq!(guest.receive(), Some((op::RW, b"56".to_vec())));
}

#[test]
fn small_packets_wait_until_the_guest_has_read_the_earlier_ones() {
    let (mut guest, mut host) = Guest::connected(256 << 10);
    for _ in 0..connection::MAX_UNREAD_PACKETS {
        host.write_all(b"x").unwrap();
        assert_eq!(guest.receive(), Some((op::RW, b"x".to_vec())));
        guest.driver.offer(RX_QUEUE, &[], &[4096]);
    }
    host.write_all(b"last").unwrap();
    // The guest has read nothing, so it is asked again after a while.
    for _ in 0..3 {
        let next = (0..1000).find_map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            guest.receive()
        });
        assert_eq!(next, Some((op::CREDIT_REQUEST, vec![])));
        guest.send(op::CREDIT_UPDATE, 0, &[]);
    }
    guest.fwd_cnt = 1;
    guest.send(op::CREDIT_UPDATE, 0, &[]);
    assert!(std::iter::from_fn(|| guest.receive()).any(|packet| packet == (op::RW, b"last".to_vec())));
}

#[test]
fn the_guest_is_told_when_the_host_closes() {
    let (mut guest, host) = Guest::connected(4096);
    drop(host);
    assert_eq!(guest.receive().unwrap().0, op::SHUTDOWN);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let (mut guest, _slow_host) = Guest::connected(4096);
    for _ in 0..16 {
        guest.send(op::RW, 0, &[&vec![0; BUF_ALLOC as usize / 2]]);
    }
    assert!(std::iter::from_fn(|| guest.receive()).any(|(op, _)| op == op::RST));
}

proptest! {
    #![proptest_config(fixed_seed_config(256))]

    #[test]
    fn every_chain_is_completed_whatever_it_holds(
        packets in prop::collection::vec((0..9u16, any::<u32>(), prop::collection::vec(any::<u8>(), 0..60)), 0..8),
        random_descriptors in prop::collection::vec((prop_oneof![any::<u64>(), 0..MEMORY_SIZE as u64], any::<u32>(), 0..8u16), 1..6),
    ) {
        let (mut guest, _host) = Guest::connected(4096);
        for (op, flags, bytes) in packets {
            guest.send(op, flags, &[&bytes]);
            guest.driver.request(TX_QUEUE, &[&bytes], &[]);
        }
        guest.driver.offer_raw(TX_QUEUE, &random_descriptors);
        guest.driver.process().unwrap();
        prop_assert!(guest.driver.pop_used(TX_QUEUE).is_some());
    }
}
