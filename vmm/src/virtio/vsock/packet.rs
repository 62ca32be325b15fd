//! The header of a vsock packet. The names are those of the virtio spec.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The host's context id, which is the same for every VM.
pub const HOST_CID: u64 = 2;
/// The guest's context id. It need not be unique, because the host's own `AF_VSOCK` is not used.
pub const GUEST_CID: u64 = 3;
/// The only socket type that the device supports.
pub const TYPE_STREAM: u16 = 1;
pub const HEADER_SIZE: usize = size_of::<PacketHeader>();

/// The values of [`PacketHeader::op`] (`VIRTIO_VSOCK_OP_*`).
pub mod op {
    /// Asks for a connection.
    pub const REQUEST: u16 = 1;
    /// Accepts a connection.
    pub const RESPONSE: u16 = 2;
    /// Refuses or ends a connection.
    pub const RST: u16 = 3;
    /// Closes one direction or both, as its flags say.
    pub const SHUTDOWN: u16 = 4;
    /// Carries data.
    pub const RW: u16 = 5;
    /// Reports the sender's `buf_alloc` and `fwd_cnt`.
    pub const CREDIT_UPDATE: u16 = 6;
    /// Asks for a credit update.
    pub const CREDIT_REQUEST: u16 = 7;
}

/// The shutdown flag which says that the sender will receive no more data.
pub const SHUTDOWN_RCV: u32 = 1;
/// The shutdown flag which says that the sender will send no more data.
pub const SHUTDOWN_SEND: u32 = 2;
pub const SHUTDOWN_BOTH: u32 = SHUTDOWN_RCV | SHUTDOWN_SEND;

/// The start of every packet (`struct virtio_vsock_hdr`).
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct PacketHeader {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    /// The length of the payload that follows.
    pub len: u32,
    pub socket_type: u16,
    pub op: u16,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub buf_alloc: u32,
    /// How many bytes the sender has taken out of that buffer so far. The count wraps around.
    pub fwd_cnt: u32,
}

impl PacketHeader {
    /// Builds the header of a packet for the guest, with no payload, flags or credit.
    pub fn to_guest(host_port: u32, guest_port: u32, op: u16) -> Self {
        Self {
            src_cid: HOST_CID,
            dst_cid: GUEST_CID,
            src_port: host_port,
            dst_port: guest_port,
            socket_type: TYPE_STREAM,
            op,
            ..Self::default()
        }
    }
}
