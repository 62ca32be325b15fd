//! The header of a vsock packet.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;
pub const HEADER_SIZE: usize = size_of::<Header>();

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

pub const NO_MORE_RECEIVE: u32 = 1;
pub const NO_MORE_SEND: u32 = 2;

#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Header {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub length: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    /// The sender's room for the other side's data, and how much of that data it has passed on so far.
    pub buffer_size: u32,
    pub forwarded: u32,
}

impl Header {
    pub fn to_guest(host_port: u32, guest_port: u32, op: u16) -> Self {
        Self {
            source_cid: HOST_CID,
            destination_cid: GUEST_CID,
            source_port: host_port,
            destination_port: guest_port,
            kind: STREAM,
            op,
            ..Self::default()
        }
    }
}
