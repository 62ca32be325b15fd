//! Decides which IP addresses are public. Any other may lead to the host itself, its local network or a
//! cloud's metadata service.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The IPv4 ranges that are not public, each as its first address and the length of its prefix. All but one are IANA's
/// special-purpose, multicast and reserved ranges.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Azure's platform service, which is the only one here with a public address.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

/// Whether `address` is on the public internet. The rule `*`, or a rule for a name, allows only such addresses.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

/// Whether `address` is in 198.18.0.0/15. Some proxies and VPNs answer every DNS query with a "fake IP" address from
/// that range, and look up the real one when a connection to it arrives.
pub fn is_fake_ip(address: IpAddr) -> bool {
    matches!(address.to_canonical(), IpAddr::V4(address) if matches!(address.octets(), [198, 18 | 19, ..]))
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let is_in_range = |(start, prefix_length): &([u8; 4], u32)| {
        let differing_bits = address.to_bits() ^ u32::from_be_bytes(*start);
        differing_bits >> (32 - prefix_length) == 0
    };
    !SPECIAL_V4.iter().any(is_in_range)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let embeds_public_v4 =
        |high: u16, low: u16| is_public_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        // NAT64 and 6to4 addresses lead to the IPv4 address that is embedded in them.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embeds_public_v4(high, low),
        // These are the IETF's protocol assignments, such as Teredo, and the two ranges for documentation.
        [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
        // Only 2000::/3 is global unicast.
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}
