//! Socket helpers that the bridge and the agent share.

use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use vmtool_trace::OrTrace;

const BUFFER_SIZE: usize = 64 << 10;

/// Converts a blocking socket into an async one. It must be called within a runtime.
pub fn into_tokio(socket: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// Copies data in both directions between two streams, and returns when both have ended or the direction to the client
/// has failed.
///
/// A failure towards the server does not cut the other direction short, because that may still hold a reply.
pub async fn copy_bidirectional(client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) {
    let (from_client, to_client) = io::split(client);
    let (from_server, to_server) = io::split(server);
    let request = async {
        copy_and_shut_down(from_client, to_server).await.ok_or_trace("forward data to the server");
        Ok(())
    };
    tokio::try_join!(request, copy_and_shut_down(from_server, to_client)).ok_or_trace("forward data to the client");
}

/// Copies one direction to its end, and then shuts `to` down, even after an error.
async fn copy_and_shut_down(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let copied = io::copy_buf(&mut BufReader::with_capacity(BUFFER_SIZE, from), &mut to).await;
    copied.and(to.shutdown().await)
}
