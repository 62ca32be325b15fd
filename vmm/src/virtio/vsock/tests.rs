use std::io::{Read, Write};

use proptest::prelude::*;

use super::super::fuzzing::seeded;
use super::super::mock::{Driver, MEMORY_SIZE};
use super::packet::NO_MORE_SEND;
use super::*;

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const PORT: u32 = 7;

struct Guest {
    driver: Driver,
    offers: OwnedFd,
    buffer_size: u32,
}

impl Guest {
    fn new() -> Self {
        let (offers, device_end) = passing::offer_channel().unwrap();
        let mut driver = Driver::new(Vsock::new(device_end).unwrap());
        (0..64).for_each(|_| driver.offer(TO_GUEST, &[], &[4096]));
        Self { driver, offers, buffer_size: 1 << 20 }
    }

    fn connected(buffer_size: u32) -> (Self, UnixStream) {
        let mut guest = Self { buffer_size, ..Self::new() };
        let host = passing::offer_stream(&guest.offers, PORT).unwrap();
        guest.send(op::REQUEST, 0, &[]);
        assert_eq!(guest.next().unwrap().0, op::RESPONSE);
        (guest, host)
    }

    fn send(&mut self, op: u16, flags: u32, payload: &[&[u8]]) {
        let header = Header {
            source_cid: GUEST_CID,
            destination_cid: HOST_CID,
            length: payload.concat().len().try_into().unwrap(),
            flags,
            buffer_size: self.buffer_size,
            ..Header::to_guest(1000, PORT, op)
        };
        self.driver.request(FROM_GUEST, &[&[header.as_bytes()], payload].concat(), &[]);
    }

    fn next(&mut self) -> Option<(u16, Vec<u8>)> {
        self.driver.process().unwrap();
        let packet = self.driver.completed(TO_GUEST)?;
        let (header, payload) = Header::read_from_prefix(&packet).unwrap();
        Some((header.op, payload.to_vec()))
    }
}

#[test]
fn a_port_that_was_not_offered_is_refused() {
    let mut guest = Guest::new();
    guest.send(op::REQUEST, 0, &[]);
    assert_eq!(guest.next(), Some((op::RESET, vec![])));
}

#[test]
fn a_payload_over_several_descriptors_arrives_whole_and_then_its_end() {
    let (mut guest, mut host) = Guest::connected(4096);
    guest.send(op::DATA, 0, &[b"one ", b"two ", b"three"]);
    guest.send(op::SHUTDOWN, NO_MORE_SEND, &[]);
    let mut text = String::new();
    host.read_to_string(&mut text).unwrap();
    assert_eq!(text, "one two three");
}

#[test]
fn the_guest_gets_no_more_than_it_has_room_for() {
    let (mut guest, mut host) = Guest::connected(4);
    host.write_all(b"123456").unwrap();
    assert_eq!(guest.next(), Some((op::DATA, b"1234".to_vec())));
    assert_eq!(guest.next(), None);
    guest.buffer_size = 100;
    guest.send(op::CREDIT_UPDATE, 0, &[]);
    assert_eq!(guest.next(), Some((op::DATA, b"56".to_vec())));
    drop(host);
    assert_eq!(guest.next().unwrap().0, op::SHUTDOWN);
}

#[test]
fn a_guest_that_ignores_its_credit_is_cut_off() {
    let (mut guest, _slow_host) = Guest::connected(4096);
    for _ in 0..16 {
        guest.send(op::DATA, 0, &[&vec![0; BUFFER_SIZE as usize / 2]]);
    }
    assert!(std::iter::from_fn(|| guest.next()).any(|(op, _)| op == op::RESET));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn every_chain_is_completed_whatever_it_holds(
        packets in prop::collection::vec((0..9u16, any::<u32>(), prop::collection::vec(any::<u8>(), 0..60)), 0..8),
        wild in prop::collection::vec((prop_oneof![any::<u64>(), 0..MEMORY_SIZE as u64], any::<u32>(), 0..8u16), 1..6),
    ) {
        let (mut guest, _host) = Guest::connected(4096);
        for (op, flags, bytes) in packets {
            guest.send(op, flags, &[&bytes]);
            guest.driver.request(FROM_GUEST, &[&bytes], &[]);
        }
        guest.driver.offer_raw(FROM_GUEST, &wild);
        guest.driver.process().unwrap();
        prop_assert!(guest.driver.completed(FROM_GUEST).is_some());
    }
}
