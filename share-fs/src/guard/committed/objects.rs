//! Reads one blob from a repository's loose objects and packs.
//!
//! The guest can write all of those files. So the work is bounded, and a blob counts only if it hashes to its id.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flate2::bufread::ZlibDecoder;

use crate::git_objects::{ObjectId, hex, read_offset};
use crate::guard::disk::GuardDisk;

/// The largest blob that is read.
pub(super) const MAX_BLOB_SIZE: usize = 32 << 20;
/// The most bytes that are inflated or copied to rebuild one blob from its deltas.
const MAX_WORK: usize = 4 * MAX_BLOB_SIZE;
/// The longest chain of deltas that git writes.
const MAX_DELTA_DEPTH: usize = 4095;
const MAX_PACK_FILES: usize = 8192;

/// The types of an object in a pack.
const BLOB: u8 = 3;
const OFS_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;

/// The start of a pack index in version 2, which git has written since 2008.
const PACK_INDEX_HEADER: [u8; 8] = *b"\xfftOc\0\0\0\x02";
/// Marks an offset in a pack index as a position in the table of 64-bit offsets.
const LARGE_OFFSET: u64 = 1 << 31;

/// Returns the content of the blob `id`, if the object folder `store` has it intact.
pub(super) fn read_blob(disk: &GuardDisk, store: &Path, id: ObjectId) -> Option<Vec<u8>> {
    let is_intact = |content: &Vec<u8>| id.names_blob(content);
    read_loose(disk, store, id).filter(is_intact).or_else(|| read_packed(disk, store, id).filter(is_intact))
}

fn read_loose(disk: &GuardDisk, store: &Path, id: ObjectId) -> Option<Vec<u8>> {
    let name = hex(id.as_bytes());
    let file = disk.open_file(&store.join(&name[..2]).join(&name[2..])).ok()?;
    let object = inflate(BufReader::new(file), MAX_BLOB_SIZE)?;
    Some(object[memchr::memchr(0, &object)? + 1..].to_vec())
}

fn read_packed(disk: &GuardDisk, store: &Path, id: ObjectId) -> Option<Vec<u8>> {
    let files = disk.list(&store.join("pack"), MAX_PACK_FILES).ok()?;
    let indexes = files.iter().filter(|file| file.path.extension().is_some_and(|extension| extension == "idx"));
    let (pack, offset) = indexes.into_iter().find_map(|file| {
        let index = disk.open_file(&file.path).ok()?;
        let offset = find_in_index(&index, id)?;
        Some((Pack { data: disk.open_file(&file.path.with_extension("pack")).ok()?, index }, offset))
    })?;
    pack.read_blob(offset, id.as_bytes().len())
}

/// Inflates a zlib stream. Returns `None` if it is damaged or holds more than `limit` bytes.
fn inflate(stream: impl BufRead, limit: usize) -> Option<Vec<u8>> {
    // Empty blocks inflate to nothing, so the input needs a limit of its own.
    let decoder = ZlibDecoder::new(stream.take(2 * limit as u64 + 1024));
    let mut bytes = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut bytes).ok()?;
    (bytes.len() <= limit).then_some(bytes)
}

fn read_at<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).ok()?;
    Some(bytes)
}

/// Returns the offset in its pack that a pack index gives for `id`.
///
/// After its header the index has these tables: how many ids start with at most each byte, the sorted ids, their
/// checksums, their offsets, and the offsets that need 64 bits.
fn find_in_index(index: &File, id: ObjectId) -> Option<u64> {
    if read_at(index, 0)? != PACK_INDEX_HEADER {
        return None;
    }
    let number_at = |offset| read_at(index, offset).map(|bytes| u64::from(u32::from_be_bytes(bytes)));
    let wanted = id.as_bytes();
    let id_size = wanted.len() as u64;
    let ids = PACK_INDEX_HEADER.len() as u64 + 256 * 4;
    let count = number_at(ids - 4)?;
    let offsets = ids + count * (id_size + 4);
    let mut found = vec![0; wanted.len()];
    let mut range = 0..count;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        index.read_exact_at(&mut found, ids + middle * id_size).ok()?;
        if found == wanted {
            let offset = number_at(offsets + middle * 4)?;
            return match offset.checked_sub(LARGE_OFFSET) {
                Some(position) => read_at(index, offsets + count * 4 + position * 8).map(u64::from_be_bytes),
                None => Some(offset),
            };
        }
        range = if *found < *wanted { middle + 1..range.end } else { range.start..middle };
    }
    None
}

/// The two files of a pack.
struct Pack {
    data: File,
    index: File,
}

impl Pack {
    /// Follows the chain of deltas that starts at `offset` down to a blob, and then applies them to it.
    fn read_blob(&self, mut offset: u64, id_size: usize) -> Option<Vec<u8>> {
        let mut work_left = MAX_WORK;
        let mut deltas = Vec::new();
        let mut content = loop {
            let mut buffer = [0; 64];
            let length = self.data.read_at(&mut buffer, offset).ok()?;
            let mut header = &buffer[..length];
            let first = *header.split_off_first()?;
            let high_bits = if first & 0x80 == 0 { 0 } else { read_size(&mut header)? };
            let size = high_bits.checked_mul(16)? | usize::from(first & 0xf);
            let base = match first >> 4 & 7 {
                BLOB => None,
                OFS_DELTA => Some(offset.checked_sub(read_offset(&mut header)? as u64)?),
                REF_DELTA => Some(find_in_index(&self.index, ObjectId::new(header.split_off(..id_size)?)?)?),
                _ => return None,
            };
            work_left = work_left.checked_sub(size).filter(|_| size <= MAX_BLOB_SIZE)?;
            let mut stream = &self.data;
            stream.seek(SeekFrom::Start(offset.checked_add((length - header.len()) as u64)?)).ok()?;
            let bytes = inflate(BufReader::new(stream), size)?;
            match base {
                None => break bytes,
                Some(_) if deltas.len() == MAX_DELTA_DEPTH => return None,
                Some(base) => offset = base,
            }
            deltas.push(bytes);
        };
        for delta in deltas.iter().rev() {
            content = apply_delta(&content, delta)?;
            work_left = work_left.checked_sub(content.len())?;
        }
        Some(content)
    }
}

/// Removes a number in git's variable-length "size" encoding from the start of `bytes`.
fn read_size(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in (0..35).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(number);
        }
    }
    None
}

/// Builds an object from `base` and a delta, whose instructions either copy a part of the base or insert new bytes.
fn apply_delta(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    let _base_size = read_size(&mut delta)?;
    let size = read_size(&mut delta).filter(|size| *size <= MAX_BLOB_SIZE)?;
    let mut content = Vec::new();
    while let Some(&instruction) = delta.split_off_first() {
        let part = if instruction & 0x80 == 0 {
            delta.split_off(..instruction.into())?
        } else {
            // Each of the other bits says that one byte follows: four of the offset, then three of the length.
            let mut operands = [0; 8];
            for bit in (0..7).filter(|bit| instruction >> bit & 1 == 1) {
                operands[bit] = *delta.split_off_first()?;
            }
            let operands = usize::try_from(u64::from_le_bytes(operands)).ok()?;
            let length = if operands >> 32 == 0 { 0x10000 } else { operands >> 32 };
            base.get(operands & 0xffff_ffff..)?.get(..length)?
        };
        if content.len() + part.len() > size {
            return None;
        }
        content.extend_from_slice(part);
    }
    Some(content)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use proptest::prelude::*;

    use super::*;
    use crate::guard::fixture::Fixture;

    /// Commits twelve similar versions of a file, so that a pack stores them as deltas.
    const HISTORY: &str = "seq 30000 > f; for n in $(seq 12); do sed -i \"${n}00s/$/ changed/\" f; echo $n >> f
        git add f; git commit -qm $n; cp f version-$n; done";

    fn id_of(fixture: &Fixture, file: &str) -> ObjectId {
        let text = fixture.sh(&format!("git hash-object {file}"));
        let pairs = text.trim().as_bytes().chunks(2);
        let bytes: Vec<_> = pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect();
        ObjectId::new(&bytes).unwrap()
    }

    #[test]
    fn reads_loose_objects_and_both_kinds_of_delta() {
        for format in ["sha1", "sha256"] {
            let fixture = Fixture::new(&format!("git init -q --object-format={format}; {HISTORY}"));
            let large_offsets = "for pack in .git/objects/pack/*.pack; do rm -f ${pack%.pack}.idx
                git index-pack --index-version=2,64 $pack; done";
            for packing in
                ["true", "git repack -qadf", "git -c repack.useDeltaBaseOffset=false repack -qadf", large_offsets]
            {
                fixture.sh(packing);
                for file in (1..=12).map(|number| format!("version-{number}")) {
                    let blob = read_blob(&fixture.disk, &fixture.path(".git/objects"), id_of(&fixture, &file));
                    assert!(blob == std::fs::read(fixture.path(&file)).ok(), "{format}, {packing}, {file}");
                }
            }
        }
    }

    #[test]
    fn an_object_under_the_name_of_another_is_rejected() {
        let fixture = Fixture::new(
            "git init -q; echo a > a; echo b > b; git add a b
             object() { git hash-object $1 | sed 's,..,.git/objects/&/,'; }; mv -f $(object a) $(object b)",
        );
        assert_eq!(read_blob(&fixture.disk, &fixture.path(".git/objects"), id_of(&fixture, "b")), None);
    }

    #[test]
    fn a_damaged_pack_gives_the_right_blob_or_none() {
        let fixture = Fixture::new(&format!("git init -q; {}; git repack -qad", HISTORY.replace("30000", "300")));
        let id = id_of(&fixture, "version-1");
        let wanted = std::fs::read(fixture.path("version-1")).unwrap();
        for extension in ["pack", "idx"] {
            let path = fixture.path(fixture.sh(&format!("ls .git/objects/pack/*.{extension}")).trim());
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
            let intact = std::fs::read(&path).unwrap();
            proptest!(|(damage in prop::collection::vec((0..intact.len(), any::<u8>()), 1..20))| {
                let mut bytes = intact.clone();
                for (at, byte) in damage {
                    bytes[at] = byte;
                }
                std::fs::write(&path, bytes).unwrap();
                let blob = read_blob(&fixture.disk, &fixture.path(".git/objects"), id);
                prop_assert!(blob.is_none_or(|blob| blob == wanted));
            });
            std::fs::write(&path, intact).unwrap();
        }
    }
}
