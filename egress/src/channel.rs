//! JSON messages of bounded size on a packet socket, each with at most one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixDatagram;

const MAX_MESSAGE: usize = 128 << 10;
const SPACE: usize = rustix::cmsg_space!(ScmRights(1));
/// Room for several whole frames. The kernel may give less.
const SOCKET_BUFFER: usize = 1 << 20;

/// The two ends of a [`Channel`].
pub fn channel_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    socket_pair(net::SocketType::SEQPACKET)
}

/// The two ends of the link that carries the guest's frames, of the one kind that QEMU takes too.
pub fn link_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    socket_pair(net::SocketType::DGRAM)
}

fn socket_pair(kind: net::SocketType) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
    let (one, other) = net::socketpair(net::AddressFamily::UNIX, kind, flags, None)?;
    net::sockopt::set_socket_send_buffer_size(&one, SOCKET_BUFFER)?;
    net::sockopt::set_socket_send_buffer_size(&other, SOCKET_BUFFER)?;
    Ok((one, other))
}

/// One end of a [`channel_pair`].
pub struct Channel(UnixDatagram);

impl Channel {
    /// Must be called within a runtime.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    /// Sends a message whole.
    pub async fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        if bytes.len() > MAX_MESSAGE {
            return Err(io::Error::other("a message is too long"));
        }
        let send = || {
            let mut space = [MaybeUninit::uninit(); SPACE];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if file.is_some() {
                ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            }
            Ok(net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut ancillary, net::SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// Fails once the peer has gone.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let receive = || {
            let (mut bytes, mut space) = (vec![0; MAX_MESSAGE], [MaybeUninit::uninit(); SPACE]);
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let flags = net::RecvFlags::CMSG_CLOEXEC;
            let length = net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags)?.bytes;
            let file = ancillary.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            match length {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                // The parser's own error could quote a secret.
                _ => Ok((serde_json::from_slice(&bytes[..length]).map_err(|_| io::ErrorKind::InvalidData)?, file)),
            }
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}
