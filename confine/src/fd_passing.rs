//! Passes descriptors over Unix sockets with `SCM_RIGHTS`, so that nothing needs a name in the file system.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

/// The size of a control message that holds eight descriptors.
const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(8));

/// Sends `bytes` with up to eight descriptors.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, net::SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives exactly `N` descriptors, and reads the message that came with them into `bytes`.
pub fn receive<const N: usize>(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<[OwnedFd; N]> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut ancillary, net::RecvFlags::CMSG_CLOEXEC)?;
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            descriptors.extend(received);
        }
    }
    descriptors
        .try_into()
        .map_err(|_| io::Error::new(io::ErrorKind::UnexpectedEof, "the expected descriptors did not arrive"))
}
