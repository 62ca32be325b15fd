//! This process's standard output and error. The first write that fails is remembered, so that the command can exit
//! with an error.
//!
//! A reader that closes its end early, as `head` does, is not a failure.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{LazyLock, OnceLock};
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;
use tokio_util::sync::CancellationToken;

static FAILURE: OnceLock<String> = OnceLock::new();
static HAS_FAILED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// One of this process's two output streams.
#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Checks the result of a write to this stream. A closed reader counts as success. Any other error is remembered
    /// and returned.
    pub fn check(self, result: io::Result<()>) -> io::Result<()> {
        match result {
            Err(error) if !is_reader_closed(&error) => {
                self.record_failure(&error);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn record_failure(self, error: &io::Error) {
        let name = match self {
            Self::Stdout => "standard output",
            Self::Stderr => "standard error",
        };
        FAILURE.get_or_init(|| format!("cannot write to {name}, so the output is incomplete: {error}"));
        HAS_FAILED.cancel();
    }
}

fn is_reader_closed(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

/// Returns the error message of the first write that failed, if any has.
pub fn failure() -> Option<&'static str> {
    FAILURE.get().map(String::as_str)
}

/// Completes when a write has failed.
pub async fn failed() {
    HAS_FAILED.cancelled().await;
}

/// Returns an async writer to standard output whose failures are remembered.
pub fn stdout() -> impl AsyncWrite + Send + Unpin + 'static {
    CheckedWriter { writer: crate::stdio_socket::stdout(), stream: Stream::Stdout }
}

/// Returns an async writer to standard error whose failures are remembered.
pub fn stderr() -> impl AsyncWrite + Send + Unpin + 'static {
    CheckedWriter { writer: tokio::io::stderr(), stream: Stream::Stderr }
}

/// A writer that records its failures. It passes every error on to its caller, including that of a closed reader.
struct CheckedWriter<W> {
    writer: W,
    stream: Stream,
}

impl<W: Unpin> CheckedWriter<W> {
    fn poll<T>(&mut self, operation: impl FnOnce(Pin<&mut W>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        let poll = operation(Pin::new(&mut self.writer));
        if let Poll::Ready(Err(error)) = &poll
            && !is_reader_closed(error)
        {
            self.stream.record_failure(error);
        }
        poll
    }
}

impl<W: AsyncWrite + Unpin> AsyncWrite for CheckedWriter<W> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().poll(|writer| writer.poll_write(context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(|writer| writer.poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(|writer| writer.poll_shutdown(context))
    }
}
