//! A command's output, read until the command has ended and no longer, whatever its background jobs do.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

/// After the command, its jobs' output still counts until they are silent for this long, as in Pi...
const SILENCE: Duration = Duration::from_millis(100);
/// ...but for no longer than this in all.
const AFTERMATH: Duration = Duration::from_secs(1);
/// A terminal holds up to this much more than it admits to.
const TERMINAL_BACKLOG: usize = 128 << 10;
const CHUNK: usize = 64 << 10;

pub struct Output {
    pipe: pipe::Receiver,
    ended: CancellationToken,
    /// Once the command has ended: how much of what it wrote is unread, and when to stop.
    aftermath: Option<(u64, Instant)>,
    /// How much may still be read after that time, if it is there at once.
    backlog: usize,
    buffer: Vec<u8>,
}

impl Output {
    /// `pipe` may also be the outer end of a terminal.
    pub fn new(pipe: OwnedFd, ended: CancellationToken) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self {
            backlog: if rustix::termios::isatty(&pipe) { TERMINAL_BACKLOG } else { 0 },
            pipe: pipe::Receiver::from_owned_fd_unchecked(pipe)?,
            ended,
            aftermath: None,
            buffer: Vec::with_capacity(CHUNK),
        })
    }

    pub async fn next(&mut self) -> Option<&[u8]> {
        self.buffer.clear();
        if self.aftermath.is_none() {
            tokio::select! {
                biased;
                () = self.ended.cancelled() => {}
                count = self.pipe.read_buf(&mut self.buffer) => return (count.ok()? > 0).then_some(&self.buffer),
            }
        }
        let (unread, deadline) = self
            .aftermath
            .get_or_insert_with(|| (rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0), Instant::now() + AFTERMATH));
        let count = match *unread {
            1.. => self.pipe.read_buf(&mut self.buffer).await.ok()?,
            0 if Instant::now() < *deadline => {
                timeout_at((Instant::now() + SILENCE).min(*deadline), self.pipe.read_buf(&mut self.buffer))
                    .await
                    .ok()?
                    .ok()?
            }
            0 if self.backlog == 0 => return None,
            0 => {
                let count = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(&mut self.buffer)).ok()?;
                self.backlog = self.backlog.saturating_sub(count);
                count
            }
        };
        *unread = unread.saturating_sub(count as u64);
        (count > 0).then_some(&self.buffer)
    }

    /// Keeps the pipe open and empty, so that a background job neither blocks on it nor dies of it.
    pub async fn discard_rest(mut self) {
        tokio::io::copy(&mut self.pipe, &mut tokio::io::sink()).await.ok();
    }

    /// If the host stops listening, the pipe closes, and the command learns of it as in any pipeline. Else it is returned.
    pub async fn send_to(mut self, mut host: UnixStream) -> Option<Self> {
        while let Some(chunk) = self.next().await {
            host.write_all(chunk).await.ok()?;
        }
        Some(self)
    }
}
