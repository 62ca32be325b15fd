//! The sockets of the egress process: a channel to the bridge for JSON messages, and a link to the VMM for frames.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixDatagram;

const MAX_MESSAGE_SIZE: usize = 128 << 10;
/// The size of a control message that holds one descriptor.
const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(1));
/// The send buffer to ask for, which holds several frames of the largest size. The kernel may give less.
const SEND_BUFFER_SIZE: usize = 1 << 20;

/// Creates the two ends of a [`Channel`].
pub fn channel_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    socket_pair(net::SocketType::SEQPACKET)
}

/// Creates the two ends of the link that carries the guest's frames. They are datagram sockets, because QEMU accepts no
/// other type that keeps frames apart.
pub fn link_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    socket_pair(net::SocketType::DGRAM)
}

fn socket_pair(kind: net::SocketType) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
    let (one, other) = net::socketpair(net::AddressFamily::UNIX, kind, flags, None)?;
    net::sockopt::set_socket_send_buffer_size(&one, SEND_BUFFER_SIZE)?;
    net::sockopt::set_socket_send_buffer_size(&other, SEND_BUFFER_SIZE)?;
    Ok((one, other))
}

/// One end of a [`channel_pair`]. Each message is a JSON value of bounded size, with at most one descriptor.
pub struct Channel(UnixDatagram);

impl Channel {
    /// Wraps one end of a [`channel_pair`]. Must be called within a Tokio runtime.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    /// Sends `message` as one packet, and passes `file` with it.
    pub async fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        if bytes.len() > MAX_MESSAGE_SIZE {
            return Err(io::Error::other("a message is too long"));
        }
        let send = || {
            let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if file.is_some() {
                ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            }
            Ok(net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut ancillary, net::SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await?;
        Ok(())
    }

    /// Receives a message and its descriptor, if it has one. Fails with `UnexpectedEof` once the peer has
    /// closed its end.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let receive = || {
            let mut bytes = vec![0; MAX_MESSAGE_SIZE];
            let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let flags = net::RecvFlags::CMSG_CLOEXEC;
            let length = net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags)?.bytes;
            let file = ancillary.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            if length == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // The parser's own error is dropped, because it could quote a secret.
            let message = serde_json::from_slice(&bytes[..length]).map_err(|_| io::ErrorKind::InvalidData)?;
            Ok((message, file))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}
