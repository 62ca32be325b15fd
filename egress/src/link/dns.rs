//! The guest's DNS server. It never forwards a query.
//!
//! Each name gets a synthetic address of its own, so the destination address of a connection tells which name
//! it is for.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use hickory_proto::op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

use crate::rules::Host;

/// The first two bytes of every synthetic address. The range is reserved for benchmarks, so the internet does
/// not use it.
const SYNTHETIC_PREFIX: [u8; 2] = [198, 19];
/// The most bytes of a query that are parsed. This is the classic limit for UDP, and a query for one name
/// is far shorter.
const MAX_QUERY_SIZE: usize = 512;
const TTL_SECONDS: u32 = 30;

/// Maps names to synthetic addresses and back. When all addresses are in use, the oldest name loses its address.
///
/// An index is the last two bytes of an address.
#[derive(Default)]
pub struct AddressTable {
    name_by_index: HashMap<u16, Host>,
    index_by_name: HashMap<Host, u16>,
    last_index: u16,
}

impl AddressTable {
    /// Returns the synthetic address of `name`, and assigns one if it has none.
    pub fn address_of(&mut self, name: &Host) -> Ipv4Addr {
        if !self.index_by_name.contains_key(name) {
            self.last_index = self.last_index.wrapping_add(1);
            if let Some(oldest) = self.name_by_index.insert(self.last_index, name.clone()) {
                self.index_by_name.remove(&oldest);
            }
            self.index_by_name.insert(name.clone(), self.last_index);
        }
        let [high, low] = self.index_by_name[name].to_be_bytes();
        Ipv4Addr::new(SYNTHETIC_PREFIX[0], SYNTHETIC_PREFIX[1], high, low)
    }

    /// Returns the name that `address` is assigned to, or else the address itself.
    pub fn host_at(&self, address: Ipv4Addr) -> Host {
        let [first, second, high, low] = address.octets();
        if [first, second] == SYNTHETIC_PREFIX
            && let Some(name) = self.name_by_index.get(&u16::from_be_bytes([high, low]))
        {
            return name.clone();
        }
        Host::Address(address.into())
    }
}

/// A standard DNS query with exactly one question.
pub struct DnsQuery {
    header: Metadata,
    question: Query,
}

/// The answer to a query.
pub enum DnsAnswer {
    /// The name does not exist.
    NxDomain,
    /// The name has no record of the type that was asked for.
    NoData,
    /// The name exists, and has this address and no other record.
    Address(Ipv4Addr),
    /// The name stands for the guest itself, in IPv4 and IPv6.
    Loopback,
}

/// How a query gets its answer.
pub enum Resolution {
    /// The answer is the same whatever the rules are.
    Immediate(DnsAnswer),
    /// The bridge must decide whether the guest may have an address for this name.
    AskBridge(Host),
}

impl DnsQuery {
    /// Parses the payload of a UDP datagram. Returns `None` if it is not such a query.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let message = Message::from_vec(bytes.get(..MAX_QUERY_SIZE).unwrap_or(bytes)).ok()?;
        let header = message.metadata;
        let [question] = message.queries.try_into().ok()?;
        let is_standard_query = header.message_type == MessageType::Query && header.op_code == OpCode::Query;
        is_standard_query.then_some(Self { header, question })
    }

    pub fn resolution(&self) -> Resolution {
        let name = self.question.name.to_ascii();
        // APT and others first ask for a host's service record, `_SERVICE._tcp.HOST`. The rules are about HOST.
        let service_host = name.split_once("._tcp.").filter(|_| self.question.query_type == RecordType::SRV);
        match (self.question.query_type, service_host.map_or(&*name, |(_, host)| host).parse::<Host>()) {
            // RFC 6761 reserves every name under `localhost` for the machine that asks. Such a name cannot be mapped.
            (_, Ok(name @ Host::Name(_))) if name.is_loopback() => Resolution::Immediate(DnsAnswer::Loopback),
            // The guest has no IPv6 route, but asks for A and AAAA records together. It still reaches an IPv6-only server
            // through the synthetic address, because the bridge makes the real connection.
            (RecordType::AAAA, _) => Resolution::Immediate(DnsAnswer::NoData),
            (RecordType::PTR, _) => Resolution::Immediate(DnsAnswer::NxDomain),
            (_, Ok(name @ Host::Name(_))) => Resolution::AskBridge(name),
            _ => Resolution::Immediate(DnsAnswer::NxDomain),
        }
    }

    /// Encodes the response that gives `answer`.
    pub fn into_response(self, answer: &DnsAnswer) -> Option<Vec<u8>> {
        let mut response = Message::response(self.header.id, OpCode::Query);
        response.metadata = Metadata::response_from_request(&self.header);
        response.metadata.recursion_available = true;
        if matches!(answer, DnsAnswer::NxDomain) {
            response.metadata.response_code = ResponseCode::NXDomain;
        }
        let data = match (answer, self.question.query_type) {
            (DnsAnswer::Address(address), RecordType::A) => Some(RData::A((*address).into())),
            (DnsAnswer::Loopback, RecordType::A) => Some(RData::A(Ipv4Addr::LOCALHOST.into())),
            (DnsAnswer::Loopback, RecordType::AAAA) => Some(RData::AAAA(Ipv6Addr::LOCALHOST.into())),
            _ => None,
        };
        if let Some(data) = data {
            response.add_answer(Record::from_rdata(self.question.name.clone(), TTL_SECONDS, data));
        }
        response.add_query(self.question);
        response.to_vec().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(number: u32) -> Host {
        Host::Name(format!("n{number}.test"))
    }

    #[test]
    fn a_flood_of_names_takes_bounded_memory_and_never_confuses_two() {
        let mut table = AddressTable::default();
        for number in 0..70_000 {
            let address = table.address_of(&name(number));
            assert_eq!(table.host_at(address), name(number));
            assert_eq!(table.address_of(&name(number)), address);
        }
        assert_eq!((table.index_by_name.len(), table.name_by_index.len()), (1 << 16, 1 << 16));
    }

    #[test]
    fn an_address_outside_the_synthetic_range_stands_for_itself() {
        let mut table = AddressTable::default();
        let [_, _, high, low] = table.address_of(&name(0)).octets();
        let outside = Ipv4Addr::new(1, 1, high, low);
        assert_eq!(table.host_at(outside), Host::Address(outside.into()));
    }
}
