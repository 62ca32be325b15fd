//! Unpacks kernels and modules on the host, once, so that no boot has to.

use std::io::{self, Read};

/// Where a bzImage's header keeps what we need.
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn word_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// The ELF kernel inside a bzImage.
pub fn elf_of(image: &[u8]) -> io::Result<Vec<u8>> {
    let payload = || {
        image.get(MAGIC..).filter(|header| header.starts_with(b"HdrS"))?;
        let start = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512 + word_at(image, PAYLOAD_OFFSET)?;
        image.get(start..start + word_at(image, PAYLOAD_LENGTH)?)
    };
    let elf = decompress(payload().ok_or_else(|| malformed("it is not an x86 bzImage"))?)?;
    if elf.starts_with(b"\x7fELF") { Ok(elf) } else { Err(malformed("it is compressed in an unknown way")) }
}

/// Whether a file starts as a 64-bit ELF file and reaches to the end of its section table, which comes last.
pub fn is_whole_elf(bytes: &[u8]) -> bool {
    const SECTION_TABLE_OFFSET: usize = 0x28;
    const SECTION_COUNT: usize = 0x3c;
    const SECTION_HEADER_SIZE: usize = 64;
    let table = || {
        let count = word_at(bytes, SECTION_COUNT)? & 0xffff;
        bytes.get(word_at(bytes, SECTION_TABLE_OFFSET)?..)?.get(..count * SECTION_HEADER_SIZE)
    };
    bytes.starts_with(b"\x7fELF") && table().is_some_and(|table| table.iter().any(|byte| *byte != 0))
}

/// Whether the kernel has the note that names a PVH entry point, by which QEMU can start it unpacked.
pub fn has_pvh_entry(elf: &[u8]) -> bool {
    elf.windows(8).any(|note| note == b"\x12\0\0\0Xen\0")
}

/// Undoes any compression that distributions use for kernels or modules, ignoring what follows the stream.
pub fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    match bytes {
        [0x1f, 0x8b, ..] => flate2::read::GzDecoder::new(bytes).read_to_end(&mut plain)?,
        [0xfd, b'7', b'z', ..] => lzma_rust2::XzReader::new(bytes, false).read_to_end(&mut plain)?,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            ruzstd::decoding::StreamingDecoder::new(bytes).map_err(io::Error::other)?.read_to_end(&mut plain)?
        }
        [0x02, 0x21, 0x4c, 0x18, blocks @ ..] => return legacy_lz4(blocks),
        _ => return Ok(bytes.to_vec()),
    };
    Ok(plain)
}

/// Blocks that each start with their length; the last word is the total size instead.
fn legacy_lz4(mut blocks: &[u8]) -> io::Result<Vec<u8>> {
    let (mut plain, mut buffer) = (Vec::new(), vec![0; 8 << 20]);
    while let Some((block, rest)) = word_at(blocks, 0).and_then(|length| blocks[4..].split_at_checked(length)) {
        let length =
            lz4_flex::block::decompress_into(block, &mut buffer).map_err(|error| malformed(&error.to_string()))?;
        plain.extend(&buffer[..length]);
        blocks = rest;
    }
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn bz_image(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 1024];
        image[SETUP_SECTORS] = 1;
        image[MAGIC..][..4].copy_from_slice(b"HdrS");
        image[PAYLOAD_LENGTH..][..4].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
        [&image, payload].concat()
    }

    #[test]
    fn finds_the_elf_under_each_compression() {
        let elf = [&b"\x7fELF"[..], &[7; 5000]].concat();
        let size = u32::try_from(elf.len()).unwrap().to_le_bytes();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&elf).unwrap();
        let zstd = ruzstd::encoding::compress_to_vec(&elf[..], ruzstd::encoding::CompressionLevel::Fastest);
        let block = lz4_flex::block::compress(&elf);
        let lz4 = [&[0x02, 0x21, 0x4c, 0x18], &u32::try_from(block.len()).unwrap().to_le_bytes(), &block[..]].concat();
        for payload in [gzip.finish().unwrap(), zstd, lz4] {
            assert_eq!(elf_of(&bz_image(&[&payload[..], &size].concat())).unwrap(), elf);
        }
    }

    #[test]
    fn refuses_what_is_no_kernel() {
        assert!(elf_of(b"short").is_err());
        assert!(elf_of(&bz_image(b"BZh unknown")).is_err());
    }
}
