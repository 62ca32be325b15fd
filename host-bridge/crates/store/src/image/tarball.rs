//! Reads tar archives, compressed or not.
//!
//! The `tar` crate is used only to decode each header. Its own archive reader would load extended headers of any size
//! into memory, and it loses a binary extended attribute that holds a line break.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use tar::{EntryType, Header};

use super::malformed;

const BLOCK_SIZE: u64 = 512;
const MAX_EXTENDED_HEADER_BYTES: u64 = 1 << 20;
const BUFFER_SIZE: usize = 256 << 10;
/// The prefix of the key of a pax record that holds an extended attribute.
const XATTR_KEY_PREFIX: &[u8] = b"SCHILY.xattr.";

/// The metadata of one member of an archive, with its extended headers applied.
pub struct TarEntry {
    pub header: Header,
    pub path: Vec<u8>,
    /// The target of a symlink or a hard link, and otherwise empty.
    pub link: Vec<u8>,
    /// The size of the content, which comes next in the archive.
    pub size: u64,
    pax_records: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl TarEntry {
    /// Returns the number in the pax record `key`, which overrides the header's field. Any fraction is dropped.
    pub fn pax_number(&self, key: &str) -> Option<u64> {
        str::from_utf8(self.pax_records.get(key.as_bytes())?).ok()?.split('.').next()?.parse().ok()
    }

    /// Returns the name and the value of each extended attribute.
    pub fn xattrs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.pax_records.iter().filter_map(|(key, value)| Some((key.strip_prefix(XATTR_KEY_PREFIX)?, &value[..])))
    }

    /// The number of bytes between the content and the next entry.
    pub fn padding(&self) -> u64 {
        padding_after(self.size)
    }
}

fn padding_after(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK_SIZE
}

/// Reads the headers of the next entry. The caller must then read or skip its content and its padding.
///
/// Returns `None` at the end of the archive. That may be the end of the input, because some image builders omit the
/// closing zero blocks.
pub fn next_entry(reader: &mut impl Read) -> io::Result<Option<TarEntry>> {
    let mut pax_records = BTreeMap::new();
    // Up to four extended headers can precede an entry: a GNU long name, a GNU long link, and a local and a global pax
    // header.
    for _ in 0..=4 {
        let Some(header) = next_header(reader)? else { return Ok(None) };
        let kind = header.entry_type();
        let size = header.entry_size()?;
        let is_extended_header = matches!(
            kind,
            EntryType::GNULongName | EntryType::GNULongLink | EntryType::XHeader | EntryType::XGlobalHeader
        );
        if !is_extended_header {
            return build_entry(header, pax_records).map(Some);
        }
        if size > MAX_EXTENDED_HEADER_BYTES {
            return Err(malformed("a tar header is larger than 1 MiB"));
        }
        let mut content = Vec::new();
        reader.by_ref().take(size).read_to_end(&mut content)?;
        io::copy(&mut reader.by_ref().take(padding_after(size)), &mut io::sink())?;
        let long_name = || content.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
        match kind {
            EntryType::GNULongName => {
                pax_records.insert(b"path".to_vec(), long_name());
            }
            EntryType::GNULongLink => {
                pax_records.insert(b"linkpath".to_vec(), long_name());
            }
            EntryType::XHeader => {
                parse_pax_records(&content, &mut pax_records).ok_or_else(|| malformed("a tar header is malformed"))?;
            }
            // A global pax header is ignored.
            _ => {}
        }
    }
    Err(malformed("a tar entry has too many headers"))
}

/// Reads one header and verifies its checksum. Returns `None` at a zero block or at the end of the input.
fn next_header(reader: &mut impl Read) -> io::Result<Option<Header>> {
    let mut block = Vec::with_capacity(512);
    reader.take(BLOCK_SIZE).read_to_end(&mut block)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    if block.len() as u64 == BLOCK_SIZE {
        let header = Header::from_byte_slice(&block);
        let mut recomputed = header.clone();
        recomputed.set_cksum();
        if header.cksum().ok() == recomputed.cksum().ok() {
            return Ok(Some(header.clone()));
        }
    }
    Err(malformed("it is not a tar archive (plain, gzip or zstd), or it is damaged"))
}

/// Combines a header with the pax records that override its fields.
fn build_entry(header: Header, mut pax_records: BTreeMap<Vec<u8>, Vec<u8>>) -> io::Result<TarEntry> {
    if header.entry_type().is_gnu_sparse() || pax_records.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
        return Err(malformed("it holds a sparse tar entry; pack it without --sparse"));
    }
    let path = pax_records.remove(&b"path"[..]).unwrap_or_else(|| header.path_bytes().into_owned());
    let link = pax_records.remove(&b"linkpath"[..]).or_else(|| Some(header.link_name_bytes()?.into_owned()));
    let mut entry = TarEntry { header, path, link: link.unwrap_or_default(), size: 0, pax_records };
    if matches!(entry.header.entry_type(), EntryType::Regular | EntryType::Continuous) {
        entry.size = match entry.pax_number("size") {
            Some(size) => size,
            None => entry.header.entry_size()?,
        };
    }
    Ok(entry)
}

/// Parses the content of a pax header, or returns `None` if it is malformed. Each record is `LENGTH KEY=VALUE\n`, where
/// the length covers the whole record.
fn parse_pax_records(mut text: &[u8], pax_records: &mut BTreeMap<Vec<u8>, Vec<u8>>) -> Option<()> {
    while !text.is_empty() {
        let digits = text.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = text.split_at_checked(str::from_utf8(&text[..digits]).ok()?.parse().ok()?)?;
        let mut halves = record.get(digits + 1..)?.strip_suffix(b"\n")?.splitn(2, |byte| *byte == b'=');
        pax_records.insert(halves.next()?.to_vec(), halves.next()?.to_vec());
        text = rest;
    }
    Some(())
}

fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b])
}

/// Whether `start` is the magic number of a zstd frame or of a skippable frame.
fn is_zstd(start: &[u8]) -> bool {
    matches!(start, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Whether a stream whose first four bytes are `start` is compressed with gzip or zstd.
pub fn is_compressed(start: &[u8]) -> bool {
    is_gzip(start) || is_zstd(start)
}

/// Wraps `reader` in the decompressor that it needs, if any. The format is detected from the first bytes, because media
/// types are often wrong and a local archive has none.
pub fn decompressing_reader<'r>(mut reader: impl Read + 'r) -> io::Result<Box<dyn Read + 'r>> {
    let mut start = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(BUFFER_SIZE, io::Cursor::new(start.clone()).chain(reader));
    Ok(match &start {
        start if is_gzip(start) => {
            Box::new(BufReader::with_capacity(BUFFER_SIZE, flate2::bufread::MultiGzDecoder::new(whole)))
        }
        start if is_zstd(start) => Box::new(MultiFrameZstdReader { source: whole, decoder: FrameDecoder::new() }),
        _ => Box::new(whole),
    })
}

/// Decompresses any number of zstd frames, and ignores skippable ones. A `zstd:chunked` layer has a frame for each
/// file, and keeps its table of contents in skippable frames.
struct MultiFrameZstdReader<R> {
    source: R,
    decoder: FrameDecoder,
}

impl<R: BufRead> Read for MultiFrameZstdReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            let result = if !self.decoder.is_finished() {
                self.decoder.decode_blocks(&mut self.source, BlockDecodingStrategy::UptoBytes(BUFFER_SIZE)).map(drop)
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.decoder.reset(&mut self.source)
            };
            match result {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut self.source.by_ref().take(length.into()), &mut io::sink())?;
                }
                other => other.map_err(|error| malformed(format!("its zstd data is damaged: {error}")))?,
            }
        }
        self.decoder.read(buffer)
    }
}
