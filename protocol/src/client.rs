//! A JSON-RPC client over a Unix socket. It ends the connection if the peer sends anything malformed or unrequested.

#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

pub use jsonrpsee::core::client::Client;
use jsonrpsee::core::client::{ReceivedMessage, TransportReceiverT, TransportSenderT};
use jsonrpsee::types::{Id, Response};
use serde_json::value::RawValue;
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::frame::{self, FrameError};
use crate::shape::{self, ShapeError};

/// One year, which stands for no limit: a command can run for any time, so callers set their own deadlines.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Starts a client on `socket`.
pub fn connect(socket: UnixStream) -> Client {
    let (reader, writer) = socket.into_split();
    Client::builder()
        .request_timeout(REQUEST_TIMEOUT)
        .build_with_tokio(Sender(writer), Receiver(BufReader::with_capacity(1 << 16, reader)))
}

/// The half of the transport that writes requests.
struct Sender(OwnedWriteHalf);

impl TransportSenderT for Sender {
    type Error = io::Error;

    async fn send(&mut self, message: String) -> io::Result<()> {
        frame::write(&mut self.0, message).await
    }
}

/// Why a message from the peer ends the connection.
#[derive(Debug, thiserror::Error)]
enum ReceiveError {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Shape(#[from] ShapeError),
    #[error("a message is not the response to a call")]
    NotAResponse,
}

/// The half of the transport that reads responses, and checks each one before jsonrpsee sees it.
struct Receiver(BufReader<OwnedReadHalf>);

impl TransportReceiverT for Receiver {
    type Error = ReceiveError;

    async fn receive(&mut self) -> Result<ReceivedMessage, ReceiveError> {
        let frame = frame::read(&mut self.0).await?;
        shape::check(&frame, shape::RESPONSE)?;
        // Only a single response with a numeric id is expected. jsonrpsee would accept endless notifications, overflow
        // on the ids of a batch, and copy all of any other message into its error.
        match serde_json::from_slice::<Response<'_, &RawValue>>(&frame) {
            Ok(Response { id: Id::Number(_), .. }) => Ok(ReceivedMessage::Bytes(frame)),
            _ => Err(ReceiveError::NotAResponse),
        }
    }
}
