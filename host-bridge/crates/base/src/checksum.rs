//! Checksums of cached files. They detect damage, such as truncation or a run of zeroes, but not tampering.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The size of each read. It is small enough that the data stays in the processor's cache.
const BUFFER_SIZE: usize = 128 << 10;

/// The length and CRC-32 of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    length: u64,
    crc32: u32,
}

impl Checksum {
    /// Reads the whole file, and returns its checksum.
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(BUFFER_SIZE, File::open(path)?);
        let mut hasher = crc32fast::Hasher::new();
        let mut length = 0;
        while let chunk @ [_, ..] = reader.fill_buf()? {
            hasher.update(chunk);
            let count = chunk.len();
            length += count as u64;
            reader.consume(count);
        }
        Ok(Self { length, crc32: hasher.finalize() })
    }
}
