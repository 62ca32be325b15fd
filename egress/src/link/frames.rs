//! Sorts the guest's Ethernet frames, and makes the replies that are not TCP. The guest may send any bytes.
//!
//! The link has two ends and loses nothing, so there is no ARP, and the guest's checksums are not checked.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::{Checksum, ChecksumCapabilities};
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN, Icmpv4Message, Icmpv4Packet, IpProtocol,
    Ipv4Packet, Ipv4Repr, TcpPacket, UDP_HEADER_LEN, UdpPacket,
};

use crate::control::{GATEWAY, GUEST, GUEST_MAC, MTU};

pub const MAX_FRAME: usize = ETHERNET_HEADER_LEN + MTU as usize;
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const DNS_PORT: u16 = 53;
const ICMP_HEADER_LEN: usize = 8;
/// How much of a refused packet's payload an ICMP error quotes.
const QUOTED: usize = 8;
const PORT_UNREACHABLE: u8 = 3;

/// The two ends of a connection or of a question.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub guest_port: u16,
    pub remote: SocketAddrV4,
}

pub enum Packet<'f> {
    /// The whole IP packet that opens a connection.
    Syn(Flow, &'f [u8]),
    /// Any other of TCP's.
    Segment(&'f [u8]),
    /// To any address, so that a program with a name server of its own works too.
    Dns(Flow, &'f [u8]),
    /// Where it was going, and the frame that refuses it.
    NotCarried(SocketAddrV4, Vec<u8>),
}

pub fn checksums() -> ChecksumCapabilities {
    let mut checksums = ChecksumCapabilities::ignored();
    (checksums.ipv4, checksums.tcp) = (Checksum::Tx, Checksum::Tx);
    checksums
}

/// `None` for what is malformed, or for nobody in particular.
pub fn sort(frame: &[u8]) -> Option<Packet<'_>> {
    let frame = EthernetFrame::new_checked(frame).ok().filter(|frame| frame.ethertype() == EthernetProtocol::Ipv4)?;
    let (bytes, packet) = (frame.payload(), Ipv4Packet::new_checked(frame.payload()).ok()?);
    let Ipv4Repr { src_addr, dst_addr, next_header, .. } = Ipv4Repr::parse(&packet, &checksums()).ok()?;
    if src_addr != GUEST || dst_addr.is_multicast() || dst_addr.is_broadcast() || dst_addr.is_unspecified() {
        return None;
    }
    let flow = |guest_port, port| Flow { guest_port, remote: SocketAddrV4::new(dst_addr, port) };
    let port = match next_header {
        IpProtocol::Tcp => {
            let segment = TcpPacket::new_checked(packet.payload()).ok()?;
            return Some(match segment.syn() && !segment.ack() {
                true => Packet::Syn(flow(segment.src_port(), segment.dst_port()), bytes),
                false => Packet::Segment(bytes),
            });
        }
        IpProtocol::Udp => match UdpPacket::new_checked(packet.payload()).ok()? {
            datagram if datagram.dst_port() == DNS_PORT => {
                return Some(Packet::Dns(flow(datagram.src_port(), DNS_PORT), datagram.payload()));
            }
            datagram => datagram.dst_port(),
        },
        // An error is never answered with another.
        IpProtocol::Icmp
            if Icmpv4Packet::new_checked(packet.payload()).ok()?.msg_type() != Icmpv4Message::EchoRequest =>
        {
            return None;
        }
        _ => 0,
    };
    let quoted = bytes.get(..usize::from(packet.header_len()) + QUOTED).unwrap_or(bytes);
    Some(Packet::NotCarried(SocketAddrV4::new(dst_addr, port), unreachable(quoted)))
}

/// A frame for the guest, with room after its header for a packet of `length` bytes.
pub fn with_room<T>(length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> (Vec<u8>, T) {
    let mut frame = vec![0; ETHERNET_HEADER_LEN + length];
    let (header, packet) = frame.split_at_mut(ETHERNET_HEADER_LEN);
    header.copy_from_slice(&[&GUEST_MAC[..], &GATEWAY_MAC, &u16::from(EthernetProtocol::Ipv4).to_be_bytes()].concat());
    let result = fill(packet);
    (frame, result)
}

fn packet_from(src_addr: Ipv4Addr, next_header: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let header = Ipv4Repr { src_addr, dst_addr: GUEST, next_header, payload_len: payload.len(), hop_limit: 64 };
    let fill = |bytes: &mut [u8]| {
        header.emit(&mut Ipv4Packet::new_unchecked(&mut *bytes), &checksums());
        bytes[IPV4_HEADER_LEN..].copy_from_slice(payload);
    };
    with_room(IPV4_HEADER_LEN + payload.len(), fill).0
}

fn unreachable(quoted: &[u8]) -> Vec<u8> {
    let mut message = Icmpv4Packet::new_unchecked([&[0; ICMP_HEADER_LEN], quoted].concat());
    message.set_msg_type(Icmpv4Message::DstUnreachable);
    message.set_msg_code(PORT_UNREACHABLE);
    message.fill_checksum();
    packet_from(GATEWAY, IpProtocol::Icmp, &message.into_inner())
}

pub fn datagram(flow: Flow, payload: &[u8]) -> Option<Vec<u8>> {
    let mut datagram = UdpPacket::new_unchecked([&[0; UDP_HEADER_LEN], payload].concat());
    datagram.set_src_port(flow.remote.port());
    datagram.set_dst_port(flow.guest_port);
    datagram.set_len((UDP_HEADER_LEN + payload.len()).try_into().ok()?);
    Some(packet_from(*flow.remote.ip(), IpProtocol::Udp, &datagram.into_inner()))
}
