//! Presents one of the guest's TCP connections as an asynchronous byte stream.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{RecvError, Socket, State};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::frames::Flow;
use super::stack::{TcpStack, Teardown};
use crate::lock;
use crate::proxy;

/// A connection from the guest. Dropping it ends the connection, after all that was written has been delivered.
pub struct GuestTcpStream {
    stack: Arc<Mutex<TcpStack>>,
    flow: Flow,
    handle: SocketHandle,
    teardown: Teardown,
}

impl GuestTcpStream {
    /// Answers the guest's `syn`. Reads and writes wait until the handshake is complete.
    pub(super) fn accept(stack: Arc<Mutex<TcpStack>>, flow: Flow, syn: &[u8]) -> Self {
        let handle = lock(&stack).accept(flow, syn);
        lock(&stack).link_waker.wake_by_ref();
        Self { stack, flow, handle, teardown: Teardown::Close }
    }

    /// Runs `work` on the socket. If it completes, the socket may have something to send, so this wakes
    /// the link's task.
    fn with_socket<T>(&self, work: impl FnOnce(&mut Socket<'_>) -> Poll<T>) -> Poll<T> {
        let mut stack = lock(&self.stack);
        let result = work(stack.socket(self.handle));
        if result.is_ready() {
            stack.link_waker.wake_by_ref();
        }
        result
    }
}

impl proxy::GuestStream for GuestTcpStream {
    fn reset(mut self) {
        self.teardown = Teardown::Reset;
    }
}

impl Drop for GuestTcpStream {
    fn drop(&mut self) {
        lock(&self.stack).release(self.flow, self.teardown);
    }
}

impl AsyncRead for GuestTcpStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.with_socket(|socket| {
            // Returns how many bytes it has consumed, and whether there were any.
            let copy_out = |bytes: &mut [u8]| {
                let count = bytes.len().min(buffer.remaining());
                buffer.put_slice(&bytes[..count]);
                (count, !bytes.is_empty())
            };
            match socket.recv(copy_out) {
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

impl AsyncWrite for GuestTcpStream {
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
            // Wait for the handshake, because smoltcp loses track of a connection that is closed in the middle of it.
            if socket.state() == State::SynReceived {
                socket.register_send_waker(context.waker());
                return Poll::Pending;
            }
            socket.close();
            Poll::Ready(Ok(()))
        })
    }
}
