//! The link's framing: after the far side's greeting line, a byte for the kind, four for the length, and the body.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

/// Starts the greeting, which goes on with [`VERSION`] and vmtool's own. No release may change that line's form.
pub const GREETING: &str = "vmtool-link ";
/// It covers the frames, the orders and the messages of a transfer.
pub const VERSION: &str = "1";
/// The most of a stream in one frame.
pub const CHUNK: usize = 32 << 10;
/// How many frames of input may be on their way. So the far side can always read on, and sees the link end.
pub const WINDOW: usize = 64;
/// A transport need not notice that its network has gone.
pub const SILENCE: Duration = Duration::from_secs(30);
const PULSE_INTERVAL: Duration = Duration::from_secs(5);
/// A tool's arguments travel in the first.
const MAX_BODY: usize = vmtool_protocol::frame::MAX_FRAME;

pub enum Frame {
    /// The orders and the task, as JSON.
    Start(Vec<u8>),
    /// An empty one ends it.
    Input(Vec<u8>),
    /// One frame of input has been passed on.
    Taken,
    Output(Vec<u8>),
    Errors(Vec<u8>),
    Exit(u8),
    Pulse,
}

/// The next frame that is no pulse.
pub async fn read(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    loop {
        let silent = |_| io::Error::other(format!("nothing has come for {} seconds", SILENCE.as_secs()));
        match tokio::time::timeout(SILENCE, read_any(reader)).await.map_err(silent)? {
            Ok(Frame::Pulse) => {}
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(io::Error::other("it has closed"));
            }
            other => return other,
        }
    }
}

async fn read_any(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let (kind, length) = (reader.read_u8().await?, reader.read_u32().await? as usize);
    if length > if kind == b'S' { MAX_BODY } else { CHUNK } {
        return Err(garbled());
    }
    let mut body = vec![0; length];
    reader.read_exact(&mut body).await?;
    Ok(match (kind, &body[..]) {
        (b'S', _) => Frame::Start(body),
        (b'I', _) => Frame::Input(body),
        (b'T', []) => Frame::Taken,
        (b'O', _) => Frame::Output(body),
        (b'E', _) => Frame::Errors(body),
        (b'X', [code]) => Frame::Exit(*code),
        (b'P', []) => Frame::Pulse,
        _ => return Err(garbled()),
    })
}

pub fn garbled() -> io::Error {
    io::Error::other("its data is garbled, as by a terminal; leave out any -t")
}

/// Writes each frame, and a pulse when there is none, until all senders have gone.
pub async fn write_all(mut frames: mpsc::Receiver<Frame>, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
    while let Some(frame) = tokio::time::timeout(PULSE_INTERVAL, frames.recv()).await.unwrap_or(Some(Frame::Pulse)) {
        let (kind, body) = match frame {
            Frame::Start(body) => (b'S', body),
            Frame::Input(body) => (b'I', body),
            Frame::Taken => (b'T', Vec::new()),
            Frame::Output(body) => (b'O', body),
            Frame::Errors(body) => (b'E', body),
            Frame::Exit(code) => (b'X', vec![code]),
            Frame::Pulse => (b'P', Vec::new()),
        };
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        writer.write_all(&[&[kind], &length.to_be_bytes()[..], &body].concat()).await?;
        writer.flush().await?;
    }
    Ok(())
}

/// Empty at the stream's end.
pub async fn next_chunk(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut chunk = Vec::with_capacity(CHUNK);
    stream.take(CHUNK as u64).read_buf(&mut chunk).await.ok();
    chunk
}
