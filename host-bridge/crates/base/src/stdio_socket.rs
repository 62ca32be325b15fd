//! Reads or writes a standard stream on the runtime's own thread, if it is a socket, as it is for a child of Node.
//!
//! Tokio passes every read and write of a standard stream to another thread, since it must not make a descriptor that other
//! processes share non-blocking. A socket needs no such change, because each call can ask not to block.
#![allow(unsafe_code, reason = "registering a descriptor with the runtime")]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::net::{self, RecvFlags, SendFlags, SocketType};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio_util::either::Either;

/// Returns an async reader of standard input. It must be called inside the runtime.
pub fn stdin() -> impl AsyncRead + Send + Unpin {
    SharedSocket::new(io::stdin(), Interest::READABLE).map_or_else(|| Either::Right(tokio::io::stdin()), Either::Left)
}

/// Returns an async writer to standard output. It must be called inside the runtime.
pub(crate) fn stdout() -> impl AsyncWrite + Send + Unpin {
    SharedSocket::new(io::stdout(), Interest::WRITABLE).map_or_else(|| Either::Right(tokio::io::stdout()), Either::Left)
}

/// A stream socket that is left in blocking mode.
struct SharedSocket(AsyncFd<OwnedFd>);

impl SharedSocket {
    /// Returns `None` if `stream` is not a stream socket.
    fn new(stream: impl AsFd, interest: Interest) -> Option<Self> {
        if net::sockopt::socket_type(&stream) != Ok(SocketType::STREAM) {
            return None;
        }
        let socket = stream.as_fd().try_clone_to_owned().ok()?;
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing replaces it.
        unsafe { AsyncFd::register_with_interest(socket, interest) }.ok().map(Self)
    }
}

impl AsyncRead for SharedSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(context))?;
            let space = buffer.initialize_unfilled();
            if let Ok(count) = readiness.try_io(|socket| Ok(net::recv(socket, space, RecvFlags::DONTWAIT)?.0)) {
                return Poll::Ready(count.map(|count| buffer.advance(count)));
            }
        }
    }
}

impl AsyncWrite for SharedSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut readiness = ready!(self.0.poll_write_ready(context))?;
            if let Ok(count) = readiness.try_io(|socket| Ok(net::send(socket, bytes, SendFlags::DONTWAIT)?)) {
                return Poll::Ready(count);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The socket stays open, as other processes may still write to it.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
