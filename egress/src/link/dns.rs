//! The guest's name server. It forwards no question, and gives each name a made-up address of its own, by which a
//! connection tells which name it is for.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use hickory_proto::op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

use crate::rules::Host;

/// The first two bytes of each made-up address, in a range that the internet does not use.
const RANGE: [u8; 2] = [198, 19];
/// The classic limit, which a question for one name never nears.
const MAX_QUESTION: usize = 512;
const TTL_SECONDS: u32 = 30;

/// When the range is used up, the oldest names give way.
#[derive(Default)]
pub struct Names {
    by_number: HashMap<u16, Host>,
    numbers: HashMap<Host, u16>,
    last: u16,
}

impl Names {
    pub fn address_of(&mut self, name: &Host) -> Ipv4Addr {
        if !self.numbers.contains_key(name) {
            self.last = self.last.wrapping_add(1);
            if let Some(oldest) = self.by_number.insert(self.last, name.clone()) {
                self.numbers.remove(&oldest);
            }
            self.numbers.insert(name.clone(), self.last);
        }
        let [high, low] = self.numbers[name].to_be_bytes();
        Ipv4Addr::new(RANGE[0], RANGE[1], high, low)
    }

    /// What the guest means by an address.
    pub fn host_at(&self, address: Ipv4Addr) -> Host {
        let [first, second, high, low] = address.octets();
        let name = self.by_number.get(&u16::from_be_bytes([high, low])).filter(|_| [first, second] == RANGE);
        name.cloned().unwrap_or(Host::Address(address.into()))
    }
}

pub struct Question {
    header: Metadata,
    query: Query,
}

/// What there is to say of a name.
pub enum Finding {
    NoSuchName,
    NoRecord,
    At(Ipv4Addr),
}

impl Question {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let Message { metadata: header, queries, .. } =
            Message::from_vec(bytes.get(..MAX_QUESTION).unwrap_or(bytes)).ok()?;
        let [query] = queries.try_into().ok()?;
        (header.message_type == MessageType::Query && header.op_code == OpCode::Query).then_some(Self { header, query })
    }

    /// The name that the bridge must be asked about, or else the answer.
    pub fn subject(&self) -> Result<Host, Finding> {
        match (self.query.query_type, self.query.name.to_ascii().parse()) {
            // The guest has no IPv6, and asks for both kinds at once. The host reaches either.
            (RecordType::AAAA, _) => Err(Finding::NoRecord),
            (RecordType::PTR, _) => Err(Finding::NoSuchName),
            (_, Ok(name @ Host::Name(_))) => Ok(name),
            _ => Err(Finding::NoSuchName),
        }
    }

    pub fn reply(self, finding: &Finding) -> Option<Vec<u8>> {
        let mut reply = Message::response(self.header.id, OpCode::Query);
        reply.metadata = Metadata::response_from_request(&self.header);
        reply.metadata.recursion_available = true;
        match finding {
            Finding::NoSuchName => reply.metadata.response_code = ResponseCode::NXDomain,
            Finding::At(address) if self.query.query_type == RecordType::A => {
                reply.add_answer(Record::from_rdata(self.query.name.clone(), TTL_SECONDS, RData::A((*address).into())));
            }
            _ => {}
        }
        reply.add_query(self.query);
        reply.to_vec().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_takes_bounded_room_and_never_confuses_two() {
        let (mut names, name) = (Names::default(), |number: u32| Host::Name(format!("n{number}.test")));
        for number in 0..70_000 {
            let address = names.address_of(&name(number));
            assert_eq!((names.host_at(address), names.address_of(&name(number))), (name(number), address));
        }
        assert_eq!((names.numbers.len(), names.by_number.len()), (1 << 16, 1 << 16));
        assert_eq!(names.host_at([1, 1, 0, 1].into()), Host::Address([1, 1, 0, 1].into()));
    }
}
