//! Copies a call's bytes to and from the guest. Each stream is read only as fast as its sink takes it.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use vmtool_trace::OrTrace;

use crate::vm::GRACE_PERIOD;

const CHUNK: usize = 64 << 10;
/// The most output that may arrive after a command has ended. An honest guest sends only what was left in the pipe, and one
/// more second of its background jobs' output.
const MAX_LATE_OUTPUT: usize = 1 << 30;

/// Where a command's output goes.
pub trait OutputSink: Send {
    /// Takes the next bytes. An error closes the command's stream.
    fn accept(&mut self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> + Send;
}

impl<W: AsyncWrite + Send + Unpin + ?Sized> OutputSink for Box<W> {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }
}

/// Copies `source` to the guest until it ends or `stop` is cancelled, and then ends the guest's stream. It returns when the
/// call has `ended`.
pub async fn copy_input(
    source: impl AsyncRead + Unpin,
    mut guest: UnixStream,
    stop: &CancellationToken,
    ended: &CancellationToken,
) {
    let mut source = BufReader::with_capacity(CHUNK, source);
    ended.run_until_cancelled(stop.run_until_cancelled(tokio::io::copy_buf(&mut source, &mut guest))).await;
    drop(source);
    // Closing the stream would withdraw its offer, which the guest may not have accepted yet.
    guest.shutdown().await.ok_or_trace("end the command's input");
    ended.cancelled().await;
}

/// Copies one output stream, and returns its length. Returns `None` if the guest does not end the stream soon after the
/// command has `ended`.
pub async fn copy_output(mut guest: UnixStream, mut sink: impl OutputSink, ended: &CancellationToken) -> Option<u64> {
    let mut chunk = vec![0; CHUNK];
    let mut total = 0;
    let mut late_bytes = 0;
    loop {
        let count = tokio::select! {
            biased;
            count = guest.read(&mut chunk) => count.unwrap_or(0),
            () = async { ended.cancelled().await; tokio::time::sleep(GRACE_PERIOD).await } => return None,
        };
        // If the sink has closed, so does the stream, and the command gets SIGPIPE as it would on the host.
        if count == 0 || sink.accept(&chunk[..count]).await.is_err() {
            return Some(total);
        }
        total += count as u64;
        if ended.is_cancelled() {
            late_bytes += count;
        }
        if late_bytes > MAX_LATE_OUTPUT {
            return None;
        }
    }
}
