//! Turns an image's layers into one read-only disk, in a single pass: content goes straight there, and names follow.

mod erofs;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::FileType;
use tar::EntryType;
use vmtool_base::text;

use super::digest::Checked;
use super::limits::{Capped, Limits};
use super::source::Layer;
use super::tarball::{self, Entry};
use super::{Progress, malformed};
use erofs::Writer;
use tree::{Body, Node, Tree};

const MAX_PATH: usize = 4095;

pub fn build(layers: &[Layer], file: &File, limits: Limits, progress: &Progress<'_>) -> io::Result<()> {
    let (mut tree, mut writer, mut room) = (Tree::new(limits), Writer::new(file), limits.bytes);
    for (number, Layer { blob, unpacked_digest }) in (1..).zip(layers) {
        progress.begin(&format!("layer {number} of {}", layers.len()), blob.size);
        tree.begin_layer();
        let mut add = || {
            let download = Capped::new((blob.open)()?.take(blob.size), limits.bytes);
            let mut packed = Checked::new(progress.watch(download), blob.digest.as_ref());
            let mut plain = Capped { reader: tarball::decompressed(&mut packed)?, room, limit: limits.bytes };
            let mut checked = Checked::new(&mut plain, Some(unpacked_digest));
            while let Some(entry) = tarball::next_entry(&mut checked)? {
                add_entry(&entry, &mut checked, &mut tree, &mut writer)
                    .map_err(|error| within(&text::excerpt(&String::from_utf8_lossy(&entry.path)), &error))?;
            }
            checked.finish()?;
            room = plain.room;
            drop(plain);
            packed.finish()
        };
        add().map_err(|error| within(&format!("layer {number}"), &error))?;
    }
    writer.finish(&tree)
}

fn within(place: &str, error: &io::Error) -> io::Error {
    let cure = if error.kind() == io::ErrorKind::StorageFull {
        "; make room in vmtool's cache, or set XDG_CACHE_HOME"
    } else {
        ""
    };
    io::Error::other(format!("{place}: {}{cure}", text::describe(error)))
}

fn add_entry(entry: &Entry, archive: &mut impl Read, tree: &mut Tree, writer: &mut Writer<'_>) -> io::Result<()> {
    let Entry { header, path, link, size, .. } = entry;
    if [path, link].iter().any(|text| text.len() > MAX_PATH || text.contains(&0)) {
        return Err(malformed("no file can have this path or link"));
    }
    let extent = writer.add_content(archive, *size)?;
    io::copy(&mut archive.take(entry.padding()), &mut io::sink())?;
    if tree.apply_whiteout(path)? {
        return Ok(());
    }
    let device = || {
        let [major, minor] =
            [header.device_major(), header.device_minor()].map(|number| number.ok().flatten().unwrap_or(0));
        Body::Special((minor & 0xff) | ((major & 0xfff) << 8) | ((minor >> 8) << 20))
    };
    let (kind, body) = match header.entry_type() {
        EntryType::Link => return tree.link(path, link),
        EntryType::Regular | EntryType::Continuous if !path.ends_with(b"/") => {
            (FileType::RegularFile, Body::File(extent))
        }
        EntryType::Directory | EntryType::Regular => (FileType::Directory, Body::Folder(Default::default())),
        EntryType::Symlink if !link.is_empty() => (FileType::Symlink, Body::Symlink(link.clone())),
        EntryType::Char => (FileType::CharacterDevice, device()),
        EntryType::Block => (FileType::BlockDevice, device()),
        EntryType::Fifo => (FileType::Fifo, Body::Special(0)),
        other => return Err(malformed(format!("a root cannot hold this tar entry ({other:?})"))),
    };
    // Some builders leave a field blank.
    let number = |key, field: io::Result<u64>| entry.extended_number(key).or(field.ok()).unwrap_or(0);
    let id = |key, field| u32::try_from(number(key, field)).map_err(|_| malformed("its owner's id is too large"));
    let node = Node {
        kind,
        permissions: header.mode().unwrap_or(0) & 0o7777,
        uid: id("uid", header.uid())?,
        gid: id("gid", header.gid())?,
        modified: number("mtime", header.mtime()),
        xattrs: erofs::encode_xattrs(entry.xattrs())?,
        body,
    };
    tree.add(path, node)
}
