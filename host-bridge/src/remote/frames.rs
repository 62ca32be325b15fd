//! The link's framing. The remote end first prints a greeting line. After that, each frame is one byte for its kind,
//! four big-endian bytes for its length, and the body.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use vmtool_protocol::guest::TerminalEvent;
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
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an end stays silent before it sends a keepalive.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
/// The longest start frame. It is large because it holds a tool's arguments.
const MAX_START_FRAME: usize = vmtool_protocol::frame::MAX_FRAME;

/// One message of the link. Those about a terminal occur only in a task that has one, which earlier releases refuse.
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
    /// The VM is up, so the user's terminal can be handed to the program.
    TerminalReady,
    /// What the user has done to the terminal.
    Terminal(TerminalEvent),
    /// The program has stopped, as by Ctrl+Z. The local end stops too, and is silent until it is continued.
    ProgramStopped,
}

/// Reads the next frame other than a keepalive. Silence is no error while `may_be_silent` returns true.
pub async fn read(reader: &mut (impl AsyncRead + Unpin), may_be_silent: impl Fn() -> bool) -> io::Result<Frame> {
    loop {
        let mut frame = pin!(read_any(reader));
        // The silence is counted in steps, so that the time for which this process is stopped counts as only one.
        let mut silence = Duration::ZERO;
        let frame = loop {
            if let Ok(frame) = tokio::time::timeout(KEEPALIVE_INTERVAL, &mut frame).await {
                break frame;
            }
            silence = if may_be_silent() { Duration::ZERO } else { silence + KEEPALIVE_INTERVAL };
            if silence >= SILENCE_TIMEOUT {
                return Err(io::Error::other(format!("nothing has arrived for {} seconds", silence.as_secs())));
            }
        };
        match frame {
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
        (b'R', []) => Frame::TerminalReady,
        (b'W', event) => Frame::Terminal(serde_json::from_slice(event).map_err(|_| garbled())?),
        (b'Z', []) => Frame::ProgramStopped,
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
            Frame::TerminalReady => (b'R', Vec::new()),
            Frame::Terminal(event) => (b'W', serde_json::to_vec(&event)?),
            Frame::ProgramStopped => (b'Z', Vec::new()),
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
