//! One of the guest's connections as a stream of bytes.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{RecvError, Socket, State};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::frames::Flow;
use super::stack::{Parting, Stack};
use crate::lock;
use crate::proxy;

/// Dropping it ends the connection, after all that was written has been delivered.
pub struct TcpConnection {
    stack: Arc<Mutex<Stack>>,
    flow: Flow,
    handle: SocketHandle,
    parting: Parting,
}

impl TcpConnection {
    pub(super) fn accept(stack: Arc<Mutex<Stack>>, flow: Flow, syn: &[u8]) -> Self {
        let handle = lock(&stack).accept(flow, syn);
        lock(&stack).driver.wake_by_ref();
        Self { stack, flow, handle, parting: Parting::Close }
    }

    /// Whatever is done to a socket may give it something to send.
    fn with_socket<T>(&self, work: impl FnOnce(&mut Socket<'_>) -> Poll<T>) -> Poll<T> {
        let mut stack = lock(&self.stack);
        let result = work(stack.socket(self.handle));
        if result.is_ready() {
            stack.driver.wake_by_ref();
        }
        result
    }
}

impl proxy::GuestStream for TcpConnection {
    fn reset(mut self) {
        self.parting = Parting::Reset;
    }
}

impl Drop for TcpConnection {
    fn drop(&mut self) {
        lock(&self.stack).part(self.flow, self.parting);
    }
}

impl AsyncRead for TcpConnection {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.with_socket(|socket| {
            let take = |bytes: &mut [u8]| {
                let count = bytes.len().min(into.remaining());
                into.put_slice(&bytes[..count]);
                (count, !bytes.is_empty())
            };
            match socket.recv(take) {
                Ok(true) | Err(RecvError::Finished) => Poll::Ready(Ok(())),
                Err(_) if socket.state() != State::SynReceived => {
                    Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
                }
                _ => {
                    socket.register_recv_waker(context.waker());
                    Poll::Pending
                }
            }
        })
    }
}

impl AsyncWrite for TcpConnection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.with_socket(|socket| match socket.send_slice(bytes) {
            Ok(count) if count > 0 || bytes.is_empty() => Poll::Ready(Ok(count)),
            Err(_) if socket.state() != State::SynReceived => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            _ => {
                socket.register_send_waker(context.waker());
                Poll::Pending
            }
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with_socket(|socket| {
            // smoltcp loses track of a handshake that is closed half-way.
            if socket.state() == State::SynReceived {
                socket.register_send_waker(context.waker());
                return Poll::Pending;
            }
            socket.close();
            Poll::Ready(Ok(()))
        })
    }
}
