//! One vsock connection, which is relayed to a Unix socket on the host with credit-based flow control
//! in both directions.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use vmtool_trace::OrTrace;

use super::packet::{HEADER_SIZE, PacketHeader, SHUTDOWN_BOTH, SHUTDOWN_RCV, SHUTDOWN_SEND, op};
use crate::virtio::buffers::GuestBuffers;

/// The buffer size that we advertise to the guest. It is the most guest data that we hold for a slow reader
/// on the host.
pub const BUF_ALLOC: u32 = 256 << 10;
/// The guest gets a credit update once this many bytes have been forwarded that it does not know of.
const CREDIT_UPDATE_THRESHOLD: u32 = BUF_ALLOC / 4;

/// The most data packets that the guest may have unread. Since 6.12.92, Linux counts about 576 bytes of overhead for each
/// against its buffer of 256 KiB, and resets the connection if that does not fit, although the credit counts only data.
pub const MAX_UNREAD_PACKETS: usize = 400;

/// The state of one connection.
pub struct Connection {
    socket: UnixStream,
    host_port: u32,
    pub guest_port: u32,
    /// Whether `socket` may have data. It is cleared when a read would block, and set again by the next epoll event.
    pub may_be_readable: bool,
    /// Whether the guest has been sent the `RESPONSE` that accepts the connection.
    is_accepted: bool,
    /// Whether either side has sent `RST`.
    is_reset: bool,

    /// Data from the guest that `socket` has not taken yet.
    backlog: VecDeque<u8>,
    /// How many of the guest's bytes have been passed to `socket`.
    fwd_cnt: Wrapping<u32>,
    /// The value of `fwd_cnt` in the last packet for the guest.
    last_sent_fwd_cnt: Wrapping<u32>,
    credit_was_requested: bool,

    /// How many bytes have been sent to the guest.
    tx_cnt: Wrapping<u32>,
    /// The `buf_alloc` in the guest's last packet.
    peer_buf_alloc: u32,
    /// The `fwd_cnt` in the guest's last packet.
    peer_fwd_cnt: Wrapping<u32>,
    /// The value of `tx_cnt` after each data packet that the guest has not reported as read.
    unread_packets: VecDeque<Wrapping<u32>>,
    /// Whether the guest has been asked for its `fwd_cnt` recently, and has not read enough since.
    pub has_asked_for_credit: bool,

    /// The shutdown flags of the guest's end.
    guest_shutdown: u32,
    /// The shutdown flags of the host's end.
    host_shutdown: u32,
    /// The value of `host_shutdown` that the guest has been sent.
    last_sent_host_shutdown: u32,
}

impl Connection {
    /// Creates the connection that the guest has asked for with `request`.
    pub fn new(socket: UnixStream, request: &PacketHeader) -> Self {
        Self {
            socket,
            host_port: request.dst_port,
            guest_port: request.src_port,
            may_be_readable: true,
            is_accepted: false,
            is_reset: false,
            backlog: VecDeque::new(),
            fwd_cnt: Wrapping(0),
            last_sent_fwd_cnt: Wrapping(0),
            credit_was_requested: false,
            tx_cnt: Wrapping(0),
            peer_buf_alloc: request.buf_alloc,
            peer_fwd_cnt: Wrapping(request.fwd_cnt),
            unread_packets: VecDeque::new(),
            has_asked_for_credit: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            last_sent_host_shutdown: 0,
        }
    }

    /// Whether nothing more can flow in either direction, so that the connection can be dropped.
    pub fn is_finished(&self) -> bool {
        self.backlog.is_empty() && (self.is_reset || self.last_sent_host_shutdown == SHUTDOWN_BOTH)
    }

    /// Handles a packet from the guest. One that breaks the protocol or exceeds the guest's credit
    /// resets the connection.
    pub fn handle_guest_packet(&mut self, header: &PacketHeader, payload: &mut GuestBuffers<'_>) {
        self.peer_buf_alloc = header.buf_alloc;
        self.peer_fwd_cnt = Wrapping(header.fwd_cnt);
        while self.unread_packets.pop_front_if(|end| (self.peer_fwd_cnt - *end).0.cast_signed() >= 0).is_some() {
            self.has_asked_for_credit = false;
        }
        match header.op {
            op::RW => {
                if self.forward(payload, header.len as usize).is_err() {
                    self.abort();
                }
            }
            op::CREDIT_UPDATE => {}
            op::CREDIT_REQUEST => self.credit_was_requested = true,
            op::SHUTDOWN => self.guest_shutdown |= header.flags & SHUTDOWN_BOTH,
            op::RST => {
                self.guest_shutdown = SHUTDOWN_BOTH;
                self.is_reset = true;
            }
            _ => self.abort(),
        }
        self.flush_backlog();
    }

    /// Treats the guest's end as closed, which makes the next packet for the guest an `RST`.
    fn abort(&mut self) {
        tracing::debug!(port = self.host_port, "the guest broke the vsock protocol");
        self.guest_shutdown = SHUTDOWN_BOTH;
    }

    /// Writes `length` bytes of `payload` to the socket, and keeps whatever it does not take in the backlog.
    fn forward(&mut self, payload: &mut GuestBuffers<'_>, length: usize) -> io::Result<()> {
        let fits = length <= payload.len() && self.backlog.len() + length <= BUF_ALLOC as usize;
        if !fits || self.guest_shutdown & SHUTDOWN_SEND != 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut written = 0;
        if self.backlog.is_empty() {
            // After an error the data goes to the backlog, and `flush_backlog` deals with the error.
            written = payload.write_to_file(self.socket.as_fd(), None, length, 0).unwrap_or(0);
        }
        self.count_forwarded(written);
        payload.skip(written);
        io::copy(&mut payload.take((length - written) as u64), &mut self.backlog)?;
        Ok(())
    }

    /// Writes as much of the backlog as the socket takes. Once it is empty, also passes on the guest's shutdown.
    pub fn flush_backlog(&mut self) {
        while !self.backlog.is_empty() {
            let consumed = match self.socket.write(self.backlog.as_slices().0) {
                Ok(written) => written,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The host has stopped reading, so the backlog is discarded.
                Err(_) => {
                    self.host_shutdown |= SHUTDOWN_RCV;
                    self.backlog.len()
                }
            };
            self.backlog.drain(..consumed);
            self.count_forwarded(consumed);
        }
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            self.socket.shutdown(Shutdown::Write).ok_or_trace("shut down a vsock connection's socket");
        }
    }

    /// Records that the host has closed its end. What it wrote before that is still delivered.
    pub fn handle_host_hangup(&mut self) {
        self.host_shutdown |= SHUTDOWN_RCV;
    }

    fn count_forwarded(&mut self, count: usize) {
        self.fwd_cnt += u32::try_from(count).unwrap_or(BUF_ALLOC);
    }

    /// Whether [`Self::next_packet`] may return a packet.
    pub fn wants_to_send(&self) -> bool {
        !self.is_reset && (self.pending_control_op().is_some() || self.can_send_data())
    }

    /// Returns how many more bytes the guest has room for.
    fn peer_credit(&self) -> u32 {
        self.peer_buf_alloc.saturating_sub((self.tx_cnt - self.peer_fwd_cnt).0)
    }

    fn can_send_data(&self) -> bool {
        self.has_data_and_credit() && self.unread_packets.len() < MAX_UNREAD_PACKETS
    }

    /// Whether only the number of unread packets holds data back.
    ///
    /// A guest need not report that it has read them, since they hardly fill its buffer. So it has to be asked.
    pub fn waits_for_reader(&self) -> bool {
        !self.is_reset && self.has_data_and_credit() && !self.can_send_data()
    }

    fn has_data_and_credit(&self) -> bool {
        let is_open = self.host_shutdown & SHUTDOWN_SEND == 0 && self.guest_shutdown & SHUTDOWN_RCV == 0;
        is_open && self.may_be_readable && self.peer_credit() > 0
    }

    /// Returns the op of the control packet that the guest must get before any more data, if one is due.
    fn pending_control_op(&self) -> Option<u16> {
        if !self.is_accepted {
            Some(op::RESPONSE)
        } else if self.guest_shutdown == SHUTDOWN_BOTH {
            Some(op::RST)
        } else if self.host_shutdown != self.last_sent_host_shutdown {
            Some(op::SHUTDOWN)
        } else if self.credit_was_requested || (self.fwd_cnt - self.last_sent_fwd_cnt).0 >= CREDIT_UPDATE_THRESHOLD {
            Some(op::CREDIT_UPDATE)
        } else if self.waits_for_reader() && !self.has_asked_for_credit {
            Some(op::CREDIT_REQUEST)
        } else {
            None
        }
    }

    /// Returns the header of the next packet for the guest, if there is one.
    ///
    /// The payload is written to `buffers`, after the space for the header. The caller writes the header.
    pub fn next_packet(&mut self, buffers: &GuestBuffers<'_>) -> Option<PacketHeader> {
        let len = if self.pending_control_op().is_none() { self.read_payload(buffers) } else { 0 };
        // A read that reaches the end of the stream makes a `SHUTDOWN` due, so this asks again.
        let op = if len > 0 { op::RW } else { self.pending_control_op()? };
        let mut header = PacketHeader::to_guest(self.host_port, self.guest_port, op);
        match op {
            op::RESPONSE => self.is_accepted = true,
            op::RST => self.is_reset = true,
            op::CREDIT_REQUEST => self.has_asked_for_credit = true,
            op::SHUTDOWN => {
                header.flags = self.host_shutdown;
                self.last_sent_host_shutdown = self.host_shutdown;
            }
            _ => {}
        }
        // Every packet doubles as a credit update.
        self.last_sent_fwd_cnt = self.fwd_cnt;
        self.credit_was_requested = false;
        Some(PacketHeader { len, buf_alloc: BUF_ALLOC, fwd_cnt: self.fwd_cnt.0, ..header })
    }

    /// Reads from the socket into `buffers`, within the guest's credit, and returns how many bytes it read.
    fn read_payload(&mut self, buffers: &GuestBuffers<'_>) -> u32 {
        let limit = buffers.len().saturating_sub(HEADER_SIZE).min(self.peer_credit() as usize);
        match buffers.read_from_file(HEADER_SIZE, self.socket.as_fd(), None, limit) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.may_be_readable = false;
                0
            }
            Ok(0) | Err(_) => {
                self.host_shutdown |= SHUTDOWN_SEND;
                0
            }
            Ok(count) => {
                let count = u32::try_from(count).unwrap_or(u32::MAX);
                self.tx_cnt += count;
                self.unread_packets.push_back(self.tx_cnt);
                count
            }
        }
    }
}
