//! Fuzz harnesses for this crate's own parsers. `fuzz/` runs them under libFuzzer, and a unit test runs them
//! on random bytes.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::net::SocketAddrV4;

use smoltcp::wire::{ETHERNET_HEADER_LEN, IPV4_HEADER_LEN, IpProtocol};

use crate::control::{GUEST_ADDRESS, Secret};
use crate::link::dns::{AddressTable, DnsAnswer, DnsQuery, Resolution};
use crate::link::frames::{self, Flow, Packet};
use crate::link::stack::{SynKind, TcpStack, Teardown};
use crate::proxy::detect::{DetectedProtocol, detect_protocol};
use crate::proxy::request_policy::RequestPolicy;
use crate::proxy::websocket::WebSocketScrubber;
use crate::rules::{Mapping, Rule};
use crate::secrets::scrubber::Scrubber;
use crate::secrets::substitute_secrets;

const SECRET: &str = "REAL-value-1";
const PLACEHOLDER: &str = "fake-token-2";
/// The destination of every packet that the harness builds.
const REMOTE_ADDRESS: [u8; 4] = [198, 19, 0, 1];
// Offsets in a TCP header.
const TCP_SEQUENCE_NUMBER: usize = 4;
const TCP_ACKNOWLEDGEMENT_NUMBER: usize = 8;

/// Splits `data` into pieces. Each is encoded as a byte that chooses an action, a length byte, and that many bytes.
fn pieces(mut data: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let ([choice, length], rest) = data.split_first_chunk()?;
        let (piece, rest) = rest.split_at(rest.len().min((*length).into()));
        data = rest;
        Some((*choice, piece))
    })
}

/// Builds a frame with a valid IPv4 header from the guest, around any payload.
fn ip_frame(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let (ethernet_header, ()) = frames::ethernet_frame(0, |_| ());
    let [length_high, length_low] = u16::try_from(IPV4_HEADER_LEN + payload.len()).unwrap().to_be_bytes();
    let ip_header = [0x45, 0, length_high, length_low, 0, 0, 0, 0, 64, protocol, 0, 0];
    [&ethernet_header[..], &ip_header, &GUEST_ADDRESS.octets(), &REMOTE_ADDRESS, payload].concat()
}

/// Builds a TCP segment on one of four connections. Its numbers are near those in `last_sent`, the stack's last frame,
/// so that the stack often accepts it.
fn tcp_frame(piece: &[u8], last_sent: &[u8]) -> Vec<u8> {
    let byte = |index: usize| piece.get(index).copied().unwrap_or(0);
    let number_near = |field: usize, distance: u8| {
        let last = last_sent.get(ETHERNET_HEADER_LEN + IPV4_HEADER_LEN + field..).and_then(<[u8]>::first_chunk);
        u32::from_be_bytes(*last.unwrap_or(&[0; 4])).wrapping_add_signed(distance.cast_signed().into()).to_be_bytes()
    };
    let ports = [4, byte(0) & 3, 0, 80];
    let sequence_number = number_near(TCP_ACKNOWLEDGEMENT_NUMBER, byte(1));
    let acknowledgement_number = number_near(TCP_SEQUENCE_NUMBER, byte(2));
    // These are the header length, the flags, the window, the checksum and the urgent pointer.
    let other_fields = [0x50 + (byte(0) & 0x30), byte(3), byte(4), byte(5), 0, 0, 0, 0];
    let payload = piece.get(6..).unwrap_or_default();
    let segment = [&ports[..], &sequence_number, &acknowledgement_number, &other_fields, payload].concat();
    ip_frame(IpProtocol::Tcp.into(), &segment)
}

/// Feeds the TCP stack and the DNS server the frames that `data` encodes, while connections are accepted,
/// refused and ended.
pub fn network_frames(data: &[u8]) {
    let mut stack = TcpStack::new();
    let mut addresses = AddressTable::default();
    let mut open = Vec::new();
    let mut last_sent = Vec::new();
    for (choice, piece) in pieces(data).take(64) {
        // This bit chooses between the two ways to answer a SYN, and between the two ways to end a connection.
        let is_graceful = choice & 8 == 0;
        let frame = match choice % 8 {
            0 => piece.to_vec(),
            1 => ip_frame(choice / 8, piece),
            // `udp_frame` builds a frame for the guest, so the ends are swapped to get one from the guest to port 53.
            2 => {
                frames::udp_frame(Flow { guest_port: 53, remote: SocketAddrV4::new(GUEST_ADDRESS, 9) }, piece).unwrap()
            }
            3 => {
                if let Some((flow, handle)) = open.pop() {
                    // The guest may have closed the connection already.
                    stack.socket(handle).send_slice(piece).ok();
                    stack.release(flow, if is_graceful { Teardown::Close } else { Teardown::Reset });
                }
                continue;
            }
            _ => tcp_frame(piece, &last_sent),
        };
        match frames::classify(&frame) {
            Some(Packet::Syn(flow, syn)) => match stack.register_syn(flow, syn) {
                SynKind::New if is_graceful => open.push((flow, stack.accept(flow, syn))),
                SynKind::New => stack.refuse(flow, syn),
                SynKind::Duplicate => {}
            },
            Some(Packet::Segment(packet)) => stack.receive(packet),
            Some(Packet::Dns(flow, payload)) => {
                assert!(dns_response(&mut addresses, flow, payload).is_none_or(|frame| frame.len() < 1024));
            }
            Some(Packet::Unsupported { .. }) | None => {}
        }
        stack.poll();
        assert!(open.iter().all(|(_, handle)| !stack.socket(*handle).is_listening()));
        assert!(stack.outbox.iter().all(|frame| frame.len() <= frames::MAX_FRAME_SIZE));
        last_sent = stack.outbox.drain(..).next_back().unwrap_or(last_sent);
    }
}

/// Answers a DNS query as if the bridge allowed every name.
fn dns_response(addresses: &mut AddressTable, flow: Flow, payload: &[u8]) -> Option<Vec<u8>> {
    let query = DnsQuery::parse(payload)?;
    let answer = match query.resolution() {
        Resolution::Immediate(answer) => answer,
        Resolution::AskBridge(name) => DnsAnswer::Address(addresses.address_of(&name)),
    };
    frames::udp_frame(flow, &query.into_response(&answer)?)
}

/// Uses `data` as the start of a connection, as a rule, as the parts of a request, and as a response.
pub fn proxied_bytes(data: &[u8]) {
    check_protocol_detection(data);
    check_rule_round_trip(&String::from_utf8_lossy(data));
    let scrubber = check_request(data);
    check_scrubbing(data, scrubber);
}

/// Checks that more bytes do not change a detected protocol. Otherwise the guest could choose the result by its timing.
fn check_protocol_detection(data: &[u8]) {
    let early = detect_protocol(&data[..data.len() / 2]);
    let late = detect_protocol(data);
    assert!(early == late || early.needs_more_bytes() || late == DetectedProtocol::MalformedTls);
}

/// Checks that a rule or a mapping which parses is printed in a form that parses to the same value.
fn check_rule_round_trip(text: &str) {
    if let Ok(rule) = text.parse::<Rule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    if let Ok(mapping) = text.parse::<Mapping>() {
        assert_eq!(mapping.to_string().parse(), Ok(mapping));
    }
}

/// Checks that an allowed request stays under its rule's prefix, and that the secret is not put in an ordinary header.
/// Returns the scrubber for the response.
fn check_request(data: &[u8]) -> Scrubber {
    let policy = RequestPolicy {
        target: "a.test:443".parse().unwrap(),
        request_filters: "GET a.test/v1/".parse::<Rule>().unwrap().request_filter.into_iter().collect(),
        secrets: vec![Secret { value: SECRET.into(), placeholder: PLACEHOLDER.into(), hosts: vec![], headers: vec![] }],
        may_send_secrets: true,
    };
    let mut request = hyper::Request::get("/v1/");
    for (choice, piece) in pieces(data).take(8) {
        request = match choice % 5 {
            0 => request.uri([b"/v1/", piece].concat()),
            1 => request.uri(piece),
            2 => request.header("host", piece),
            3 => request.header("authorization", [b"Basic ", piece].concat()),
            _ => request.header("referer", [piece, PLACEHOLDER.as_bytes()].concat()),
        };
    }
    let (mut head, ()) = request.body(()).unwrap_or_default().into_parts();
    if policy.apply(&mut head).is_ok() {
        assert!(head.uri.path().starts_with("/v1/") && !head.uri.path().contains("/../"));
    }
    let substitution = substitute_secrets(&mut head.headers, &policy.secrets);
    assert!(head.headers.get_all("referer").iter().all(|value| value.as_bytes().ends_with(PLACEHOLDER.as_bytes())));
    substitution.scrubber
}

/// Checks that the secret never passes the scrubber, wherever it is split, and that scrubbing keeps
/// the stream's length.
fn check_scrubbing(data: &[u8], mut scrubber: Scrubber) {
    let mut websocket_scrubber = WebSocketScrubber::new(scrubber.clone());
    let mut input_length = 0;
    let mut output = Vec::new();
    let mut websocket_output_length = 0;
    for (choice, piece) in pieces(data) {
        let (start, end) = SECRET.as_bytes().split_at(usize::from(choice) % SECRET.len());
        for chunk in [piece, start, end] {
            input_length += chunk.len();
            output.extend(scrubber.push(chunk));
            websocket_output_length += websocket_scrubber.push(chunk).len();
        }
    }
    output.extend(scrubber.release());
    assert_eq!(output.len(), input_length);
    assert!(websocket_output_length <= input_length);
    assert!(memchr::memmem::find(&output, SECRET.as_bytes()).is_none());
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn the_link_survives_any_frames(data in proptest::collection::vec(proptest::num::u8::ANY, 0..2000)) {
        network_frames(&data);
    }

    #[test]
    fn the_proxy_survives_any_bytes(data in proptest::collection::vec(proptest::num::u8::ANY, 0..2000)) {
        proxied_bytes(&data);
    }
}
