//! Writes an EROFS file system in its simplest form, without compression or inline data.
//!
//! The first block holds the superblock. The content of files, symlinks and folders follows in whole blocks, and the
//! inode table comes last. The structures are those of Linux's `fs/erofs/erofs_fs.h`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, FileType};
use vmtool_trace::OrTrace;

use super::tree::{Children, Extent, Node, NodeData, ROOT, Tree};
use crate::image::malformed;

const BLOCK_BITS: u8 = 12;
pub const BLOCK_SIZE: usize = 1 << BLOCK_BITS;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number (its nid) is its offset in the inode table, in slots of this size.
pub const SLOT_SIZE: usize = 32;
/// The size of `erofs_inode_extended`.
pub const INODE_SIZE: usize = 64;
/// The `i_format` of an extended inode with the flat plain layout, whose content is in consecutive blocks.
const INODE_FORMAT: u16 = 1;
/// The size of `erofs_dirent`.
pub const DIRENT_SIZE: usize = 12;
/// The size of `erofs_xattr_ibody_header`, which precedes an inode's extended attributes.
pub const XATTR_HEADER_SIZE: usize = 12;
/// The prefixes of attribute names that EROFS can store, each with its `e_name_index`.
pub const XATTR_PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];
/// How much content is copied at a time.
const CHUNK_SIZE: usize = 256 << 10;

/// A node that can be reached from the root after the last layer, and so gets an inode. Both fields index the tree's
/// nodes.
#[derive(Clone, Copy)]
struct Inode {
    node: usize,
    /// The folder in which the node was first found.
    parent: usize,
}

/// The inodes of the file system, and their places in the inode table.
struct InodeTable {
    /// The inodes in the table's order. The root comes first, because the superblock has only 16 bits for its nid.
    inodes: Vec<Inode>,
    /// The link count of each node of the tree, by its index.
    link_counts: Vec<u32>,
    /// The nid of each node of the tree, by its index.
    nids: Vec<u64>,
    /// The size of the table, in slots.
    slots: usize,
}

impl InodeTable {
    /// Walks `tree` breadth first.
    fn of(tree: &Tree) -> Self {
        let mut inodes = vec![Inode { node: ROOT, parent: ROOT }];
        let mut link_counts = vec![0; tree.nodes.len()];
        let mut next = 0;
        while let Some(&Inode { node, parent }) = inodes.get(next) {
            next += 1;
            let NodeData::Folder(children) = &tree.nodes[node].data else { continue };
            // These are the links from the folder's `.` and `..`.
            link_counts[node] += 1;
            link_counts[parent] += 1;
            for child in children.values() {
                if link_counts[child.node] == 0 {
                    inodes.push(Inode { node: child.node, parent: node });
                }
                link_counts[child.node] += 1;
            }
        }

        let mut nids = vec![0; tree.nodes.len()];
        // Slot 0 stays empty, because programs take the inode number 0 to mean that there is no file.
        let mut slots = 1;
        for Inode { node, .. } in &inodes {
            nids[*node] = slots as u64;
            slots += (INODE_SIZE + tree.nodes[*node].xattrs.len()).div_ceil(SLOT_SIZE);
        }
        Self { inodes, link_counts, nids, slots }
    }
}

/// Writes one file system to an empty file.
pub struct ErofsWriter<'f> {
    file: &'f File,
    next_free_block: u32,
    /// Every extent that has been written and is not empty.
    extents: Vec<Extent>,
    buffer: Vec<u8>,
}

/// Converts a number to the width of an on-disk field, and fails if it does not fit.
fn narrow<T: TryFrom<N>, N>(number: N) -> io::Result<T> {
    T::try_from(number).map_err(|_| malformed("it is too large for the disk's format"))
}

pub fn offset_of(block: u32) -> u64 {
    u64::from(block) << BLOCK_BITS
}

impl<'f> ErofsWriter<'f> {
    pub fn new(file: &'f File) -> Self {
        Self { file, next_free_block: 1, extents: Vec::new(), buffer: vec![0; CHUNK_SIZE] }
    }

    /// Copies `size` bytes from `reader` to the next free blocks, and returns their location.
    pub fn add_content(&mut self, reader: &mut impl Read, size: u64) -> io::Result<Extent> {
        let extent = Extent { block: self.next_free_block, size };
        self.next_free_block = narrow(size.div_ceil(BLOCK_SIZE as u64).saturating_add(self.next_free_block.into()))?;
        for start in (0..size).step_by(CHUNK_SIZE) {
            let chunk = &mut self.buffer[..narrow((size - start).min(CHUNK_SIZE as u64))?];
            reader.read_exact(chunk).map_err(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof { malformed("it is cut short") } else { error }
            })?;
            // A chunk of zeroes is left as a hole in the sparse file.
            if chunk.iter().any(|byte| *byte != 0) {
                self.file.write_all_at(chunk, offset_of(extent.block) + start)?;
            }
        }
        if size > 0 {
            self.extents.push(extent);
        }
        Ok(extent)
    }

    /// Completes the file system with the symlinks, folders and inodes of `tree`, and the superblock.
    pub fn finish(mut self, tree: &Tree) -> io::Result<()> {
        let table = InodeTable::of(tree);
        self.punch_unused_extents(table.inodes.iter().map(|inode| &tree.nodes[inode.node]));
        let mut extents = Vec::new();
        for inode in &table.inodes {
            extents.push(match &tree.nodes[inode.node].data {
                NodeData::File(extent) => *extent,
                // A device's number is stored in the field that otherwise holds the first block.
                NodeData::Special(device) => Extent { block: *device, size: 0 },
                NodeData::Symlink(target) => self.add_content(&mut &target[..], target.len() as u64)?,
                NodeData::Folder(children) => {
                    let listing = encode_folder(children, *inode, |node| (table.nids[node], tree.nodes[node].kind))?;
                    self.add_content(&mut &listing[..], listing.len() as u64)?
                }
            });
        }

        let table_block = self.next_free_block;
        let mut output = BufWriter::with_capacity(CHUNK_SIZE, self.file);
        output.seek(SeekFrom::Start(offset_of(table_block) + SLOT_SIZE as u64))?;
        for (&Inode { node, .. }, extent) in table.inodes.iter().zip(extents) {
            output.write_all(&encode_inode(
                &tree.nodes[node],
                narrow(table.nids[node])?,
                table.link_counts[node],
                extent,
            )?)?;
        }
        output.flush()?;

        let total_blocks: u32 = narrow(table_block as usize + (table.slots * SLOT_SIZE).div_ceil(BLOCK_SIZE))?;
        self.file.set_len(offset_of(total_blocks))?;
        // This is `erofs_super_block`. All its later fields are left at zero.
        let superblock = [
            &MAGIC.to_le_bytes()[..],
            &[0; 8],                                            // checksum, feature_compat
            &[BLOCK_BITS, 0],                                   // blkszbits, sb_extslots
            &narrow::<u16, _>(table.nids[ROOT])?.to_le_bytes(), // root_nid
            &(table.inodes.len() as u64).to_le_bytes(),         // inos
            &[0; 12],                                           // build_time, build_time_nsec
            &total_blocks.to_le_bytes(),                        // blocks
            &table_block.to_le_bytes(),                         // meta_blkaddr
        ];
        self.file.write_all_at(&superblock.concat(), SUPERBLOCK_OFFSET)
    }

    /// Frees the space of the files that later layers have replaced or deleted, if the host's file system can punch
    /// holes.
    fn punch_unused_extents<'n>(&self, reachable: impl Iterator<Item = &'n Node>) {
        let first_block =
            |node: &Node| if let NodeData::File(Extent { block, size: 1.. }) = node.data { Some(block) } else { None };
        let used: HashSet<_> = reachable.filter_map(first_block).collect();
        for Extent { block, size } in self.extents.iter().filter(|extent| !used.contains(&extent.block)) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(self.file, punch, offset_of(*block), size.next_multiple_of(BLOCK_SIZE as u64))
                .ok_or_trace("free the space of a replaced file");
        }
    }
}

/// Encodes the content of `folder`. `nid_and_type` describes a node, given its index.
///
/// The entries, including `.` and `..`, are sorted by name. Each block holds a run of `erofs_dirent`, and then their
/// names.
fn encode_folder(
    children: &Children,
    folder: Inode,
    nid_and_type: impl Fn(usize) -> (u64, FileType),
) -> io::Result<Vec<u8>> {
    let named = children.iter().map(|(name, child)| (&name[..], child.node));
    let mut entries: Vec<_> = named.chain([(&b"."[..], folder.node), (b"..", folder.parent)]).collect();
    entries.sort_unstable();
    let mut listing = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let (in_block, later) = rest.split_at(count_fitting_in_block(rest));
        listing.resize(listing.len().next_multiple_of(BLOCK_SIZE), 0);
        let mut name_offset = in_block.len() * DIRENT_SIZE;
        for (name, node) in in_block {
            let (nid, kind) = nid_and_type(*node);
            listing.extend(nid.to_le_bytes());
            listing.extend(narrow::<u16, _>(name_offset)?.to_le_bytes());
            listing.extend([dirent_type(kind), 0]);
            name_offset += name.len();
        }
        listing.extend(in_block.iter().flat_map(|(name, _)| *name));
        rest = later;
    }
    Ok(listing)
}

/// Returns how many of the first `entries` of a folder fit in one block.
fn count_fitting_in_block(entries: &[(&[u8], usize)]) -> usize {
    let mut size = 0;
    for (count, (name, _)) in entries.iter().enumerate() {
        size += DIRENT_SIZE + name.len();
        if size > BLOCK_SIZE {
            return count;
        }
    }
    entries.len()
}

/// Returns the `file_type` of an `erofs_dirent`.
fn dirent_type(kind: FileType) -> u8 {
    match kind {
        FileType::RegularFile => 1,
        FileType::Directory => 2,
        FileType::CharacterDevice => 3,
        FileType::BlockDevice => 4,
        FileType::Fifo => 5,
        FileType::Socket => 6,
        FileType::Symlink => 7,
        FileType::Unknown => 0,
    }
}

/// Encodes an `erofs_inode_extended` followed by its extended attributes, padded to whole slots.
fn encode_inode(node: &Node, number: u32, link_count: u32, Extent { block, size }: Extent) -> io::Result<Vec<u8>> {
    // In `i_xattr_icount` the header counts as one, and every four bytes after it as one more.
    let xattr_count: u16 = narrow(node.xattrs.len().checked_sub(XATTR_HEADER_SIZE).map_or(0, |bytes| bytes / 4 + 1))?;
    let mode: u16 = narrow(node.kind.as_raw_mode() | node.permissions)?;
    let mut inode = [
        [INODE_FORMAT, xattr_count, mode, 0].map(u16::to_le_bytes).as_flattened(),
        &size.to_le_bytes(),
        [block, number, node.uid, node.gid].map(u32::to_le_bytes).as_flattened(),
        &node.mtime.to_le_bytes(),
        &[0; 4], // i_mtime_nsec
        &link_count.to_le_bytes(),
        &[0; 16], // i_reserved2
        &node.xattrs,
    ]
    .concat();
    inode.resize(inode.len().next_multiple_of(SLOT_SIZE), 0);
    Ok(inode)
}

/// Encodes extended attributes, given as names and values, as they follow an inode. The result is empty if none is
/// kept.
///
/// It leaves out those with a prefix that Linux does not know, and `trusted.overlay.*`, which the guest's overlay would
/// act on.
pub fn encode_xattrs<'x>(xattrs: impl Iterator<Item = (&'x [u8], &'x [u8])>) -> io::Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for (name, value) in xattrs.filter(|(name, _)| !name.starts_with(b"trusted.overlay.")) {
        let Some((suffix, name_index)) =
            XATTR_PREFIXES.iter().find_map(|(prefix, index)| Some((name.strip_prefix(*prefix)?, *index)))
        else {
            continue;
        };
        if encoded.is_empty() {
            encoded.resize(XATTR_HEADER_SIZE, 0);
        }
        // This is an `erofs_xattr_entry`, then the name and the value, padded to four bytes.
        encoded.extend([narrow(suffix.len())?, name_index]);
        encoded.extend(narrow::<u16, _>(value.len())?.to_le_bytes());
        encoded.extend(suffix);
        encoded.extend(value);
        encoded.resize(encoded.len().next_multiple_of(4), 0);
    }
    Ok(encoded)
}
