//! Decompresses kernels and modules. This happens once on the host, so that no boot has to do it.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use crate::arch;

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Reads a little-endian 32-bit number.
fn le32_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}

/// A kernel in the forms that the machines boot.
pub struct KernelImage {
    pub elf: Vec<u8>,
    /// The compressed file that the ELF kernel was in, unless it came by itself.
    pub compressed: Option<Vec<u8>>,
}

impl KernelImage {
    /// Reads a kernel file, which is compressed or a plain ELF file.
    pub fn read(file: &Path) -> io::Result<Self> {
        if !fs::metadata(file)?.is_file() {
            return Err(malformed("it is not a regular file"));
        }
        let bytes = fs::read(file)?;
        if !bytes.starts_with(b"\x7fELF") {
            return Ok(Self { elf: extract_elf(&bytes)?, compressed: Some(bytes) });
        }
        if !arch::is_native_elf(&bytes) {
            return Err(malformed("it is built for another processor"));
        }
        if !is_complete_elf(&bytes) {
            return Err(malformed("it is truncated"));
        }
        Ok(Self { elf: bytes, compressed: None })
    }
}

/// Returns the ELF kernel that is compressed inside a kernel file.
pub fn extract_elf(file: &[u8]) -> io::Result<Vec<u8>> {
    let payload =
        arch::compressed_kernel(file).ok_or_else(|| malformed(&format!("it is not {}", arch::KERNEL_FORMAT)))?;
    let elf = decompress(payload)?;
    if !elf.starts_with(b"\x7fELF") {
        return Err(malformed("it is compressed with none of gzip, xz, zstd and LZ4"));
    }
    if arch::is_native_elf(&elf) { Ok(elf) } else { Err(malformed("it is built for another processor")) }
}

/// Whether `bytes` look like a 64-bit ELF file that is not truncated. The section header table comes last, so it must
/// be present and not zeroed.
pub fn is_complete_elf(bytes: &[u8]) -> bool {
    const E_SHOFF: usize = 0x28;
    const E_SHNUM: usize = 0x3c;
    const SECTION_HEADER_SIZE: usize = 64;
    let table = || {
        let count = le32_at(bytes, E_SHNUM)? & 0xffff;
        bytes.get(le32_at(bytes, E_SHOFF)?..)?.get(..count * SECTION_HEADER_SIZE)
    };
    bytes.starts_with(b"\x7fELF") && table().is_some_and(|table| table.iter().any(|byte| *byte != 0))
}

/// Decompresses gzip, xz, zstd or legacy LZ4, which distributions use for kernels and modules. Data after the
/// compressed stream is ignored, and input in any other format is returned as it is.
pub fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    match bytes {
        [0x1f, 0x8b, ..] => flate2::read::GzDecoder::new(bytes).read_to_end(&mut output)?,
        [0xfd, b'7', b'z', ..] => lzma_rust2::XzReader::new(bytes, false).read_to_end(&mut output)?,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            ruzstd::decoding::StreamingDecoder::new(bytes).map_err(io::Error::other)?.read_to_end(&mut output)?
        }
        [0x02, 0x21, 0x4c, 0x18, blocks @ ..] => return decompress_legacy_lz4(blocks),
        _ => return Ok(bytes.to_vec()),
    };
    Ok(output)
}

/// Decompresses the blocks of a legacy LZ4 frame, each of which starts with its length. The kernel's build appends the
/// total size, which ends the loop because no block follows it.
fn decompress_legacy_lz4(mut blocks: &[u8]) -> io::Result<Vec<u8>> {
    const MAX_BLOCK_SIZE: usize = 8 << 20;
    let mut output = Vec::new();
    let mut buffer = vec![0; MAX_BLOCK_SIZE];
    while let Some((block, rest)) = le32_at(blocks, 0).and_then(|length| blocks[4..].split_at_checked(length)) {
        let length =
            lz4_flex::block::decompress_into(block, &mut buffer).map_err(|error| malformed(&error.to_string()))?;
        output.extend(&buffer[..length]);
        blocks = rest;
    }
    Ok(output)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn finds_the_elf_under_each_compression() {
        let elf = arch::elf_file_with(&[7; 5000]);
        let size = u32::try_from(elf.len()).unwrap().to_le_bytes();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&elf).unwrap();
        let zstd = ruzstd::encoding::compress_to_vec(&elf[..], ruzstd::encoding::CompressionLevel::Fastest);
        let block = lz4_flex::block::compress(&elf);
        let lz4 = [&[0x02, 0x21, 0x4c, 0x18], &u32::try_from(block.len()).unwrap().to_le_bytes(), &block[..]].concat();
        for payload in [gzip.finish().unwrap(), zstd, lz4] {
            assert_eq!(extract_elf(&arch::kernel_file_with(&[&payload[..], &size].concat())).unwrap(), elf);
        }
    }

    #[test]
    fn refuses_an_elf_file_that_is_truncated_or_for_another_processor() {
        let error_for = |bytes: &[u8]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, bytes).unwrap();
            KernelImage::read(file.path()).err().unwrap().to_string()
        };
        let mut elf = arch::elf_file_with(b"kernel");
        assert_eq!(error_for(&elf[..elf.len() - 1]), "it is truncated");
        // This is `e_machine`.
        elf[18] += 1;
        assert_eq!(error_for(&elf), "it is built for another processor");
    }

    #[test]
    fn refuses_a_file_that_is_not_a_kernel() {
        assert!(extract_elf(b"short").is_err());
        assert!(extract_elf(&arch::kernel_file_with(b"BZh unknown")).is_err());
    }
}
