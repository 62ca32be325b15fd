//! Checksums of cached files. They find damage, such as a cut or a run of zeroes, and are no defence against tampering.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Small enough to stay in the processor's cache.
const CHUNK: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    length: u64,
    crc32: u32,
}

impl Checksum {
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(CHUNK, File::open(path)?);
        let (mut hasher, mut length) = (crc32fast::Hasher::new(), 0);
        while let chunk @ [_, ..] = reader.fill_buf()? {
            hasher.update(chunk);
            let count = chunk.len();
            length += count as u64;
            reader.consume(count);
        }
        Ok(Self { length, crc32: hasher.finalize() })
    }
}
