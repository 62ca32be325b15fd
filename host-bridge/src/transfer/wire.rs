//! The framing of a transfer's messages: one JSON value on each line, within size limits. A list ends with `null`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message. It fits a path and two symlink targets, escaped.
const MAX_LINE: u64 = 64 << 10;
const MAX_ITEMS: usize = 2_000_000;
const MAX_LIST_BYTES: usize = 512 << 20;
const BUFFER_SIZE: usize = 128 << 10;

/// The connection to the other end. A file's content is read and written directly, between messages.
pub struct Wire<R, W: Write> {
    pub reader: BufReader<R>,
    pub writer: BufWriter<W>,
    /// How many bytes of messages have been read.
    received: usize,
}

/// Returns the error for a stream that ends too soon.
pub fn disconnected() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the remote machine stopped before the transfer was complete")
}

/// Whether `error` means that the other end has gone. That end, or the link, then knows the cause.
pub fn is_disconnect(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

fn malformed(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!(
        "the transfer was stopped, because the other machine sent an invalid message: {}",
        vmtool_base::text::excerpt(&why.to_string())
    ))
}

impl<R: Read, W: Write> Wire<R, W> {
    pub fn new(reader: R, writer: W) -> Self {
        Self {
            reader: BufReader::with_capacity(BUFFER_SIZE, reader),
            writer: BufWriter::with_capacity(BUFFER_SIZE, writer),
            received: 0,
        }
    }

    /// Writes a message into the buffer.
    pub fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.writer, message)?;
        self.writer.write_all(b"\n")
    }

    /// Writes a message, and flushes the buffer.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message)?;
        self.writer.flush()
    }

    /// Sends a list.
    pub fn send_all<T: Serialize>(&mut self, items: impl IntoIterator<Item = T>) -> io::Result<()> {
        for item in items {
            self.queue(&item)?;
        }
        self.send(&())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        self.received += self.reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        match line.last() {
            Some(b'\n') => serde_json::from_slice(&line).map_err(malformed),
            _ if line.len() as u64 == MAX_LINE => Err(malformed("it is too long")),
            _ => Err(disconnected()),
        }
    }

    /// Receives a list.
    pub fn receive_all<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let mut items = Vec::new();
        let limit = self.received + MAX_LIST_BYTES;
        while let Some(item) = self.receive()? {
            items.push(item);
            if items.len() > MAX_ITEMS || self.received > limit {
                return Err(malformed("it lists more than two million files, or 512 MiB of names; ignore some"));
            }
        }
        Ok(items)
    }
}
