//! A JSON-RPC client over a Unix socket. A peer that sends anything malformed or unasked ends the connection.

use std::io;
use std::time::Duration;

pub use jsonrpsee::core::client::Client;
use jsonrpsee::core::client::{ReceivedMessage, TransportReceiverT, TransportSenderT};
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::frame::{self, FrameError};

/// Commands have no time limit of their own; callers set the deadlines.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Starts a client on `socket`.
pub fn connect(socket: UnixStream) -> Client {
    let (reader, writer) = socket.into_split();
    Client::builder()
        .request_timeout(A_YEAR)
        .build_with_tokio(Sender(writer), Receiver(BufReader::with_capacity(1 << 16, reader)))
}

struct Sender(OwnedWriteHalf);

impl TransportSenderT for Sender {
    type Error = io::Error;

    async fn send(&mut self, message: String) -> io::Result<()> {
        frame::write(&mut self.0, message).await
    }
}

struct Receiver(BufReader<OwnedReadHalf>);

impl TransportReceiverT for Receiver {
    type Error = FrameError;

    async fn receive(&mut self) -> Result<ReceivedMessage, FrameError> {
        frame::read(&mut self.0).await.map(ReceivedMessage::Bytes)
    }
}
