//! Copies bytes in both directions between the guest and an upstream server, without parsing them.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const CHUNK_SIZE: usize = 64 << 10;

/// The operation that failed while copying.
pub enum RelayError {
    Read,
    Write,
}

/// Copies in both directions until both have ended. After an error, the guest may not have all that the server sent.
///
/// `rewrite` sees each chunk from the server, and returns the bytes to send instead, or `None` to leave it as it is.
pub async fn relay(
    guest: impl AsyncRead + AsyncWrite,
    upstream: impl AsyncRead + AsyncWrite,
    rewrite: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Result<(), RelayError> {
    let (from_guest, to_guest) = tokio::io::split(guest);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let outbound = async {
        match copy(from_guest, to_upstream, |_| None).await {
            // A server that has stopped reading may have replied first, and that reply must still be delivered.
            Err(RelayError::Write) => Ok(()),
            other => other,
        }
    };
    tokio::try_join!(outbound, copy(from_upstream, to_guest, rewrite))?;
    Ok(())
}

/// Copies in one direction until `from` ends, and then shuts `to` down.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut rewrite: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Result<(), RelayError> {
    let mut chunk = Vec::with_capacity(CHUNK_SIZE);
    while from.read_buf(&mut chunk).await.map_err(|_| RelayError::Read)? > 0 {
        to.write_all(rewrite(&chunk).as_ref().unwrap_or(&chunk)).await.map_err(|_| RelayError::Write)?;
        to.flush().await.map_err(|_| RelayError::Write)?;
        chunk.clear();
    }
    to.shutdown().await.map_err(|_| RelayError::Write)
}
