//! This process's standard output and error. The first write that fails is remembered, and fails the command in the end.
//!
//! A reader that has closed its end has seen enough, which is no failure.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{LazyLock, OnceLock};
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;
use tokio_util::sync::CancellationToken;

static FAILURE: OnceLock<String> = OnceLock::new();
static HAS_FAILED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Takes note of the result of a write to this stream. Returns an error only if it is a failure.
    pub fn check(self, result: io::Result<()>) -> io::Result<()> {
        match result {
            Err(error) if self.record(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Says whether `error` counts as a failure.
    fn record(self, error: &io::Error) -> bool {
        if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) {
            return false;
        }
        let name = match self {
            Self::Stdout => "standard output",
            Self::Stderr => "standard error",
        };
        FAILURE.get_or_init(|| format!("cannot write to {name}, so the output is incomplete: {error}"));
        HAS_FAILED.cancel();
        true
    }
}

/// The message for the first write that failed, if one has.
pub fn failure() -> Option<&'static str> {
    FAILURE.get().map(String::as_str)
}

/// Completes when a write has failed.
pub async fn failed() {
    HAS_FAILED.cancelled().await;
}

pub fn stdout() -> impl AsyncWrite + Send + Unpin + 'static {
    Checked { writer: tokio::io::stdout(), stream: Stream::Stdout }
}

pub fn stderr() -> impl AsyncWrite + Send + Unpin + 'static {
    Checked { writer: tokio::io::stderr(), stream: Stream::Stderr }
}

struct Checked<W> {
    writer: W,
    stream: Stream,
}

impl<W: Unpin> Checked<W> {
    fn poll<T>(&mut self, operation: impl FnOnce(Pin<&mut W>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        let poll = operation(Pin::new(&mut self.writer));
        if let Poll::Ready(Err(error)) = &poll {
            self.stream.record(error);
        }
        poll
    }
}

impl<W: AsyncWrite + Unpin> AsyncWrite for Checked<W> {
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
