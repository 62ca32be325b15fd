//! The limits within which an image is unpacked.

use std::io::{self, Read};

use vmtool_base::text;

use super::malformed;

/// The limits on the size of one image. They apply to the sum of all layers, including files that a later layer
/// deletes.
#[derive(Clone, Copy)]
pub struct UnpackLimits {
    /// The size of the layers after decompression.
    pub bytes: u64,
    /// The number of tar entries and implied folders.
    pub entries: usize,
    /// The size of all names, link targets and extended attributes, which are held in memory.
    pub metadata_bytes: usize,
}

pub const LIMITS: UnpackLimits = UnpackLimits { bytes: 64 << 30, entries: 2_000_000, metadata_bytes: 256 << 20 };

/// A reader that fails once more than a limit has been read.
pub struct LimitedReader<R> {
    pub reader: R,
    /// How many more bytes may be read.
    pub remaining: u64,
    /// The whole limit, for the error message.
    pub limit: u64,
}

impl<R> LimitedReader<R> {
    pub fn new(reader: R, limit: u64) -> Self {
        Self { reader, remaining: limit, limit }
    }
}

impl<R: Read> Read for LimitedReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let too_large =
            || malformed(format!("the image unpacks to more than {}; use a smaller one", text::mebibytes(self.limit)));
        self.remaining = self.remaining.checked_sub(count as u64).ok_or_else(too_large)?;
        Ok(count)
    }
}
