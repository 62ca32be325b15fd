//! The file that holds a pristine guest: its memory without the zeros, and the state of its machine.
//!
//! The parts are the memory's extents, the index as JSON, and a fixed-size trailer. Checksums cover every byte. Only the
//! build that wrote a file ever reads it, so the format may change freely.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::arch::{HostTraits, PAGE_SIZE};

const MAGIC: [u8; 8] = *b"vmtoolS1";
/// The size of each read. It is small enough that the data is still in the processor's cache for the checksum.
const CHUNK_SIZE: usize = 256 << 10;
/// How many threads load the memory. Most of their time goes into clearing the new pages, which each core does for itself.
const LOADING_THREADS: usize = 4;
/// The largest index. A damaged trailer could otherwise ask for any amount of memory.
const MAX_INDEX_SIZE: u32 = 16 << 20;
/// The host's time-stamp counter may run faster or slower than it did by one part in this many. Each measurement of one
/// processor's rate gives a slightly different result.
const TSC_TOLERANCE: u32 = 200;

/// Why a snapshot cannot be restored.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("the snapshot is damaged")]
    Damaged,
    #[error("the snapshot was made with another {0}")]
    Mismatch(&'static str),
    #[error("cannot read the snapshot")]
    Read(#[from] io::Error),
}

/// Fails unless a guest that has booted on `saved` can go on running on `host`.
fn require_same_host(host: &HostTraits, saved: &HostTraits) -> Result<(), SnapshotError> {
    if host.features != saved.features {
        return Err(SnapshotError::Mismatch("set of processor features"));
    }
    if host.tsc_khz.abs_diff(saved.tsc_khz) > saved.tsc_khz / TSC_TOLERANCE {
        return Err(SnapshotError::Mismatch("rate of the time-stamp counter"));
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Index<S> {
    host: HostTraits,
    /// The ranges of RAM that are stored, in order. All other RAM is zero.
    extents: Vec<Range<usize>>,
    memory_crc32: u32,
    state: S,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Trailer {
    index_size: u32,
    index_crc32: u32,
    magic: [u8; 8],
}

/// Writes the snapshot of a paused guest whose RAM is the memfd `ram`.
pub fn write(output: &File, ram: &File, host: HostTraits, state: impl Serialize) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(CHUNK_SIZE, output);
    let mut hasher = crc32fast::Hasher::new();
    let mut extents: Vec<Range<usize>> = Vec::new();
    let mut buffer = vec![0; CHUNK_SIZE];
    let mut position = 0;
    while let Some(allocated) = next_allocated_range(ram, position)? {
        position = allocated.end;
        for chunk in chunks(allocated) {
            let bytes = &mut buffer[..chunk.len()];
            ram.read_exact_at(bytes, chunk.start as u64)?;
            for (start, page) in chunk.step_by(PAGE_SIZE).zip(bytes.chunks(PAGE_SIZE)) {
                if page == [0; PAGE_SIZE] {
                    continue;
                }
                match extents.last_mut() {
                    Some(last) if last.end == start => last.end += page.len(),
                    _ => extents.push(start..start + page.len()),
                }
                hasher.update(page);
                output.write_all(page)?;
            }
        }
    }
    let index = serde_json::to_vec(&Index { host, extents, memory_crc32: hasher.finalize(), state })?;
    let index_size = index.len().try_into().map_err(io::Error::other)?;
    output.write_all(&index)?;
    output.write_all(Trailer { index_size, index_crc32: crc32fast::hash(&index), magic: MAGIC }.as_bytes())?;
    output.flush()
}

/// Returns the first range of `file` at or after `position` that is not a hole.
fn next_allocated_range(file: &File, position: usize) -> io::Result<Option<Range<usize>>> {
    let start = match rustix::fs::seek(file, SeekFrom::Data(position as u64)) {
        Err(Errno::NXIO) => return Ok(None),
        start => start?,
    };
    let end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
    Ok(Some(start.try_into().map_err(io::Error::other)?..end.try_into().map_err(io::Error::other)?))
}

fn chunks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(CHUNK_SIZE).map(move |start| start..end.min(start + CHUNK_SIZE))
}

/// A snapshot whose index has been verified. `S` is the state of its machine.
pub struct Snapshot<S> {
    file: File,
    index: Index<S>,
}

impl<S: DeserializeOwned> Snapshot<S> {
    pub fn open(file: File) -> Result<Self, SnapshotError> {
        let mut trailer = Trailer::new_zeroed();
        let index_end =
            file.metadata()?.len().checked_sub(size_of::<Trailer>() as u64).ok_or(SnapshotError::Damaged)?;
        file.read_exact_at(trailer.as_mut_bytes(), index_end)?;
        if trailer.magic != MAGIC || trailer.index_size > MAX_INDEX_SIZE {
            return Err(SnapshotError::Damaged);
        }
        let index_start = index_end.checked_sub(trailer.index_size.into()).ok_or(SnapshotError::Damaged)?;
        let mut bytes = vec![0; trailer.index_size as usize];
        file.read_exact_at(&mut bytes, index_start)?;
        if crc32fast::hash(&bytes) != trailer.index_crc32 {
            return Err(SnapshotError::Damaged);
        }
        let index = serde_json::from_slice(&bytes).map_err(|_| SnapshotError::Damaged)?;
        Ok(Self { file, index })
    }

    /// Returns the machine's state, unless the guest could not go on running on `host`.
    pub fn state_for(&self, host: &HostTraits) -> Result<&S, SnapshotError> {
        require_same_host(host, &self.index.host)?;
        Ok(&self.index.state)
    }

    /// The ranges of RAM that [`Self::load_memory`] writes, in order.
    pub fn extents(&self) -> &[Range<usize>] {
        &self.index.extents
    }

    /// Copies the guest's memory into `ram`, which must be all zeros, and verifies it.
    pub fn load_memory(&self, ram: &mut [u8]) -> Result<(), SnapshotError> {
        let mut pieces = self.pieces_of(ram).ok_or(SnapshotError::Mismatch("amount of memory"))?;
        let pieces_per_thread = pieces.len().div_ceil(LOADING_THREADS).max(1);
        let checksum = thread::scope(|scope| {
            let file = &self.file;
            let spawn = |part| thread::Builder::new().spawn_scoped(scope, move || load_pieces(file, part));
            let threads = pieces.chunks_mut(pieces_per_thread).map(spawn).collect::<io::Result<Vec<_>>>()?;
            let mut hasher = crc32fast::Hasher::new();
            for thread in threads {
                hasher.combine(&thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            io::Result::Ok(hasher.finalize())
        })?;
        if checksum == self.index.memory_crc32 { Ok(()) } else { Err(SnapshotError::Damaged) }
    }

    /// Returns the parts of `ram` that the file fills, in order, or `None` if they do not fit.
    fn pieces_of<'r>(&self, mut ram: &'r mut [u8]) -> Option<Vec<Piece<'r>>> {
        let mut pieces = Vec::new();
        let (mut ram_offset, mut file_offset) = (0, 0);
        for chunk in self.index.extents.iter().cloned().flat_map(chunks) {
            ram.split_off_mut(..chunk.start.checked_sub(ram_offset)?)?;
            pieces.push(Piece { file_offset, bytes: ram.split_off_mut(..chunk.len())? });
            ram_offset = chunk.end;
            file_offset += chunk.len() as u64;
        }
        Some(pieces)
    }
}

/// A part of the guest's RAM, and where the file has its content.
struct Piece<'r> {
    file_offset: u64,
    bytes: &'r mut [u8],
}

/// Fills `pieces` from `file`, and returns their checksum.
fn load_pieces(file: &File, pieces: &mut [Piece<'_>]) -> io::Result<crc32fast::Hasher> {
    let mut hasher = crc32fast::Hasher::new();
    for Piece { file_offset, bytes } in pieces {
        file.read_exact_at(bytes, *file_offset)?;
        hasher.update(bytes);
    }
    Ok(hasher)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAM_SIZE: usize = 2 << 20;

    fn host() -> HostTraits {
        HostTraits { features: vec![1, 2], tsc_khz: 3_000_000 }
    }

    /// Returns a snapshot of RAM that has `content` at each offset, and that RAM.
    fn snapshot_of(content: &[(u64, &[u8])]) -> (File, Vec<u8>) {
        let ram = crate::ram::create_file(RAM_SIZE).unwrap();
        for (offset, bytes) in content {
            ram.write_all_at(bytes, *offset).unwrap();
        }
        let file = tempfile::tempfile().unwrap();
        write(&file, &ram, host(), "registers").unwrap();
        let mut bytes = vec![0; RAM_SIZE];
        ram.read_exact_at(&mut bytes, 0).unwrap();
        (file, bytes)
    }

    fn restore(file: &File, host: &HostTraits, ram: &mut [u8]) -> Result<String, SnapshotError> {
        let snapshot = Snapshot::<String>::open(file.try_clone()?)?;
        snapshot.load_memory(ram)?;
        snapshot.state_for(host).cloned()
    }

    #[test]
    fn memory_and_state_come_back_and_zeros_are_not_stored() {
        let (file, ram) =
            snapshot_of(&[(0, &[0; 1 << 20]), (5, b"a"), (8000, &[7; 300_000]), (RAM_SIZE as u64 - 1, b"z")]);
        let mut restored = vec![0; RAM_SIZE];
        assert_eq!(restore(&file, &host(), &mut restored).unwrap(), "registers");
        assert!(restored == ram);
        assert!(file.metadata().unwrap().len() < 320_000);
    }

    #[test]
    fn a_change_of_any_byte_is_noticed() {
        let (file, mut ram) = snapshot_of(&[(4096, b"guest")]);
        for offset in 0..file.metadata().unwrap().len() {
            let mut byte = [0];
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
            assert!(matches!(restore(&file, &host(), &mut ram), Err(SnapshotError::Damaged)), "at {offset}");
            file.write_all_at(&byte, offset).unwrap();
        }
    }

    #[test]
    fn a_cut_at_any_length_is_noticed() {
        let (file, mut ram) = snapshot_of(&[(4096, b"guest")]);
        for length in (0..file.metadata().unwrap().len()).rev() {
            file.set_len(length).unwrap();
            assert!(matches!(restore(&file, &host(), &mut ram), Err(SnapshotError::Damaged)), "at {length}");
        }
    }

    #[test]
    fn another_processor_is_refused_but_another_measurement_of_the_same_one_is_not() {
        let (file, mut ram) = snapshot_of(&[]);
        let mut outcome = |host| restore(&file, &host, &mut ram).map_err(|error| error.to_string());
        assert!(outcome(HostTraits { tsc_khz: 3_000_900, ..host() }).is_ok());
        assert!(outcome(HostTraits { tsc_khz: 2_900_000, ..host() }).unwrap_err().contains("time-stamp counter"));
        assert!(outcome(HostTraits { features: vec![1, 3], ..host() }).unwrap_err().contains("processor features"));
    }
}
