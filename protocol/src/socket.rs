//! What both the bridge and the agent do with sockets.

use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const CHUNK: usize = 64 << 10;

/// Must be called within a runtime.
pub fn into_tokio(socket: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// Joins two streams, and returns when both directions have ended. One that fails does not cut the other short, which may hold a reply.
pub async fn both_ways(client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) {
    let ((from_client, to_client), (from_server, to_server)) = (io::split(client), io::split(server));
    let request = async {
        carry(from_client, to_server).await.ok();
        Ok(())
    };
    tokio::try_join!(request, carry(from_server, to_client)).ok();
}

async fn carry(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let copied = io::copy_buf(&mut BufReader::with_capacity(CHUNK, from), &mut to).await;
    copied.and(to.shutdown().await)
}
