//! Passing descriptors over Unix sockets, so that nothing needs a name in the file system.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

const SPACE: usize = rustix::cmsg_space!(ScmRights(8));

/// The two ends of a channel for [`offer_stream`]. Neither blocks.
pub fn offer_channel() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
    Ok(net::socketpair(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None)?)
}

/// Lets the guest connect to host port `port`, once, and returns the host's end of that connection.
pub fn offer_stream(channel: impl AsFd, port: u32) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    send(channel, &port.to_le_bytes(), &[theirs.as_fd()])?;
    Ok(ours)
}

/// Takes the next stream that [`offer_stream`] has offered, with its port.
pub fn receive_offer(channel: impl AsFd) -> io::Result<(u32, UnixStream)> {
    let mut port = [0; 4];
    let [stream] = receive(channel, &mut port)?;
    Ok((u32::from_le_bytes(port), stream.into()))
}

/// Sends `bytes` with up to eight descriptors.
pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(files));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, net::SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives exactly `N` descriptors, and the bytes that came with them.
pub fn receive<const N: usize>(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<[OwnedFd; N]> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut ancillary, net::RecvFlags::CMSG_CLOEXEC)?;
    let mut files = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    files
        .try_into()
        .map_err(|_| io::Error::new(io::ErrorKind::UnexpectedEof, "the expected descriptors did not arrive"))
}
