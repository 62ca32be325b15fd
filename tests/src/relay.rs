//! A TCP relay on loopback, with which a test makes a network link fail.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Forwards connections to a server, and counts their bytes.
pub struct Relay {
    /// The bytes received so far, in both directions.
    byte_count: AtomicU64,
    /// A connection is closed when it has data to forward and `byte_count` has reached this.
    byte_limit: AtomicU64,
    is_stalled: AtomicBool,
}

impl Relay {
    /// Starts a relay to `server`, and also returns the port on which it listens.
    pub(crate) fn start(server: SocketAddr) -> (Arc<Self>, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let relay = Arc::new(Self {
            byte_count: AtomicU64::new(0),
            byte_limit: AtomicU64::new(u64::MAX),
            is_stalled: AtomicBool::new(false),
        });
        let for_thread = relay.clone();
        std::thread::spawn(move || for_thread.accept_connections(&listener, server));
        (relay, port)
    }

    /// Returns how many bytes it has received so far, in both directions.
    pub fn byte_count(&self) -> u64 {
        self.byte_count.load(Relaxed)
    }

    /// Closes each connection as soon as it has data to forward.
    pub fn cut(&self) {
        self.cut_after(0);
    }

    /// Forwards about `bytes` more bytes, and then acts as after [`Self::cut`].
    pub fn cut_after(&self, bytes: u64) {
        self.byte_limit.store(self.byte_count() + bytes, Relaxed);
    }

    /// Ends a cut, so that new connections work.
    pub fn restore(&self) {
        self.byte_limit.store(u64::MAX, Relaxed);
    }

    /// Keeps the connections open but discards their data, as a network that loses every packet does.
    pub fn stall(&self) {
        self.is_stalled.store(true, Relaxed);
    }

    fn accept_connections(self: Arc<Self>, listener: &TcpListener, server: SocketAddr) {
        while let Ok((client, _)) = listener.accept()
            && let Ok(server) = TcpStream::connect(server)
        {
            for (from, to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                let relay = self.clone();
                std::thread::spawn(move || relay.forward(from, to));
            }
        }
    }

    /// Copies one direction of a connection. Socket errors are ignored, since either peer may have gone.
    fn forward(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut chunk = [0; 16 << 10];
        to.set_nodelay(true).ok();
        while let Ok(count @ 1..) = from.read(&mut chunk) {
            let earlier_bytes = self.byte_count.fetch_add(count as u64, Relaxed);
            if earlier_bytes >= self.byte_limit.load(Relaxed) {
                break;
            }
            if !self.is_stalled.load(Relaxed) && to.write_all(&chunk[..count]).is_err() {
                break;
            }
        }
        if !self.is_stalled.load(Relaxed) {
            from.shutdown(Shutdown::Both).ok();
            to.shutdown(Shutdown::Both).ok();
        }
    }
}
