//! Writes EROFS in its plainest form: the superblock, content in whole blocks, and then a table of extended inodes.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, FileType};

use super::tree::{Body, Children, Extent, Node, ROOT, Tree};
use crate::image::malformed;

const BLOCK_BITS: u8 = 12;
const BLOCK: usize = 1 << BLOCK_BITS;
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number is its offset in the table, in these.
const SLOT: usize = 32;
const INODE: usize = 64;
/// An extended inode whose content lies in consecutive blocks.
const INODE_FORMAT: u16 = 1;
const FOLDER_ENTRY: usize = 12;
const XATTR_HEADER: usize = 12;
/// Each prefix that the format knows, with its number.
const XATTR_PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];
const CHUNK: usize = 256 << 10;

/// A node that has a name in the end.
struct Inode {
    node: usize,
    parent: usize,
}

pub struct Writer<'f> {
    file: &'f File,
    /// The first that is still free.
    blocks: u32,
    extents: Vec<Extent>,
    buffer: Vec<u8>,
}

fn narrow<T: TryFrom<N>, N>(number: N) -> io::Result<T> {
    T::try_from(number).map_err(|_| malformed("it is too large for the disk's format"))
}

fn offset_of(block: u32) -> u64 {
    u64::from(block) << BLOCK_BITS
}

impl<'f> Writer<'f> {
    pub fn new(file: &'f File) -> Self {
        Self { file, blocks: 1, extents: Vec::new(), buffer: vec![0; CHUNK] }
    }

    pub fn add_content(&mut self, reader: &mut impl Read, size: u64) -> io::Result<Extent> {
        let extent = Extent { block: self.blocks, size };
        self.blocks = narrow(size.div_ceil(BLOCK as u64).saturating_add(self.blocks.into()))?;
        for start in (0..size).step_by(CHUNK) {
            let chunk = &mut self.buffer[..narrow((size - start).min(CHUNK as u64))?];
            reader.read_exact(chunk).map_err(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof { malformed("it is cut short") } else { error }
            })?;
            // Zeros stay holes.
            if chunk.iter().any(|byte| *byte != 0) {
                self.file.write_all_at(chunk, offset_of(extent.block) + start)?;
            }
        }
        self.extents.extend((size > 0).then_some(extent));
        Ok(extent)
    }

    pub fn finish(mut self, tree: &Tree) -> io::Result<()> {
        let (inodes, links) = reachable(tree);
        self.erase_unused(inodes.iter().map(|inode| &tree.nodes[inode.node]));
        // Not from 0, which programs take for no file. The root comes first, as the superblock has 16 bits for it.
        let (mut numbers, mut slots) = (vec![0; tree.nodes.len()], 1);
        for Inode { node, .. } in &inodes {
            numbers[*node] = slots as u64;
            slots += (INODE + tree.nodes[*node].xattrs.len()).div_ceil(SLOT);
        }
        let mut extents = Vec::new();
        for Inode { node, parent } in &inodes {
            extents.push(match &tree.nodes[*node].body {
                Body::File(extent) => *extent,
                Body::Special(device) => Extent { block: *device, size: 0 },
                Body::Symlink(target) => self.add_content(&mut &target[..], target.len() as u64)?,
                Body::Folder(children) => {
                    let listing =
                        encode_folder(children, [*node, *parent], |node| (numbers[node], tree.nodes[node].kind))?;
                    self.add_content(&mut &listing[..], listing.len() as u64)?
                }
            });
        }

        let mut table = BufWriter::with_capacity(CHUNK, self.file);
        table.seek(SeekFrom::Start(offset_of(self.blocks) + SLOT as u64))?;
        for (Inode { node, .. }, extent) in inodes.iter().zip(extents) {
            table.write_all(&encode_inode(&tree.nodes[*node], narrow(numbers[*node])?, links[*node], extent)?)?;
        }
        table.flush()?;
        let blocks = narrow(self.blocks as usize + (slots * SLOT).div_ceil(BLOCK))?;
        self.file.set_len(offset_of(blocks))?;
        // The fields left at zero are the checksum and features, the time, and from the UUID on.
        let superblock = [
            &MAGIC.to_le_bytes()[..],
            &[0; 8],
            &[BLOCK_BITS, 0],
            &narrow::<u16, _>(numbers[ROOT])?.to_le_bytes(),
            &(inodes.len() as u64).to_le_bytes(),
            &[0; 12],
            &blocks.to_le_bytes(),
            &self.blocks.to_le_bytes(),
        ];
        self.file.write_all_at(&superblock.concat(), SUPERBLOCK_OFFSET)
    }

    /// Gives back the room of what later layers have replaced, where the host's file system can.
    fn erase_unused<'n>(&self, used: impl Iterator<Item = &'n Node>) {
        let content =
            |node: &Node| if let Body::File(Extent { block, size: 1.. }) = node.body { Some(block) } else { None };
        let used: HashSet<_> = used.filter_map(content).collect();
        for Extent { block, size } in self.extents.iter().filter(|extent| !used.contains(&extent.block)) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(self.file, punch, offset_of(*block), size.next_multiple_of(BLOCK as u64)).ok();
        }
    }
}

/// The root first. Also returns each node's number of links.
fn reachable(tree: &Tree) -> (Vec<Inode>, Vec<u32>) {
    let (mut inodes, mut links) = (vec![Inode { node: ROOT, parent: ROOT }], vec![0; tree.nodes.len()]);
    let mut next = 0;
    while let Some(&Inode { node, parent }) = inodes.get(next) {
        next += 1;
        let Body::Folder(children) = &tree.nodes[node].body else { continue };
        links[node] += 1;
        links[parent] += 1;
        for child in children.values() {
            inodes.extend((links[child.node] == 0).then_some(Inode { node: child.node, parent: node }));
            links[child.node] += 1;
        }
    }
    (inodes, links)
}

/// Each block has its entries and then their names, all sorted, `.` and `..` among them.
fn encode_folder(
    children: &Children,
    [own, parent]: [usize; 2],
    describe: impl Fn(usize) -> (u64, FileType),
) -> io::Result<Vec<u8>> {
    let named = children.iter().map(|(name, child)| (&name[..], child.node));
    let mut entries: Vec<_> = named.chain([(&b"."[..], own), (b"..", parent)]).collect();
    entries.sort_unstable();
    let (mut listing, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        let mut size = 0;
        let fits = |(name, _): &&(&[u8], usize)| {
            size += FOLDER_ENTRY + name.len();
            size <= BLOCK
        };
        let (in_block, later) = rest.split_at(rest.iter().take_while(fits).count());
        listing.resize(listing.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = in_block.len() * FOLDER_ENTRY;
        for (name, node) in in_block {
            let (number, kind) = describe(*node);
            listing.extend(
                [&number.to_le_bytes()[..], &narrow::<u16, _>(name_offset)?.to_le_bytes(), &[type_number(kind), 0]]
                    .concat(),
            );
            name_offset += name.len();
        }
        listing.extend(in_block.iter().flat_map(|(name, _)| *name));
        rest = later;
    }
    Ok(listing)
}

fn type_number(kind: FileType) -> u8 {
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

/// With its extended attributes, in whole slots.
fn encode_inode(node: &Node, number: u32, links: u32, Extent { block, size }: Extent) -> io::Result<Vec<u8>> {
    // The header counts as one, and each four bytes after it as another.
    let xattr_count = node.xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |bytes| bytes / 4 + 1);
    let halves = [INODE_FORMAT, narrow(xattr_count)?, narrow(node.kind.as_raw_mode() | node.permissions)?, 0];
    let mut inode = [
        halves.map(u16::to_le_bytes).as_flattened(),
        &size.to_le_bytes(),
        [block, number, node.uid, node.gid].map(u32::to_le_bytes).as_flattened(),
        &node.modified.to_le_bytes(),
        &[0; 4],
        &links.to_le_bytes(),
        &[0; 16],
        &node.xattrs,
    ]
    .concat();
    inode.resize(inode.len().next_multiple_of(SLOT), 0);
    Ok(inode)
}

/// Leaves out those that Linux could not show, and those that would give orders to the guest's overlay.
pub fn encode_xattrs<'x>(xattrs: impl Iterator<Item = (&'x [u8], &'x [u8])>) -> io::Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for (name, value) in xattrs.filter(|(name, _)| !name.starts_with(b"trusted.overlay.")) {
        let Some((rest, number)) =
            XATTR_PREFIXES.iter().find_map(|(prefix, number)| Some((name.strip_prefix(*prefix)?, *number)))
        else {
            continue;
        };
        encoded.resize(encoded.len().max(XATTR_HEADER), 0);
        encoded.extend(
            [&[narrow(rest.len())?, number][..], &narrow::<u16, _>(value.len())?.to_le_bytes(), rest, value].concat(),
        );
        encoded.resize(encoded.len().next_multiple_of(4), 0);
    }
    Ok(encoded)
}
