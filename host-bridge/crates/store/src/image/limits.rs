//! The limits within which an image is unpacked.

use std::io::{self, Read};

use vmtool_base::text;

use super::malformed;

/// The limits count over all layers, so what a later one deletes counts too.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Unpacked.
    pub bytes: u64,
    pub entries: usize,
    /// Of names, link targets and extended attributes, which are held in memory.
    pub metadata_bytes: usize,
}

pub const LIMITS: Limits = Limits { bytes: 64 << 30, entries: 2_000_000, metadata_bytes: 256 << 20 };

/// A reader that fails once more than a limit has been read.
pub struct Capped<R> {
    pub reader: R,
    pub room: u64,
    pub limit: u64,
}

impl<R> Capped<R> {
    pub fn new(reader: R, limit: u64) -> Self {
        Self { reader, room: limit, limit }
    }
}

impl<R: Read> Read for Capped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let too_large =
            || malformed(format!("the image unpacks to more than {}; take a smaller one", text::mebibytes(self.limit)));
        self.room = self.room.checked_sub(count as u64).ok_or_else(too_large)?;
        Ok(count)
    }
}
