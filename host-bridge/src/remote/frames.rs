//! The link's framing. The remote end first prints a greeting line. After that, each frame is one byte for its kind,
//! four big-endian bytes for its length, and the body.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use vmtool_trace::OrTrace;

/// The start of the greeting, which goes on with [`VERSION`], a space and vmtool's version. No release may change the
/// form of that line.
pub const GREETING: &str = "vmtool-link ";
/// The link's version, which covers the frames, the start request and the messages of a transfer.
pub const VERSION: &str = "1";
/// The most bytes of a stream in one frame.
pub const CHUNK: usize = 32 << 10;
/// How many input frames may be unacknowledged. With this flow control the remote end can always keep reading, and so
/// notices a disconnect.
pub const WINDOW: usize = 64;
/// The link counts as lost after this long without a frame, because a transport may not notice that its network has
/// gone.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an end stays silent before it sends a keepalive.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
/// The longest start frame. It is large because it holds a tool's arguments.
const MAX_START_FRAME: usize = vmtool_protocol::frame::MAX_FRAME;

/// One message of the link.
pub enum Frame {
    /// The local end's first frame: the settings and the task, as JSON.
    Start(Vec<u8>),
    /// Bytes for the task's standard input. An empty frame ends that input.
    Stdin(Vec<u8>),
    /// The remote end has passed one `Stdin` frame on to the task.
    StdinAck,
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The remote end's last frame: the task's exit code.
    Exit(u8),
    Keepalive,
}

/// Reads the next frame other than a keepalive.
pub async fn read(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    loop {
        let silent = |_| io::Error::other(format!("nothing has arrived for {} seconds", SILENCE_TIMEOUT.as_secs()));
        match tokio::time::timeout(SILENCE_TIMEOUT, read_any(reader)).await.map_err(silent)? {
            Ok(Frame::Keepalive) => {}
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(io::Error::other("the connection has closed"));
            }
            other => return other,
        }
    }
}

async fn read_any(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let kind = reader.read_u8().await?;
    let length = reader.read_u32().await? as usize;
    let max_length = if kind == b'S' { MAX_START_FRAME } else { CHUNK };
    if length > max_length {
        return Err(garbled());
    }
    let mut body = vec![0; length];
    reader.read_exact(&mut body).await?;
    Ok(match (kind, &body[..]) {
        (b'S', _) => Frame::Start(body),
        (b'I', _) => Frame::Stdin(body),
        (b'T', []) => Frame::StdinAck,
        (b'O', _) => Frame::Stdout(body),
        (b'E', _) => Frame::Stderr(body),
        (b'X', [code]) => Frame::Exit(*code),
        (b'P', []) => Frame::Keepalive,
        _ => return Err(garbled()),
    })
}

/// Returns the error for bytes that are not the expected frame.
pub fn garbled() -> io::Error {
    io::Error::other("its data is garbled, probably by a terminal; remove any -t from the command")
}

/// Writes each frame, and a keepalive while there is none, until all senders have gone.
pub async fn write_all(mut frames: mpsc::Receiver<Frame>, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
    while let Some(frame) =
        tokio::time::timeout(KEEPALIVE_INTERVAL, frames.recv()).await.unwrap_or(Some(Frame::Keepalive))
    {
        let (kind, body) = match frame {
            Frame::Start(body) => (b'S', body),
            Frame::Stdin(body) => (b'I', body),
            Frame::StdinAck => (b'T', Vec::new()),
            Frame::Stdout(body) => (b'O', body),
            Frame::Stderr(body) => (b'E', body),
            Frame::Exit(code) => (b'X', vec![code]),
            Frame::Keepalive => (b'P', Vec::new()),
        };
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        writer.write_all(&[&[kind], &length.to_be_bytes()[..], &body].concat()).await?;
        writer.flush().await?;
    }
    Ok(())
}

/// Reads at most one frame's worth of a stream. The result is empty at the stream's end, and after an error.
pub async fn next_chunk(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut chunk = Vec::with_capacity(CHUNK);
    stream.take(CHUNK as u64).read_buf(&mut chunk).await.ok_or_trace("read a stream for the link");
    chunk
}
