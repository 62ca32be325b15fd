//! The channel on which the bridge tells the VMM which vsock ports the guest may connect to.
//!
//! An offer is one message: a port number, and one end of a new Unix socket pair. When the guest connects to that port,
//! the VMM's vsock device joins the connection to that socket.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net;

use crate::fd_passing;

/// Creates the two ends of a channel for [`offer_stream`]. Both are non-blocking.
pub fn offer_channel() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
    Ok(net::socketpair(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None)?)
}

/// Lets the guest connect to host port `port`, once, and returns the host's end of that connection.
pub fn offer_stream(channel: impl AsFd, port: u32) -> io::Result<UnixStream> {
    let (host_end, device_end) = UnixStream::pair()?;
    fd_passing::send(channel, &port.to_le_bytes(), &[device_end.as_fd()])?;
    Ok(host_end)
}

/// Receives the next offer that [`offer_stream`] has sent: the port, and the device's end of the connection.
pub fn receive_offer(channel: impl AsFd) -> io::Result<(u32, UnixStream)> {
    let mut port = [0; 4];
    let [stream] = fd_passing::receive(channel, &mut port)?;
    Ok((u32::from_le_bytes(port), stream.into()))
}
