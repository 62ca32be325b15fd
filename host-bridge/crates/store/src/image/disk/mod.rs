//! Turns an image's layers into one read-only EROFS disk, in a single pass.
//!
//! File content is written to the disk as the layers are read. The names and attributes are collected in a tree in
//! memory, which is written last.

mod erofs;
mod export;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::FileType;
use tar::{EntryType, Header};
use vmtool_base::text;

use super::digest::VerifyingReader;
use super::limits::{LimitedReader, UnpackLimits};
use super::source::Layer;
use super::tarball::{self, TarEntry};
use super::{Progress, malformed};
use erofs::ErofsWriter;
pub use export::write_tar;
use tree::{Node, NodeData, Tree, Whiteout};

/// Linux's `PATH_MAX`, without the final NUL.
const MAX_PATH_BYTES: usize = 4095;

/// Writes the disk for `layers` to the empty `file`, and verifies their digests.
pub fn build(layers: &[Layer], file: &File, limits: UnpackLimits, progress: &Progress<'_>) -> io::Result<()> {
    let mut builder = DiskBuilder {
        tree: Tree::new(limits),
        writer: ErofsWriter::new(file),
        max_bytes: limits.bytes,
        remaining_bytes: limits.bytes,
    };
    for (number, layer) in (1..).zip(layers) {
        progress.begin_stage(&format!("layer {number} of {}", layers.len()), layer.blob.size);
        builder.add_layer(layer, progress).map_err(|error| with_context(&format!("layer {number}"), &error))?;
    }
    builder.writer.finish(&builder.tree)
}

/// A disk to which layers are being added.
struct DiskBuilder<'f> {
    tree: Tree,
    writer: ErofsWriter<'f>,
    /// The limit on the decompressed size of all layers, and how much of it is left.
    max_bytes: u64,
    remaining_bytes: u64,
}

impl DiskBuilder<'_> {
    fn add_layer(&mut self, Layer { blob, diff_id }: &Layer, progress: &Progress<'_>) -> io::Result<()> {
        self.tree.begin_layer();
        let download = LimitedReader::new((blob.open)()?.take(blob.size), self.max_bytes);
        let mut compressed = VerifyingReader::new(progress.track(download), blob.digest.as_ref());
        let mut decompressed = LimitedReader {
            reader: tarball::decompressing_reader(&mut compressed)?,
            remaining: self.remaining_bytes,
            limit: self.max_bytes,
        };
        let mut archive = VerifyingReader::new(&mut decompressed, Some(diff_id));
        while let Some(entry) = tarball::next_entry(&mut archive)? {
            self.add_entry(&entry, &mut archive)
                .map_err(|error| with_context(&text::excerpt(&String::from_utf8_lossy(&entry.path)), &error))?;
        }
        archive.finish()?;
        self.remaining_bytes = decompressed.remaining;
        drop(decompressed);
        compressed.finish()
    }

    /// Copies the entry's content from `archive` to the disk, and applies the entry to the tree.
    fn add_entry(&mut self, entry: &TarEntry, archive: &mut impl Read) -> io::Result<()> {
        let TarEntry { header, path, link, size, .. } = entry;
        if [path, link].iter().any(|text| text.len() > MAX_PATH_BYTES || text.contains(&0)) {
            return Err(malformed("its path or link target is too long, or holds a NUL"));
        }
        let extent = self.writer.add_content(archive, *size)?;
        io::copy(&mut archive.take(entry.padding()), &mut io::sink())?;
        if let Some(whiteout) = Whiteout::parse(path) {
            return self.tree.apply_whiteout(&whiteout);
        }
        let (kind, data) = match header.entry_type() {
            EntryType::Link => return self.tree.add_hard_link(path, link),
            EntryType::Regular | EntryType::Continuous if !path.ends_with(b"/") => {
                (FileType::RegularFile, NodeData::File(extent))
            }
            // Old tar formats mark a folder only by a slash at the end of its name.
            EntryType::Directory | EntryType::Regular => (FileType::Directory, NodeData::Folder(Default::default())),
            EntryType::Symlink if !link.is_empty() => (FileType::Symlink, NodeData::Symlink(link.clone())),
            EntryType::Char => (FileType::CharacterDevice, NodeData::Special(device_number(header))),
            EntryType::Block => (FileType::BlockDevice, NodeData::Special(device_number(header))),
            EntryType::Fifo => (FileType::Fifo, NodeData::Special(0)),
            other => return Err(malformed(format!("this kind of tar entry is not supported ({other:?})"))),
        };
        // Some image builders leave a numeric field blank, which counts as 0.
        let number = |key, field: io::Result<u64>| entry.pax_number(key).or(field.ok()).unwrap_or(0);
        let id = |key, field| u32::try_from(number(key, field)).map_err(|_| malformed("its owner's id is too large"));
        let node = Node {
            kind,
            permissions: header.mode().unwrap_or(0) & 0o7777,
            uid: id("uid", header.uid())?,
            gid: id("gid", header.gid())?,
            mtime: number("mtime", header.mtime()),
            xattrs: erofs::encode_xattrs(entry.xattrs())?,
            data,
        };
        self.tree.add(path, node)
    }
}

/// Returns a device's major and minor numbers in the 32-bit encoding of Linux's `new_encode_dev`.
fn device_number(header: &Header) -> u32 {
    let [major, minor] =
        [header.device_major(), header.device_minor()].map(|number| number.ok().flatten().unwrap_or(0));
    (minor & 0xff) | ((major & 0xfff) << 8) | ((minor >> 8) << 20)
}

/// Prefixes an error with the layer or the path that it concerns, and adds advice if the host's disk is full.
fn with_context(context: &str, error: &io::Error) -> io::Error {
    let advice = if error.kind() == io::ErrorKind::StorageFull {
        "; make room in vmtool's cache, or set XDG_CACHE_HOME"
    } else {
        ""
    };
    io::Error::other(format!("{context}: {}{advice}", text::describe(error)))
}
