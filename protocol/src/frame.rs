//! Framing: one message per line, with a cap on its size so that no peer can exhaust our memory.

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The longest message, in bytes. It leaves room for the largest image in base64.
pub const MAX_FRAME: usize = 64 << 20;

/// Why no frame could be read.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    /// The peer has closed the connection.
    #[error("the connection has closed")]
    Closed,
    /// The line is longer than [`MAX_FRAME`]. The rest of it is still unread.
    #[error("a message is longer than {} MiB", MAX_FRAME >> 20)]
    TooLong,
    /// The connection broke.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Reads one line, including its line break if it has one.
pub async fn read(reader: &mut (impl AsyncBufRead + Unpin)) -> Result<Vec<u8>, FrameError> {
    let mut line = Vec::new();
    match reader.take(MAX_FRAME as u64).read_until(b'\n', &mut line).await? {
        0 => Err(FrameError::Closed),
        MAX_FRAME if !line.ends_with(b"\n") => Err(FrameError::TooLong),
        _ => Ok(line),
    }
}

/// Writes one message, which must hold no line break.
pub async fn write(writer: &mut (impl AsyncWrite + Unpin), mut message: String) -> io::Result<()> {
    message.push('\n');
    writer.write_all(message.as_bytes()).await?;
    writer.flush().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_endless_line_is_refused() {
        let mut endless = tokio::io::BufReader::new(tokio::io::repeat(b'x'));
        assert!(matches!(read(&mut endless).await, Err(FrameError::TooLong)));
    }

    #[tokio::test]
    async fn the_last_line_needs_no_line_break() {
        let mut input = &b"a\nb"[..];
        assert_eq!(read(&mut input).await.unwrap(), b"a\n");
        assert_eq!(read(&mut input).await.unwrap(), b"b");
        assert!(matches!(read(&mut input).await, Err(FrameError::Closed)));
    }
}
