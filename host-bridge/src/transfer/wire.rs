//! A transfer's messages: JSON, one to a line, within limits. A list ends with `null`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A path and two link targets, escaped.
const MAX_LINE: u64 = 64 << 10;
const MAX_ITEMS: usize = 2_000_000;
const MAX_LIST_BYTES: usize = 512 << 20;
const BUFFER: usize = 128 << 10;

pub struct Wire<R, W: Write> {
    pub reader: BufReader<R>,
    pub writer: BufWriter<W>,
    received: usize,
}

pub fn cut() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the far side stopped early")
}

/// Whether the other side has gone, in which case the cause is for it or the link to tell.
pub fn is_cut(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

fn malformed(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!(
        "the transfer was stopped, as the other side broke its rules: {}",
        vmtool_base::text::excerpt(&why.to_string())
    ))
}

impl<R: Read, W: Write> Wire<R, W> {
    pub fn new(reader: R, writer: W) -> Self {
        Self {
            reader: BufReader::with_capacity(BUFFER, reader),
            writer: BufWriter::with_capacity(BUFFER, writer),
            received: 0,
        }
    }

    pub fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.writer, message)?;
        self.writer.write_all(b"\n")
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message).and_then(|()| self.writer.flush())
    }

    pub fn send_all<T: Serialize>(&mut self, items: impl IntoIterator<Item = T>) -> io::Result<()> {
        items.into_iter().try_for_each(|item| self.queue(&item)).and_then(|()| self.send(&()))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        self.received += self.reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        match line.last() {
            Some(b'\n') => serde_json::from_slice(&line).map_err(malformed),
            _ if line.len() as u64 == MAX_LINE => Err(malformed("a message is too long")),
            _ => Err(cut()),
        }
    }

    pub fn receive_all<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let (mut items, limit) = (Vec::new(), self.received + MAX_LIST_BYTES);
        while let Some(item) = self.receive()? {
            items.push(item);
            if items.len() > MAX_ITEMS || self.received > limit {
                return Err(malformed("it has more than two million files, or 512 MiB of names; ignore some"));
            }
        }
        Ok(items)
    }
}
