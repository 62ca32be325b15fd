//! Reads a command's output, and stops soon after the command ends, even if its background jobs keep the pipe open.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use vmtool_trace::OrTrace;

/// After the command has ended, the output of its jobs is read until they have been silent for this long, as in Pi.
const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// The longest time for which the output of its jobs is read.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How many more bytes a pseudo-terminal can hold than `FIONREAD` reports.
const TERMINAL_UNREPORTED_BYTES: usize = 128 << 10;
const CHUNK_BYTES: usize = 64 << 10;

/// The reading end of a command's stdout, stderr or terminal.
pub struct OutputReader {
    pipe: pipe::Receiver,
    command_ended: CancellationToken,
    /// This is `None` until the command has ended.
    drain: Option<Drain>,
    /// How many bytes may still be read after the drain's deadline, if they are available without waiting.
    late_bytes_allowed: usize,
    buffer: Vec<u8>,
}

/// The state of reading what is left after the command has ended.
struct Drain {
    /// How many of the bytes that were in the pipe at that moment are unread. They are read regardless of the deadline.
    unread_bytes: u64,
    /// When to stop waiting for more.
    deadline: Instant,
}

impl OutputReader {
    /// Reads from `pipe`, which may also be the master of a pseudo-terminal.
    pub fn new(pipe: OwnedFd, command_ended: CancellationToken) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self {
            late_bytes_allowed: if rustix::termios::isatty(&pipe) { TERMINAL_UNREPORTED_BYTES } else { 0 },
            pipe: pipe::Receiver::from_owned_fd_unchecked(pipe)?,
            command_ended,
            drain: None,
            buffer: Vec::with_capacity(CHUNK_BYTES),
        })
    }

    /// Returns the next chunk, or `None` at the end of the output. A read error also counts as the end.
    pub async fn next(&mut self) -> Option<&[u8]> {
        self.buffer.clear();
        if self.drain.is_none() {
            tokio::select! {
                biased;
                () = self.command_ended.cancelled() => {}
                count = self.pipe.read_buf(&mut self.buffer) => return (count.ok()? > 0).then_some(&self.buffer),
            }
        }
        let drain = self.drain.get_or_insert_with(|| Drain {
            unread_bytes: rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0),
            deadline: Instant::now() + DRAIN_TIMEOUT,
        });
        let count = if drain.unread_bytes > 0 {
            self.pipe.read_buf(&mut self.buffer).await.ok()?
        } else if Instant::now() < drain.deadline {
            let idle_deadline = (Instant::now() + DRAIN_IDLE_TIMEOUT).min(drain.deadline);
            let Ok(Ok(count)) = timeout_at(idle_deadline, self.pipe.read_buf(&mut self.buffer)).await else {
                return None;
            };
            count
        } else if self.late_bytes_allowed > 0 {
            let count = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(&mut self.buffer)).ok()?;
            self.late_bytes_allowed = self.late_bytes_allowed.saturating_sub(count);
            count
        } else {
            return None;
        };
        drain.unread_bytes = drain.unread_bytes.saturating_sub(count as u64);
        (count > 0).then_some(&self.buffer)
    }

    /// Keeps the pipe open and empty, so that a background job that writes to it neither blocks nor gets `SIGPIPE`.
    pub async fn discard_rest(mut self) {
        tokio::io::copy(&mut self.pipe, &mut tokio::io::sink()).await.ok_or_trace("discard a background job's output");
    }

    /// Copies the output to `host`, and then returns the reader with its pipe still open.
    ///
    /// If the host stops reading, this closes the pipe and returns `None`, so the command gets
    /// `SIGPIPE` as in a pipeline.
    pub async fn send_to(mut self, mut host: UnixStream) -> Option<Self> {
        while let Some(chunk) = self.next().await {
            host.write_all(chunk).await.ok_or_trace("send a command's output to the host")?;
        }
        Some(self)
    }
}
