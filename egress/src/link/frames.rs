//! Classifies the guest's Ethernet frames, which may hold any bytes, and builds the frames that go back to it.
//!
//! The link is point-to-point and reliable, so there is no ARP, and the guest's checksums are not verified.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::{Checksum, ChecksumCapabilities};
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN, Icmpv4Message, Icmpv4Packet, IpProtocol,
    Ipv4Packet, Ipv4Repr, TcpPacket, UDP_HEADER_LEN, UdpPacket,
};

use crate::control::{GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_MAC, MTU};

pub const MAX_FRAME_SIZE: usize = ETHERNET_HEADER_LEN + MTU as usize;
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const DNS_PORT: u16 = 53;
const ICMP_HEADER_LEN: usize = 8;
/// How many bytes of a refused packet's payload an ICMP error quotes.
const ICMP_QUOTED_PAYLOAD_LEN: usize = 8;
const ICMP_CODE_PORT_UNREACHABLE: u8 = 3;

/// Identifies a TCP connection or a DNS query. The guest has only one address, so that is left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub guest_port: u16,
    pub remote: SocketAddrV4,
}

/// A packet from the guest.
pub enum Packet<'f> {
    /// A TCP SYN, which opens a connection. This holds the whole IP packet.
    Syn(Flow, &'f [u8]),
    /// Any other TCP segment. This holds the whole IP packet.
    Segment(&'f [u8]),
    /// The payload of a UDP datagram for port 53. Any address counts, so that a program which picks its own DNS server
    /// works too.
    Dns(Flow, &'f [u8]),
    /// A packet of a protocol that is not forwarded.
    Unsupported {
        /// Where the packet was going. The port is zero unless the protocol is UDP.
        destination: SocketAddrV4,
        /// The frame that refuses it.
        icmp_error: Vec<u8>,
    },
}

/// Tells smoltcp to compute IPv4 and TCP checksums when it sends, and to verify none.
pub fn checksum_capabilities() -> ChecksumCapabilities {
    let mut capabilities = ChecksumCapabilities::ignored();
    capabilities.ipv4 = Checksum::Tx;
    capabilities.tcp = Checksum::Tx;
    capabilities
}

/// Classifies a frame. Returns `None` for one to drop: it is malformed, or not unicast IPv4 from the guest's address,
/// or ICMP other than a ping.
pub fn classify(frame: &[u8]) -> Option<Packet<'_>> {
    let frame = EthernetFrame::new_checked(frame).ok().filter(|frame| frame.ethertype() == EthernetProtocol::Ipv4)?;
    let bytes = frame.payload();
    let packet = Ipv4Packet::new_checked(bytes).ok()?;
    let Ipv4Repr { src_addr, dst_addr, next_header, .. } = Ipv4Repr::parse(&packet, &checksum_capabilities()).ok()?;
    if src_addr != GUEST_ADDRESS || dst_addr.is_multicast() || dst_addr.is_broadcast() || dst_addr.is_unspecified() {
        return None;
    }
    let flow = |guest_port, port| Flow { guest_port, remote: SocketAddrV4::new(dst_addr, port) };
    let unsupported = |port| {
        let quoted = bytes.get(..usize::from(packet.header_len()) + ICMP_QUOTED_PAYLOAD_LEN).unwrap_or(bytes);
        Packet::Unsupported {
            destination: SocketAddrV4::new(dst_addr, port),
            icmp_error: port_unreachable_frame(quoted),
        }
    };
    match next_header {
        IpProtocol::Tcp => {
            let segment = TcpPacket::new_checked(packet.payload()).ok()?;
            if segment.syn() && !segment.ack() {
                Some(Packet::Syn(flow(segment.src_port(), segment.dst_port()), bytes))
            } else {
                Some(Packet::Segment(bytes))
            }
        }
        IpProtocol::Udp => {
            let datagram = UdpPacket::new_checked(packet.payload()).ok()?;
            match datagram.dst_port() {
                DNS_PORT => Some(Packet::Dns(flow(datagram.src_port(), DNS_PORT), datagram.payload())),
                port => Some(unsupported(port)),
            }
        }
        IpProtocol::Icmp => match Icmpv4Packet::new_checked(packet.payload()).ok()?.msg_type() {
            Icmpv4Message::EchoRequest => Some(unsupported(0)),
            // An ICMP error must never be answered with another.
            _ => None,
        },
        _ => Some(unsupported(0)),
    }
}

/// Builds a frame for the guest around an IP packet of `length` bytes, which `fill` writes. Also
/// returns `fill`'s result.
pub fn ethernet_frame<T>(length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> (Vec<u8>, T) {
    let mut frame = vec![0; ETHERNET_HEADER_LEN + length];
    let (header, packet) = frame.split_at_mut(ETHERNET_HEADER_LEN);
    header.copy_from_slice(&[&GUEST_MAC[..], &GATEWAY_MAC, &u16::from(EthernetProtocol::Ipv4).to_be_bytes()].concat());
    let result = fill(packet);
    (frame, result)
}

/// Builds a frame that holds an IP packet from `src_addr` to the guest.
fn ipv4_frame(src_addr: Ipv4Addr, next_header: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let header = Ipv4Repr { src_addr, dst_addr: GUEST_ADDRESS, next_header, payload_len: payload.len(), hop_limit: 64 };
    let (frame, ()) = ethernet_frame(IPV4_HEADER_LEN + payload.len(), |bytes| {
        header.emit(&mut Ipv4Packet::new_unchecked(&mut *bytes), &checksum_capabilities());
        bytes[IPV4_HEADER_LEN..].copy_from_slice(payload);
    });
    frame
}

/// Builds the ICMP error that refuses the packet which starts with `quoted`.
fn port_unreachable_frame(quoted: &[u8]) -> Vec<u8> {
    let mut message = Icmpv4Packet::new_unchecked([&[0; ICMP_HEADER_LEN], quoted].concat());
    message.set_msg_type(Icmpv4Message::DstUnreachable);
    message.set_msg_code(ICMP_CODE_PORT_UNREACHABLE);
    message.fill_checksum();
    ipv4_frame(GATEWAY_ADDRESS, IpProtocol::Icmp, &message.into_inner())
}

/// Builds a frame that holds a UDP datagram from the remote end of `flow`. Returns `None` if `payload` is too long.
pub fn udp_frame(flow: Flow, payload: &[u8]) -> Option<Vec<u8>> {
    let mut datagram = UdpPacket::new_unchecked([&[0; UDP_HEADER_LEN], payload].concat());
    datagram.set_src_port(flow.remote.port());
    datagram.set_dst_port(flow.guest_port);
    datagram.set_len((UDP_HEADER_LEN + payload.len()).try_into().ok()?);
    Some(ipv4_frame(*flow.remote.ip(), IpProtocol::Udp, &datagram.into_inner()))
}
