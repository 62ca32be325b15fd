//! Carries bytes both ways untouched.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

const CHUNK: usize = 64 << 10;

enum Failure {
    Reading,
    Writing,
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut filter: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Result<(), Failure> {
    let mut chunk = Vec::with_capacity(CHUNK);
    while from.read_buf(&mut chunk).await.map_err(|_| Failure::Reading)? > 0 {
        to.write_all(filter(&chunk).as_ref().unwrap_or(&chunk)).await.map_err(|_| Failure::Writing)?;
        to.flush().await.map_err(|_| Failure::Writing)?;
        chunk.clear();
    }
    to.shutdown().await.map_err(|_| Failure::Writing)
}

/// Says whether all that the host sent has arrived. `filter` may replace each chunk from the host.
pub async fn relay(
    guest: impl AsyncRead + AsyncWrite,
    host: impl AsyncRead + AsyncWrite,
    filter: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> bool {
    let ((from_guest, to_guest), (from_host, to_host)) = (tokio::io::split(guest), tokio::io::split(host));
    let outward = async {
        match pump(from_guest, to_host, |_| None).await {
            // A host that has stopped reading may have replied first, and that reply must still be delivered.
            Err(Failure::Writing) => Ok(()),
            other => other,
        }
    };
    tokio::try_join!(outward, pump(from_host, to_guest, filter)).is_ok()
}

/// A stream whose first bytes have been read already, and are read again.
pub struct Replayed<S> {
    pub first: bytes::Bytes,
    pub stream: S,
}

impl<S: AsyncRead + Unpin> AsyncRead for Replayed<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.first.is_empty() {
            let count = self.first.len().min(into.remaining());
            into.put_slice(&self.first.split_to(count));
            return Poll::Ready(Ok(()));
        }
        match Pin::new(&mut self.stream).poll_read(context, into) {
            // Many servers end TLS without saying so. HTTP's own framing tells whether anything is missing.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => other,
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Replayed<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
