//! Harnesses for what we parse ourselves. `fuzz/` runs them under libFuzzer, and the tests on random bytes.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::sync::Arc;

use smoltcp::wire::{ETHERNET_HEADER_LEN, IPV4_HEADER_LEN};

use crate::control::{GUEST, Secret};
use crate::link::dns::{Finding, Names, Question};
use crate::link::frames::{self, Flow, Packet};
use crate::link::stack::{Parting, Stack};
use crate::proxy::request::Checks;
use crate::proxy::sniff::{Speech, sniff};
use crate::proxy::websocket::Messages;
use crate::rules::{Mapping, Rule};
use crate::secrets::swap_in;

const REAL: &str = "REAL-value-1";
const FAKE: &str = "fake-token-2";

/// Pieces that each start with a byte to choose by, and a length.
fn pieces(mut data: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let ([choice, length], rest) = data.split_first_chunk()?;
        let piece;
        (piece, data) = rest.split_at(rest.len().min((*length).into()));
        Some((*choice, piece))
    })
}

fn ip_frame(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = u16::try_from(IPV4_HEADER_LEN + payload.len()).unwrap().to_be_bytes();
    let header = [0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0];
    frames::with_room(0, |_| ())
        .0
        .into_iter()
        .chain(header)
        .chain(GUEST.octets())
        .chain([198, 19, 0, 1])
        .chain(payload.iter().copied())
        .collect()
}

/// A segment on one of a few connections, with numbers near those that the stack has last sent.
fn segment(piece: &[u8], last_sent: &[u8]) -> Vec<u8> {
    let byte = |at: usize| piece.get(at).copied().unwrap_or(0);
    let near = |at: usize, offset: u8| {
        let last = last_sent.get(ETHERNET_HEADER_LEN + IPV4_HEADER_LEN + at..).and_then(<[u8]>::first_chunk);
        u32::from_be_bytes(*last.unwrap_or(&[0; 4])).wrapping_add_signed(offset.cast_signed().into()).to_be_bytes()
    };
    let ports = [4, byte(0) & 3, 0, 80];
    let rest = [0x50 + (byte(0) & 0x30), byte(3), byte(4), byte(5), 0, 0, 0, 0];
    ip_frame(6, &[&ports[..], &near(8, byte(1)), &near(4, byte(2)), &rest, piece.get(6..).unwrap_or_default()].concat())
}

/// Frames from the guest, among what the proxy does with connections.
pub fn network_frames(data: &[u8]) {
    let (mut stack, mut names, mut open, mut last_sent) = (Stack::new(), Names::default(), Vec::new(), Vec::new());
    for (choice, piece) in pieces(data).take(64) {
        let frame = match choice % 8 {
            0 => piece.to_vec(),
            1 => ip_frame(choice / 8, piece),
            2 => {
                frames::datagram(Flow { guest_port: 53, remote: std::net::SocketAddrV4::new(GUEST, 9) }, piece).unwrap()
            }
            3 => {
                if let Some((flow, handle)) = open.pop() {
                    stack.socket(handle).send_slice(piece).ok();
                    stack.part(flow, if choice & 8 == 0 { Parting::Close } else { Parting::Reset });
                }
                continue;
            }
            _ => segment(piece, &last_sent),
        };
        match frames::sort(&frame) {
            Some(Packet::Syn(flow, syn)) if stack.hold(flow, syn) => match choice & 8 {
                0 => open.push((flow, stack.accept(flow, syn))),
                _ => stack.refuse(flow, syn),
            },
            Some(Packet::Segment(packet)) => stack.receive(packet),
            Some(Packet::Dns(flow, question)) => {
                let answer = |question: Question| {
                    let finding =
                        question.subject().map_or_else(|known| known, |name| Finding::At(names.address_of(&name)));
                    frames::datagram(flow, &question.reply(&finding)?)
                };
                assert!(Question::parse(question).and_then(answer).is_none_or(|reply| reply.len() < 1024));
            }
            _ => {}
        }
        stack.advance();
        assert!(open.iter().all(|(_, handle)| !stack.socket(*handle).is_listening()));
        assert!(stack.outbox.iter().all(|frame| frame.len() <= frames::MAX_FRAME));
        last_sent = stack.outbox.drain(..).next_back().unwrap_or(last_sent);
    }
}

/// A real ClientHello.
pub fn client_hello(name: &'static str) -> Vec<u8> {
    let config = crate::proxy::tls::client_config(rustls::RootCertStore::empty()).unwrap();
    let client = rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap());
    let mut hello = Vec::new();
    client.unwrap().write_tls(&mut hello).unwrap();
    hello
}

/// The same bytes as a greeting, a rule, the parts of a request, and a reply.
pub fn proxied_bytes(data: &[u8]) {
    // More bytes must not change a verdict, or the guest could choose it by its timing.
    let (early, late) = (sniff(&data[..data.len() / 2]), sniff(data));
    assert!(early == late || matches!(early, Speech::Undecided | Speech::PartOfTls) || late == Speech::BrokenTls);

    let text = String::from_utf8_lossy(data);
    assert!(text.parse::<Rule>().into_iter().all(|rule| rule.to_string().parse() == Ok(rule)));
    assert!(text.parse::<Mapping>().into_iter().all(|mapping| mapping.to_string().parse() == Ok(mapping)));

    let secrets = vec![Secret { value: REAL.into(), placeholder: FAKE.into(), hosts: vec![], headers: vec![] }];
    let requests = "GET a.test/v1/".parse::<Rule>().unwrap().requests.into_iter().collect();
    let checks = Checks { target: "a.test:443".parse().unwrap(), requests, secrets, may_send_secrets: true };
    let mut request = hyper::Request::get("/v1/");
    for (choice, piece) in pieces(data).take(8) {
        request = match choice % 5 {
            0 => request.uri([b"/v1/", piece].concat()),
            1 => request.uri(piece),
            2 => request.header("host", piece),
            3 => request.header("authorization", [b"Basic ", piece].concat()),
            _ => request.header("referer", [piece, FAKE.as_bytes()].concat()),
        };
    }
    let mut head = request.body(()).unwrap_or_default().into_parts().0;
    if checks.apply(&mut head).is_ok() {
        assert!(head.uri.path().starts_with("/v1/") && !head.uri.path().contains("/../"));
    }
    let mut scrubber = swap_in(&mut head.headers, &checks.secrets).scrubber;
    assert!(head.headers.get_all("referer").iter().all(|value| value.as_bytes().ends_with(FAKE.as_bytes())));

    let (mut messages, mut sent, mut passed, mut framed) = (Messages::new(scrubber.clone()), 0, Vec::new(), 0);
    for (choice, piece) in pieces(data) {
        let (start, end) = REAL.as_bytes().split_at(usize::from(choice) % REAL.len());
        for chunk in [piece, start, end] {
            sent += chunk.len();
            passed.extend(scrubber.push(chunk));
            framed += messages.push(chunk).len();
        }
    }
    passed.extend(scrubber.release());
    assert!(passed.len() == sent && framed <= sent && memchr::memmem::find(&passed, REAL.as_bytes()).is_none());
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn any_bytes_are_survived(data in proptest::collection::vec(proptest::num::u8::ANY, 0..2000)) {
        network_frames(&data);
        proxied_bytes(&data);
    }
}
