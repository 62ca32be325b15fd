//! Reads tar archives, compressed or not.
//!
//! The `tar` crate decodes each header. Its own reader would take extensions of any size into memory, and loses a
//! binary attribute that holds a line break.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use tar::{EntryType, Header};

use super::malformed;

const BLOCK: u64 = 512;
const MAX_EXTENSION: u64 = 1 << 20;
const BUFFER: usize = 256 << 10;
const XATTR: &[u8] = b"SCHILY.xattr.";

pub struct Entry {
    pub header: Header,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    /// Of the content, which follows.
    pub size: u64,
    extensions: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Entry {
    /// The whole part of a number that an extension gives in place of the header's.
    pub fn extended_number(&self, key: &str) -> Option<u64> {
        str::from_utf8(self.extensions.get(key.as_bytes())?).ok()?.split('.').next()?.parse().ok()
    }

    pub fn xattrs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.extensions.iter().filter_map(|(key, value)| Some((key.strip_prefix(XATTR)?, &value[..])))
    }

    /// The bytes between the content and the next entry.
    pub fn padding(&self) -> u64 {
        padding_after(self.size)
    }
}

fn padding_after(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK
}

/// The caller must then read or skip its content and padding. Some builders leave the closing blocks out.
pub fn next_entry(reader: &mut impl Read) -> io::Result<Option<Entry>> {
    let mut extensions = BTreeMap::new();
    // A long name, a long link, the entry's extensions and the archive's.
    for _ in 0..=4 {
        let Some(header) = next_header(reader)? else { return Ok(None) };
        let (kind, size) = (header.entry_type(), header.entry_size()?);
        if !(kind.is_gnu_longname()
            || kind.is_gnu_longlink()
            || kind.is_pax_local_extensions()
            || kind.is_pax_global_extensions())
        {
            return assemble(header, extensions).map(Some);
        }
        if size > MAX_EXTENSION {
            return Err(malformed("a tar header is larger than 1 MiB"));
        }
        let mut text = Vec::new();
        reader.by_ref().take(size).read_to_end(&mut text)?;
        io::copy(&mut reader.by_ref().take(padding_after(size)), &mut io::sink())?;
        let name = || text.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
        match kind {
            EntryType::GNULongName => extensions.extend([(b"path".to_vec(), name())]),
            EntryType::GNULongLink => extensions.extend([(b"linkpath".to_vec(), name())]),
            EntryType::XHeader => {
                parse_extensions(&text, &mut extensions).ok_or_else(|| malformed("a tar header is malformed"))?
            }
            _ => {}
        }
    }
    Err(malformed("a tar entry has too many headers"))
}

fn next_header(reader: &mut impl Read) -> io::Result<Option<Header>> {
    let mut block = Vec::with_capacity(512);
    reader.take(BLOCK).read_to_end(&mut block)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    let is_intact = |header: &Header| {
        let mut summed = header.clone();
        summed.set_cksum();
        header.cksum().ok() == summed.cksum().ok()
    };
    let header = (block.len() as u64 == BLOCK).then(|| Header::from_byte_slice(&block).clone());
    header
        .filter(is_intact)
        .map(Some)
        .ok_or_else(|| malformed("it is no tar archive, plain or in gzip or zstd, or it is damaged"))
}

fn assemble(header: Header, mut extensions: BTreeMap<Vec<u8>, Vec<u8>>) -> io::Result<Entry> {
    if header.entry_type().is_gnu_sparse() || extensions.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
        return Err(malformed("it holds a sparse tar entry; pack it without --sparse"));
    }
    let path = extensions.remove(&b"path"[..]).unwrap_or_else(|| header.path_bytes().into_owned());
    let link = extensions.remove(&b"linkpath"[..]).or_else(|| Some(header.link_name_bytes()?.into_owned()));
    let mut entry = Entry { header, path, link: link.unwrap_or_default(), size: 0, extensions };
    if matches!(entry.header.entry_type(), EntryType::Regular | EntryType::Continuous) {
        entry.size = entry.extended_number("size").map_or_else(|| entry.header.entry_size(), Ok)?;
    }
    Ok(entry)
}

/// Each is `LENGTH KEY=VALUE\n`, where the length counts it all.
fn parse_extensions(mut text: &[u8], extensions: &mut BTreeMap<Vec<u8>, Vec<u8>>) -> Option<()> {
    while !text.is_empty() {
        let digits = text.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = text.split_at_checked(str::from_utf8(&text[..digits]).ok()?.parse().ok()?)?;
        let mut halves = record.get(digits + 1..)?.strip_suffix(b"\n")?.splitn(2, |byte| *byte == b'=');
        extensions.insert(halves.next()?.to_vec(), halves.next()?.to_vec());
        text = rest;
    }
    Some(())
}

fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b])
}

/// With a frame of data, or one to skip.
fn is_zstd(start: &[u8]) -> bool {
    matches!(start, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

pub fn is_compressed(start: &[u8]) -> bool {
    is_gzip(start) || is_zstd(start)
}

/// Goes by the first bytes, as media types are often wrong and an archive has none.
pub fn decompressed<'r>(mut reader: impl Read + 'r) -> io::Result<Box<dyn Read + 'r>> {
    let mut start = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(BUFFER, io::Cursor::new(start.clone()).chain(reader));
    Ok(match &start {
        start if is_gzip(start) => {
            Box::new(BufReader::with_capacity(BUFFER, flate2::bufread::MultiGzDecoder::new(whole)))
        }
        start if is_zstd(start) => Box::new(ZstdFrames { source: whole, decoder: FrameDecoder::new() }),
        _ => Box::new(whole),
    })
}

/// A chunked layer has a frame for each file, and its table in frames to skip.
struct ZstdFrames<R> {
    source: R,
    decoder: FrameDecoder,
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            let step = if !self.decoder.is_finished() {
                self.decoder.decode_blocks(&mut self.source, BlockDecodingStrategy::UptoBytes(BUFFER)).map(drop)
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.decoder.reset(&mut self.source)
            };
            match step {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut self.source.by_ref().take(length.into()), &mut io::sink())?;
                }
                other => other.map_err(|error| malformed(format!("its zstd data is damaged: {error}")))?,
            }
        }
        self.decoder.read(buffer)
    }
}
