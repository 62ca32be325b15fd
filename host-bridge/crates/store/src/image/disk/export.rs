//! Turns a disk that [`super::erofs`] has written back into a tar archive. It reads no other kind of EROFS.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;
use tar::{Builder, EntryType, Header};

use super::erofs::{
    BLOCK_SIZE, DIRENT_SIZE, INODE_SIZE, SLOT_SIZE, SUPERBLOCK_OFFSET, XATTR_HEADER_SIZE, XATTR_PREFIXES, offset_of,
};
use crate::image::malformed;

/// Writes every file of `disk` to `output`, as one layer of an image. The same disk always gives the same bytes.
pub fn write_tar(disk: &File, output: impl Write) -> io::Result<()> {
    let superblock = read_at(disk, SUPERBLOCK_OFFSET, 44)?;
    let table = offset_of(u32::from_le_bytes(field(&superblock, 40)?));
    let root = u16::from_le_bytes(field(&superblock, 14)?).into();
    let mut archive = Builder::new(output);
    let mut first_paths = HashMap::<u64, Vec<u8>>::new();
    let mut pending = vec![(b".".to_vec(), root)];
    while let Some((path, nid)) = pending.pop() {
        let inode = Inode::read(disk, table, nid)?;
        if let Some(first) = first_paths.get(&nid) {
            inode.append(&mut archive, &path, EntryType::Link, first)?;
            continue;
        }
        let (kind, link) = match inode.kind {
            FileType::RegularFile => (EntryType::Regular, Vec::new()),
            FileType::Symlink => (EntryType::Symlink, inode.content()?),
            FileType::CharacterDevice => (EntryType::Char, Vec::new()),
            FileType::BlockDevice => (EntryType::Block, Vec::new()),
            FileType::Fifo => (EntryType::Fifo, Vec::new()),
            FileType::Directory => {
                for (name, child) in parse_folder(&inode.content()?)?.into_iter().rev() {
                    pending.push(([&path, &b"/"[..], name].concat(), child));
                }
                (EntryType::Directory, Vec::new())
            }
            FileType::Socket | FileType::Unknown => return Err(damaged()),
        };
        inode.append(&mut archive, &path, kind, &link)?;
        first_paths.insert(nid, path);
    }
    archive.finish()
}

fn damaged() -> io::Error {
    malformed("its disk in vmtool's cache is damaged; remove it with 'vmtool image rm'")
}

/// Returns the `N` bytes at `offset`.
fn field<const N: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or_else(damaged)
}

fn read_at(disk: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    disk.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// An `erofs_inode_extended`.
struct Inode<'d> {
    disk: &'d File,
    kind: FileType,
    fields: Vec<u8>,
    /// Its `erofs_xattr_entry` records.
    xattrs: Vec<u8>,
}

impl<'d> Inode<'d> {
    fn read(disk: &'d File, table: u64, nid: u64) -> io::Result<Self> {
        let offset = table.saturating_add(nid.saturating_mul(SLOT_SIZE as u64));
        let fields = read_at(disk, offset, INODE_SIZE)?;
        let xattr_size = usize::from(u16::from_le_bytes(field(&fields, 2)?).saturating_sub(1)) * 4;
        let xattrs = read_at(disk, offset + (INODE_SIZE + XATTR_HEADER_SIZE) as u64, xattr_size)?;
        let kind = FileType::from_raw_mode(u16::from_le_bytes(field(&fields, 4)?).into());
        Ok(Self { disk, kind, fields, xattrs })
    }

    fn word(&self, offset: usize) -> io::Result<u32> {
        field(&self.fields, offset).map(u32::from_le_bytes)
    }

    fn reader(&self) -> io::Result<io::Take<DiskReader<'d>>> {
        let size = u64::from_le_bytes(field(&self.fields, 8)?);
        Ok(DiskReader { disk: self.disk, offset: offset_of(self.word(16)?) }.take(size))
    }

    fn content(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader()?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns the extended attributes as the keys and values of PAX records.
    fn xattr_records(&self) -> io::Result<Vec<(String, &[u8])>> {
        let mut records = Vec::new();
        let mut rest = &self.xattrs[..];
        while let Some((&[name_length, index, low, high], body)) = rest.split_first_chunk() {
            let (suffix, body) = body.split_at_checked(name_length.into()).ok_or_else(damaged)?;
            let value = body.get(..u16::from_le_bytes([low, high]).into()).ok_or_else(damaged)?;
            let (prefix, _) = XATTR_PREFIXES.iter().find(|(_, known)| *known == index).ok_or_else(damaged)?;
            records.push((format!("SCHILY.xattr.{}", String::from_utf8_lossy(&[prefix, suffix].concat())), value));
            rest = rest.get((4 + suffix.len() + value.len()).next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(records)
    }

    fn append(&self, archive: &mut Builder<impl Write>, path: &[u8], kind: EntryType, link: &[u8]) -> io::Result<()> {
        // PAX records hold names of any length exactly, where the header's fields would not.
        let xattrs = self.xattr_records()?;
        let names = [("path", path), ("linkpath", link)].into_iter().filter(|(_, name)| !name.is_empty());
        archive.append_pax_extensions(names.chain(xattrs.iter().map(|(key, value)| (key.as_str(), *value))))?;
        let mut header = Header::new_ustar();
        header.set_path("entry")?;
        if !link.is_empty() {
            header.set_link_name("entry")?;
        }
        header.set_entry_type(kind);
        header.set_mode(self.word(4)? & 0o7777);
        header.set_uid(self.word(24)?.into());
        header.set_gid(self.word(28)?.into());
        header.set_mtime(u64::from_le_bytes(field(&self.fields, 32)?));
        let device = if kind.is_character_special() || kind.is_block_special() { self.word(16)? } else { 0 };
        header.set_device_major((device >> 8) & 0xfff)?;
        header.set_device_minor((device & 0xff) | ((device >> 20) << 8))?;
        let mut content = self.reader()?;
        if !kind.is_file() {
            content.set_limit(0);
        }
        header.set_size(content.limit());
        header.set_cksum();
        archive.append(&header, content)
    }
}

/// Reads a disk from an offset, without moving the position that other users of the file share.
struct DiskReader<'d> {
    disk: &'d File,
    offset: u64,
}

impl Read for DiskReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.disk.read_exact_at(buffer, self.offset)?;
        self.offset += buffer.len() as u64;
        Ok(buffer.len())
    }
}

/// Returns the name and the nid of each entry of a folder, except `.` and `..`.
fn parse_folder(listing: &[u8]) -> io::Result<Vec<(&[u8], u64)>> {
    let mut entries = Vec::new();
    for block in listing.chunks(BLOCK_SIZE) {
        let name_offset =
            |index| field(block, index * DIRENT_SIZE + 8).map(|bytes| usize::from(u16::from_le_bytes(bytes)));
        let count = name_offset(0)? / DIRENT_SIZE;
        for index in 0..count {
            let end = if index + 1 < count { name_offset(index + 1)? } else { block.len() };
            let padded = block.get(name_offset(index)?..end).ok_or_else(damaged)?;
            let name = padded.split(|byte| *byte == 0).next().unwrap_or_default();
            if !matches!(name, b"." | b"..") {
                entries.push((name, u64::from_le_bytes(field(block, index * DIRENT_SIZE)?)));
            }
        }
    }
    Ok(entries)
}
