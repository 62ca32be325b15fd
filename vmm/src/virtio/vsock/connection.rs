//! One guest connection, relayed to a Unix socket with flow control both ways.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::super::buffers::Buffers;
use super::packet::{HEADER_SIZE, Header, NO_MORE_RECEIVE, NO_MORE_SEND, op};

/// The most guest data that we hold for a slow reader.
pub const BUFFER_SIZE: u32 = 256 << 10;
const BOTH_WAYS: u32 = NO_MORE_RECEIVE | NO_MORE_SEND;

pub struct Connection {
    socket: UnixStream,
    host_port: u32,
    pub guest_port: u32,
    /// Cleared when a read would block; set again by the next event.
    pub may_be_readable: bool,
    is_accepted: bool,
    is_reset: bool,

    backlog: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    forwarded_as_told: Wrapping<u32>,
    credit_was_requested: bool,

    sent: Wrapping<u32>,
    guest_buffer_size: u32,
    guest_forwarded: Wrapping<u32>,

    guest_shutdown: u32,
    host_shutdown: u32,
    host_shutdown_as_told: u32,
}

impl Connection {
    pub fn new(socket: UnixStream, request: &Header) -> Self {
        Self {
            socket,
            host_port: request.destination_port,
            guest_port: request.source_port,
            may_be_readable: true,
            is_accepted: false,
            is_reset: false,
            backlog: VecDeque::new(),
            forwarded: Wrapping(0),
            forwarded_as_told: Wrapping(0),
            credit_was_requested: false,
            sent: Wrapping(0),
            guest_buffer_size: request.buffer_size,
            guest_forwarded: Wrapping(request.forwarded),
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_as_told: 0,
        }
    }

    /// Nothing more can flow either way.
    pub fn is_finished(&self) -> bool {
        self.backlog.is_empty() && (self.is_reset || self.host_shutdown_as_told == BOTH_WAYS)
    }

    pub fn receive(&mut self, header: &Header, payload: &mut Buffers<'_>) {
        (self.guest_buffer_size, self.guest_forwarded) = (header.buffer_size, Wrapping(header.forwarded));
        match header.op {
            op::DATA if self.forward(payload, header.length as usize).is_ok() => {}
            op::CREDIT_UPDATE => {}
            op::CREDIT_REQUEST => self.credit_was_requested = true,
            op::SHUTDOWN => self.guest_shutdown |= header.flags & BOTH_WAYS,
            op::RESET => (self.guest_shutdown, self.is_reset) = (BOTH_WAYS, true),
            // It broke the protocol, or overran its credit.
            _ => self.guest_shutdown = BOTH_WAYS,
        }
        self.flush();
    }

    fn forward(&mut self, payload: &mut Buffers<'_>, length: usize) -> io::Result<()> {
        let fits = length <= payload.len() && self.backlog.len() + length <= BUFFER_SIZE as usize;
        if !fits || self.guest_shutdown & NO_MORE_SEND != 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let is_next = self.backlog.is_empty();
        let written =
            if is_next { payload.write_to_file(self.socket.as_fd(), None, length, 0).unwrap_or(0) } else { 0 };
        self.count_forwarded(written);
        payload.skip(written);
        io::copy(&mut payload.take((length - written) as u64), &mut self.backlog).map(drop)
    }

    /// Passes the backlog on, as far as the socket takes it.
    pub fn flush(&mut self) {
        while !self.backlog.is_empty() {
            let written = match self.socket.write(self.backlog.as_slices().0) {
                Ok(written) => written,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => {
                    self.host_shutdown |= NO_MORE_RECEIVE;
                    self.backlog.len()
                }
            };
            self.backlog.drain(..written);
            self.count_forwarded(written);
        }
        if self.guest_shutdown & NO_MORE_SEND != 0 {
            self.socket.shutdown(Shutdown::Write).ok();
        }
    }

    /// The host has closed its end.
    pub fn hang_up(&mut self) {
        self.host_shutdown |= NO_MORE_RECEIVE;
    }

    fn count_forwarded(&mut self, count: usize) {
        self.forwarded += u32::try_from(count).unwrap_or(BUFFER_SIZE);
    }

    /// Whether `next_packet` may have something.
    pub fn wants_to_send(&self) -> bool {
        !self.is_reset && (self.pending_control().is_some() || self.can_send_data())
    }

    fn credit(&self) -> u32 {
        self.guest_buffer_size.saturating_sub((self.sent - self.guest_forwarded).0)
    }

    fn can_send_data(&self) -> bool {
        let is_open = self.host_shutdown & NO_MORE_SEND == 0 && self.guest_shutdown & NO_MORE_RECEIVE == 0;
        is_open && self.may_be_readable && self.credit() > 0
    }

    fn pending_control(&self) -> Option<u16> {
        if !self.is_accepted {
            Some(op::RESPONSE)
        } else if self.guest_shutdown == BOTH_WAYS {
            Some(op::RESET)
        } else if self.host_shutdown != self.host_shutdown_as_told {
            Some(op::SHUTDOWN)
        } else {
            let is_due = self.credit_was_requested || (self.forwarded - self.forwarded_as_told).0 >= BUFFER_SIZE / 4;
            is_due.then_some(op::CREDIT_UPDATE)
        }
    }

    /// The next header for the guest; its payload, if any, is already in `room` behind the header's place.
    pub fn next_packet(&mut self, room: &Buffers<'_>) -> Option<Header> {
        let length = if self.pending_control().is_none() { self.read_data(room) } else { 0 };
        let op = if length > 0 { op::DATA } else { self.pending_control()? };
        let mut header = Header::to_guest(self.host_port, self.guest_port, op);
        match op {
            op::RESPONSE => self.is_accepted = true,
            op::RESET => self.is_reset = true,
            op::SHUTDOWN => (header.flags, self.host_shutdown_as_told) = (self.host_shutdown, self.host_shutdown),
            _ => {}
        }
        (self.forwarded_as_told, self.credit_was_requested) = (self.forwarded, false);
        Some(Header { length, buffer_size: BUFFER_SIZE, forwarded: self.forwarded.0, ..header })
    }

    fn read_data(&mut self, room: &Buffers<'_>) -> u32 {
        let wanted = room.len().saturating_sub(HEADER_SIZE).min(self.credit() as usize);
        match room.read_from_file(HEADER_SIZE, self.socket.as_fd(), None, wanted) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.may_be_readable = false,
            Ok(0) | Err(_) => self.host_shutdown |= NO_MORE_SEND,
            Ok(count) => {
                let count = u32::try_from(count).unwrap_or(u32::MAX);
                self.sent += count;
                return count;
            }
        }
        0
    }
}
