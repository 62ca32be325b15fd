//! One request that streams its input or its output, with flow control in both directions.

use std::io::{self, Read};
use std::sync::{Mutex, mpsc};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vmtool_base::sync::lock;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::process::Chunk;

use crate::client::{Answer, Connection};
use crate::error::{Error, ErrorKind};

/// How much output may be on its way before the caller has read it.
pub const WINDOW: u32 = 4 << 20;
const INPUT_PIECE_SIZE: usize = 256 << 10;

/// A running request. Dropping it cancels the request, unless that has ended.
pub struct Transfer<'c> {
    connection: &'c Connection,
    id: u64,
    output: Mutex<mpsc::Receiver<Chunk>>,
    answer: Mutex<Answer>,
    has_ended: bool,
}

impl<'c> Transfer<'c> {
    pub fn begin(connection: &'c Connection, method: &str, params: Value) -> Self {
        let (chunks, output) = mpsc::channel();
        let (reply, answer) = Answer::channel();
        let id = connection.begin_with_output(method, params, Some(chunks), reply);
        Self { connection, id, output: output.into(), answer: answer.into(), has_ended: false }
    }

    /// Calls a method that acts on this request, and returns whether that was still running.
    pub fn control(&self, method: &str, mut params: Value) -> Result<bool, Error> {
        params["id"] = self.id.into();
        Ok(self.connection.request(method, params)? == true)
    }

    /// Sends input, and returns whether its reader still takes any.
    pub fn send(&self, bytes: &[u8]) -> Result<bool, Error> {
        for piece in bytes.chunks(INPUT_PIECE_SIZE) {
            if !self.control("input", json!({"data": Bytes(piece.to_vec())}))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn end_input(&self) -> Result<(), Error> {
        self.control("input", json!({"end": true})).map(drop)
    }

    /// Sends all of `source`, and ends the input. If `source` fails, the input is not ended.
    pub fn send_all(&self, mut source: impl Read) -> Result<(), Error> {
        let mut piece = Vec::new();
        while source.by_ref().take(INPUT_PIECE_SIZE as u64).read_to_end(&mut piece).map_err(local_failure)? > 0
            && self.send(&piece)?
        {
            piece.clear();
        }
        self.end_input()
    }

    /// Waits for the next piece of output. There is none once the request has ended.
    pub fn next_chunk(&self) -> Option<Chunk> {
        let chunk = lock(&self.output).recv().ok()?;
        self.connection.begin("acknowledge", json!({"id": self.id, "bytes": chunk.data.0.len()}), drop);
        Some(chunk)
    }

    pub fn cancel(&self) {
        self.connection.cancel(self.id);
    }

    /// Waits for the result. All output must have been read.
    pub fn finish<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        self.has_ended = true;
        let result = lock(&self.answer).wait()?;
        serde_json::from_value(result)
            .map_err(|error| Error::new(ErrorKind::Other, format!("the result is malformed: {error}")))
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.cancel();
        }
    }
}

/// Converts an error of the caller's own reader or writer.
pub fn local_failure(error: io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("the transfer failed on this side: {error}"))
}
